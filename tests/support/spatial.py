"""Point clouds that are hard on a tree, and what the result of a radius search must satisfy."""

import contextlib
import itertools
import math

import torch

from support import oracle
from support.checks import described, switch_planner
from torch_cdist_safe import knn, radius


def _spoiled(x, value):
    return x.masked_fill(torch.rand_like(x) < 0.05, value)


CLOUDS = {
    "normal": lambda n, d, info: torch.randn(n, d, dtype=torch.float64),
    "lattice": lambda n, d, info: torch.randint(6, (n, d)).double(),
    "one point": lambda n, d, info: torch.full((n, d), 0.3, dtype=torch.float64),
    "duplicates": lambda n, d, info: torch.randn(5, d, dtype=torch.float64)[torch.randint(5, (n,))],
    "outliers": lambda n, d, info: torch.randn(n, d).double() * torch.where(torch.rand(n, 1) < 0.02, 1e30, 1e-3),
    "offset": lambda n, d, info: 1e4 + 1e-2 * torch.randn(n, d, dtype=torch.float64),
    "line": lambda n, d, info: torch.linspace(1, 0, n, dtype=torch.float64)[:, None].expand(n, d).clone(),
    "tiny": lambda n, d, info: torch.randn(n, d, dtype=torch.float64) * info.smallest_normal * 64,
    "huge": lambda n, d, info: (2 * torch.rand(n, d, dtype=torch.float64) - 1) * info.max,
    "nan": lambda n, d, info: _spoiled(torch.randn(n, d, dtype=torch.float64), math.nan),
    "inf": lambda n, d, info: _spoiled(_spoiled(torch.randn(n, d, dtype=torch.float64), math.inf), -math.inf),
}


def cloud(kind, n, d, device, dtype=torch.float32):
    return CLOUDS[kind](n, d, torch.finfo(dtype)).to(device, dtype)


@contextlib.contextmanager
def tree(is_used):
    """Overrides the planner's choice, wherever a tree can be used."""
    switch_planner(tree=is_used)
    try:
        yield
    finally:
        switch_planner()


def offsets(sizes, device, dtype=torch.int64):
    return torch.tensor([0, *itertools.accumulate(sizes)], device=device, dtype=dtype)


def assert_same_bits(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)


def assert_layout(pairs, rows):
    """The offsets say where each row's pairs are, and those are in order and distinct."""
    i, j = pairs.edge_index
    assert pairs.edge_index.dtype == pairs.offsets.dtype == torch.int64
    assert pairs.offsets.tolist() == [0, *torch.bincount(i, minlength=rows).cumsum(0).tolist()]
    keys = torch.stack((i, j, *(() if pairs.shifts is None else pairs.shifts.T)), 1).tolist()
    assert all(a < b for a, b in itertools.pairwise(keys))


def check_radius(x1, x2, r, p=2.0, *, k=None, **choice):
    """The pairs are those that knn lists within r, with its bits, and the oracle agrees with their distances."""
    with described(f"x1 {tuple(x1.shape)}, x2 {tuple(x2.shape)}, {x1.dtype}, r={r}, p={p}, k={k}, {sorted(choice)}"):
        pairs = radius(x1, x2, r, p, k=k, **choice)
        assert pairs.shifts is None
        assert_layout(pairs, len(x1))
        whole = {"ptr1": offsets([len(x1)], x1.device), "ptr2": offsets([len(x2)], x1.device)}
        with tree(False):
            distances, indices = knn(x1, x2, len(x2) if k is None else k, p, **{**whole, **choice})
        i, slot = ((distances.double() <= r) & (indices >= 0)).nonzero().T
        order = (i * len(x2) + indices[i, slot]).argsort()
        i, slot = i[order], slot[order]
        assert_same_bits(pairs[:2], (torch.stack((i, indices[i, slot])), distances[i, slot]))
        oracle.assert_distances(pairs.distances, oracle.distances(x1, x2, p)[tuple(pairs.edge_index)], p)
    return pairs


def periodic_pairs(x1, x2, r, cell, pbc=(True, True, True), exclude_self=False, reach=6):
    """A dict from (i, j, *shift) to the distance, by trying every shift up to `reach` in float64."""
    x1, x2, cell = (tensor.detach().cpu().double() for tensor in (x1, x2, cell))
    steps = [torch.arange(-reach, reach + 1) if flag else torch.tensor([0]) for flag in pbc[: len(cell)]]
    shifts = torch.cartesian_prod(*steps).view(-1, len(cell))
    lengths = (x2[None, :, None] + shifts.double() @ cell - x1[:, None, None]).norm(dim=-1)
    found = (lengths <= r).nonzero().tolist()
    pairs = {(i, j, *shifts[s].tolist()): lengths[i, j, s].item() for i, j, s in found}
    return {
        key: length for key, length in pairs.items() if not (exclude_self and key[0] == key[1] and not any(key[2:]))
    }


def as_dict(pairs):
    keys = torch.cat((pairs.edge_index.T, pairs.shifts), 1).tolist()
    return dict(zip(map(tuple, keys), pairs.distances.tolist(), strict=True))


def assert_periodic(pairs, expected, r, tolerance):
    """Only a pair within the tolerance of r may be in one and not in the other."""
    found = as_dict(pairs)
    assert all(length <= r for length in found.values())
    for key in found.keys() | expected.keys():
        assert abs(found.get(key, r) - expected.get(key, r)) <= tolerance, key
