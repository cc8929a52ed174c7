"""Seeded random calls against the oracle, for the combinations that nobody thought of."""

import math
import random

import pytest
import torch

from support.checks import FULL_TYPES, HALF_TYPES, MIB, MODES, NORMS, check, check_pdist, switch_planner
from support.neighbours import check_knn, check_nearest_both
from torch_cdist_safe import limits

MAX_WORK = {"cpu": 2**16, "cuda": 2**24}  # B x M x N x D, which the oracle must compute
MAX_PAIRS = 2**21
SCALES = {
    torch.float16: (1e-3, 30),
    torch.bfloat16: (1e-25, 1e-12, 1e12, 1e20),
    torch.float32: (1e-25, 1e-12, 1e12, 1e20),
    torch.float64: (1e-200, 1e-120, 1e120, 1e200),
}

DATA = {
    "normal": lambda x: x,
    "positive": torch.abs,
    "offset": lambda x: x + 300,
    "lattice": torch.round,
    "sparse": lambda x: x * (torch.rand_like(x) < 0.2),
    "clusters": lambda x: torch.randn_like(x[:, :1]).round() + 1e-3 * x,
    "duplicates": lambda x: x[torch.randint(len(x) // 3 + 1, (len(x),), device=x.device)],
    "zero-rows": lambda x: x * (torch.rand_like(x[:, :1]) < 0.5),
    "row-scales": lambda x: x * 10 ** (-4 * torch.rand_like(x[:, :1])),
}

LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.mT.contiguous().mT,
    "unaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "padded-rows": lambda x: torch.nn.functional.pad(x, (1, 2), value=math.nan)[..., 1:-2],
    "every-other": lambda x: torch.stack([x, torch.full_like(x, math.nan)], -1)[..., 0],
    "rows-outermost": lambda x: x.movedim(-2, 0).contiguous().movedim(0, -2),
    "expanded": lambda x: x[:1].expand(x.shape),
}


class Draw:
    """All the random choices of one call, which it notes for the message of a failure."""

    def __init__(self, seed, device, for_gemm):
        self.random, self.device, self.for_gemm, self.notes = random.Random(seed), device, for_gemm, {}
        torch.manual_seed(self.random.getrandbits(32))
        self.dtype = self.pick("dtype", (torch.float32, *FULL_TYPES, *HALF_TYPES))
        self.p = self.pick("p", (2,) if for_gemm else (*NORMS, 2, 2, 100, round(self.random.uniform(0.5, 8), 2)))

    def pick(self, name, choices):
        self.notes[name] = self.random.choice(choices)
        return self.notes[name]

    def squared(self):
        return self.p == 2 and self.pick("squared", (False, False, True))

    def size(self, minimum, maximum):
        """Evenly spread in its logarithm, and often at the edge of a tile."""
        if minimum == 1 and self.random.random() < 0.02:
            return 0
        size = minimum * max(1, maximum / minimum) ** self.random.random()
        if self.random.random() < 0.3:
            size = 2 ** round(math.log2(size)) + self.random.choice((-1, 0, 1))
        return max(minimum, round(size))

    def sizes(self, same):
        """The batch, M, N and D."""
        minimum = {"b": 1, "m": 1, "n": 1, "d": 17 if self.for_gemm else 1}
        maximum = {
            "b": self.random.choice((1, 1, 6, 5000)),
            "m": 40000,
            "n": 40000,
            "d": 4096 if self.for_gemm else 70000,
        }
        while True:
            b, m, n, d = (self.size(minimum[name], maximum[name]) for name in "bmnd")
            n = m if same else n
            b1, m1, n1, d1 = (max(1, size) for size in (b, m, n, d))
            if b1 * m1 * n1 <= MAX_PAIRS and b1 * m1 * n1 * d1 <= MAX_WORK[self.device]:
                return self.random.choice(([b], [b], [2, b // 2]) if b > 1 else ([], [], [b])), m, n, d

    def laid_out(self, name, x):
        return LAYOUTS[self.pick(name, ["contiguous", "contiguous", *LAYOUTS])](x)

    def points(self, same=None):
        same = self.pick("same", (False,) * 4 + (True,)) if same is None else same
        batch, m, n, d = self.sizes(same)
        shapes = [
            (*(size if self.random.random() < 0.7 else 1 for size in batch[self.random.random() < 0.2 :]), rows, d)
            for rows in (m, n)
        ]
        self.notes["shapes"] = shapes
        counts = [math.prod(shape[:-1]) for shape in shapes]
        rows = DATA[self.pick("data", ["normal", *DATA])](torch.randn(sum(counts), d, device=self.device).double())
        rows = (rows * self.pick("scale", (1,) * 6 + SCALES[self.dtype])).to(self.dtype)
        x1, x2 = (x.clone().view(shape) for x, shape in zip(rows.split(counts), shapes, strict=True))
        x1 = self.laid_out("layout1", x1)
        return x1, x1 if same else self.laid_out("layout2", x2)

    def lengths(self, x1, x2):
        batch = torch.broadcast_shapes(x1.shape[:-2], x2.shape[:-2])
        padded = self.pick("padded", ((), (), ("lengths1",), ("lengths2",), ("lengths1", "lengths2")))
        rows = {"lengths1": x1.shape[-2], "lengths2": x2.shape[-2]}
        return {name: torch.randint(-1, rows[name] + 2, batch, device=self.device) for name in padded}


def call_cdist(draw):
    x1, x2 = draw.points()
    shape = (*torch.broadcast_shapes(x1.shape[:-2], x2.shape[:-2]), x1.shape[-2], x2.shape[-2])
    grad_output = draw.laid_out("grad_output", torch.randn(shape, device=x1.device, dtype=x1.dtype))
    needs = draw.pick("needs", ((True, True), (True, True), (True, False), (False, True)))
    mode = draw.pick("mode", MODES[: 2 if draw.for_gemm else 3])
    result, _, _ = check(x1, x2, draw.p, grad_output, needs=needs, squared=draw.squared(), compute_mode=mode)
    assert x2 is not x1 or torch.equal(result, result.mT), "the result is not symmetric"


def call_pdist(draw):
    check_pdist(draw.points(same=True)[0], draw.p)


def call_knn(draw):
    x1, x2 = draw.points()
    features_of_queries = math.prod(torch.broadcast_shapes(x1.shape[:-2], x2.shape[:-2])) * math.prod(x1.shape[-2:])
    maximum = MAX_PAIRS / max(1, features_of_queries)
    k = draw.pick("k", (1, draw.size(1, min(maximum, 32)), draw.size(1, min(maximum, 200))))
    exclude_self = draw.pick("exclude_self", (False, True))
    check_knn(x1, x2, k, draw.p, squared=draw.squared(), exclude_self=exclude_self, **draw.lengths(x1, x2))


def call_nearest_both(draw):
    x1, x2 = draw.points()
    check_nearest_both(x1, x2, draw.p, squared=draw.squared(), **draw.lengths(x1, x2))


CALLS = {"cdist": call_cdist, "pdist": call_pdist, "knn": call_knn, "nearest_both": call_nearest_both}


@pytest.fixture
def sweep():
    def run(name, device, numbers):
        """On a GPU, every third call prefers the GEMM. All wrong calls are reported, not just the first."""
        failures = []
        for number in numbers:
            draw = Draw(f"{name} {number}", device, for_gemm=device == "cuda" and number % 3 == 0)
            switch_planner(prefers_gemm=draw.for_gemm)
            launch_ms, workspace = draw.pick("limits", ((100, 256 * MIB), (1, MIB), (1, 256 * MIB), (100, 3 * MIB)))
            try:
                with limits(launch_ms=launch_ms, workspace_bytes=workspace):
                    CALLS[name](draw)
            except AssertionError as error:
                failures.append(f"{name} {number}: {draw.notes}\n    {error}")
            except Exception as error:
                raise RuntimeError(f"{name} {number}: {draw.notes}") from error
        assert not failures, "\n".join(failures)

    return run


@pytest.mark.parametrize("name", CALLS)
def test_a_few_calls(sweep, device, name):
    sweep(name, device, range(40))


@pytest.mark.huge
@pytest.mark.parametrize(
    ("name", "hundred"),
    [(name, i) for name, count in (("cdist", 12), ("pdist", 2), ("knn", 4), ("nearest_both", 2)) for i in range(count)],
)
def test_two_thousand_calls(sweep, gpu, name, hundred):
    sweep(name, gpu, range(100 * hundred + 100, 100 * hundred + 200))
