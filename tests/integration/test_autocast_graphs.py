"""Under autocast, a model that was exported, traced, compiled or transformed does what the eager one does."""

import io

import pytest
import torch

from support import formula, oracle
from support.checks import HALF_TYPES, needs_torchscript, points
from support.neighbours import assert_neighbours
from torch_cdist_safe import cdist, knn, nearest_both, pdist

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
    pytest.mark.usefixtures("fresh_compiler"),
]


def every_function(x1, x2):
    """The distances, and the indices."""
    distances, indices = [], []
    for other in (x2, x1):
        near, both = knn(x1, other, 3), nearest_both(other, x1, 1)
        distances += [cdist(x1, other), pdist(other), near.distances, both.distances1, both.distances2]
        indices += [near.indices, both.indices1, both.indices2]
    return tuple(distances), tuple(indices)


class Model(torch.nn.Module):
    """Under autocast the layer gives a half type, whatever the type of the keys."""

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4, bias=False)

    def forward(self, queries, keys):
        return every_function(self.layer(queries), keys)


def exported(model, inputs, strict=False):
    file = io.BytesIO()
    torch.export.save(torch.export.export(model, inputs, strict=strict), file)
    return torch.export.load(io.BytesIO(file.getvalue())).module()


def exported_strictly(model, inputs):
    return exported(model, inputs, strict=True)


def decomposed(model, inputs):
    return torch.export.export(model, inputs).run_decompositions().module()


def traced(model, inputs):
    return torch.jit.trace(model, inputs)


def symbolically_traced(model, inputs):
    return torch.fx.symbolic_trace(model)


def compiled(model, inputs):
    return torch.compile(model, fullgraph=True, backend="aot_eager")


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def assert_gradients_match(found, expected, inputs, coarsest):
    assert [gradient.dtype for gradient in found] == [x.dtype for x in inputs]
    formula.assert_matches([gradient.to(coarsest) for gradient in found], formula.in_float64(expected), coarsest)


@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
@pytest.mark.parametrize("keys_dtype", [torch.float32, *HALF_TYPES], ids=str)
def test_eager_calls_give_float32(device, dtype, keys_dtype):
    x1, x2 = points(device, 9, 11, 4)
    x1, x2 = x1.to(dtype), x2.to(keys_dtype)
    with torch.autocast(device):
        near, both, condensed = knn(x1, x2, 3), nearest_both(x1, x2), pdist(x1)
    x1, x2 = x1.float(), x2.float()
    assert_neighbours(near, x1, x2, 3)
    assert_neighbours([result[:, None] for result in both[:2]], x1, x2, 1)
    assert_neighbours([result[:, None] for result in both[2:]], x2, x1, 1)
    assert condensed.dtype == torch.float32
    oracle.assert_distances(condensed, formula.pdist(x1.double()))


@pytest.mark.parametrize(
    "capture",
    [
        exported,
        exported_strictly,
        decomposed,
        pytest.param(traced, marks=needs_torchscript),
        symbolically_traced,
        compiled,
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_captured_without_autocast_and_run_with_it(device, capture, dtype):
    model, inputs = Model().to(device, dtype), points(device, 9, 11, 4, dtype)
    captured = capture(model, inputs)

    def both_passes(function, autocast):
        leaves = [x.detach().requires_grad_() for x in inputs]
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            results = function(*leaves)
        return results, torch.autograd.grad(sum(distances.sum() for distances in results[0]), leaves)

    for autocast in (True, False, True):
        (found, gradients), (expected, expected_gradients) = (both_passes(f, autocast) for f in (captured, model))
        assert_same(found, expected)
        # The parts of a gradient may be added in another order.
        coarsest = torch.bfloat16 if autocast and dtype == torch.float32 else dtype
        assert_gradients_match(gradients, expected_gradients, inputs, coarsest)


@pytest.mark.parametrize("keys_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_transforms(device, keys_dtype):
    x1, x2 = points(device, 9, 11, 4, batch=(2,))
    inputs = x1.bfloat16(), x2.to(keys_dtype)
    tangents = tuple(map(torch.randn_like, inputs))

    def distances(x1, x2):
        return every_function(x1, x2)[0]

    def loss(x1, x2):
        return sum(result.sum() for result in distances(x1, x2))

    with torch.autocast(device, torch.bfloat16):
        expected = distances(*inputs)
        assert {result.dtype for result in expected} == {torch.float32}
        assert_same(torch.func.vmap(distances)(*inputs), expected)
        assert_same(torch.func.vjp(distances, *inputs)[0], expected)
        values, changes = torch.func.jvp(distances, inputs, tangents)
        gradients = torch.func.grad(loss, (0, 1))(*inputs)
        each_samples = torch.func.vmap(torch.func.grad(loss, (0, 1)))(*inputs)
    assert_same(values, expected)
    wide, wide_tangents = formula.in_float64((inputs, tangents))
    formula.assert_matches(changes, torch.func.jvp(distances, wide, wide_tangents)[1], torch.float32)
    for found in (gradients, each_samples):
        assert_gradients_match(found, torch.func.grad(loss, (0, 1))(*wide), inputs, torch.bfloat16)


@pytest.mark.parametrize("route", [formula.second_order, formula.second_order_forward])
@pytest.mark.parametrize("p", [2, 3])
@pytest.mark.parametrize(
    ("ours", "reference", "count"),
    [
        (cdist, formula.cdist, 2),
        (pdist, formula.pdist, 1),
        (lambda *x, p: knn(*x, 3, p).distances, lambda *x, p: formula.knn(*x, 3, p), 2),
    ],
    ids=["cdist", "pdist", "knn"],
)
def test_second_derivatives_keep_float32(device, ours, reference, count, p, route):
    """They are made of torch's own ops, which autocast must not round to a half type."""
    inputs, directions = (points(device, 130, 140, 64)[:count] for _ in range(2))
    arguments = inputs, torch.randn_like(ours(*inputs, p=p)), directions
    with torch.autocast(device):
        found = route(lambda *x: ours(*x, p=p), *arguments)
    expected = formula.second_order(lambda *x: reference(*x, p=p), *formula.in_float64(arguments))
    formula.assert_matches(found, expected, torch.float32)


def test_a_device_without_kernels_takes_mixed_types(without_kernels):
    x1, x2 = points("cpu", 9, 11, 4)
    with torch.autocast("cpu"):
        found = knn(x1.bfloat16(), x2, 3)
    assert found.distances.dtype == torch.float32
    assert_neighbours(found, x1.bfloat16().float(), x2, 3)
