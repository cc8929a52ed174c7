"""A search reads wide rows of x2 in their half type, in each kernel that it can take."""

import math

import pytest
import torch

from support.allocations import recorded_allocations
from support.checks import HALF_TYPES, NORMS, points, switch_planner, tiny_limits
from support.neighbours import assert_neighbours, check_knn
from support.retrieval import assert_best
from torch_cdist_safe import Index, explain, knn

pytestmark = pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)


@pytest.fixture(params=[False, True], ids=["as planned", "by group bounds"])
def bounds(request):
    switch_planner(prefers_gemm=request.param)
    yield
    switch_planner()


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("m", "n", "d", "k"), [(1, 1501, 300, 10), (70, 1101, 17, 3), (35, 700, 136, 200), (2, 7, 20001, 3), (3, 20, 33, 2)]
)
def test_every_shape(device, bounds, dtype, m, n, d, k):
    x1, x2 = points(device, m, n, d, dtype)
    for p in (1, 2):
        check_knn(x1, x2, k, p)
    assert_best(knn(x1, x2, k, metric="inner_product"), x1, x2, k, "inner_product")


@pytest.mark.parametrize("p", NORMS)
def test_unaligned_padded_rows_with_special_values(device, bounds, dtype, p):
    x1, x2 = points(device, 33, 600, 43, dtype, batch=(2,))
    x1, x2, info = x1[..., 1:-2], x2[..., 1:-2], torch.finfo(dtype)
    x1[:, :4] *= info.smallest_normal
    x2[:, ::9] *= info.smallest_normal
    x2[:, 1], x2[:, 2, 3], x2[:, 4, 0], x2[:, 5], x2[1, 411:] = x1[:, 7], math.inf, math.nan, info.max / 64, math.nan
    lengths = torch.tensor([600, 411], device=device)
    for k in (2, 600):
        assert_neighbours(knn(x1, x2, k, p, lengths2=lengths), x1, x2, k, p, lengths2=lengths)


@pytest.mark.parametrize("m", [1, 40])
@pytest.mark.parametrize("metric", ["euclidean", "cityblock", "inner_product"])
def test_the_rows_are_not_copied(device, dtype, m, metric):
    x1, x2 = points(device, m, 6000, 96, dtype)
    index, queries = Index(x2, metric=metric), x1.float()
    with tiny_limits(), recorded_allocations() as made, torch.profiler.profile(record_shapes=True) as profile:
        knn(x1, x2, 5, metric=metric)
        index.knn(queries, 5)
    assert max(math.prod(sizes) * kind.itemsize for sizes, kind in made) < x2.nbytes
    readers = {event.name for event in profile.events() if list(x2.shape) in event.input_shapes}
    assert "torch_cdist_safe::_knn" in readers and "aten::copy_" not in readers
    assert "x2 is first copied" not in repr(explain(x1, x2, k=5))


@pytest.mark.parametrize("metric", ["euclidean", "inner_product"])
def test_float32_queries_have_every_derivative(device, dtype, metric):
    # Sums of small integers are exact, whichever kernel makes them.
    x1, x2 = ((4 * x).round() for x in points(device, 9, 100, 20))
    x2 = x2.to(dtype)

    def derivatives(search):
        leaves = x1.clone().requires_grad_(), x2.clone().requires_grad_()
        first = torch.autograd.grad(search(*leaves).square().sum(), leaves, create_graph=True)
        second = torch.autograd.grad(first[0].square().sum(), leaves[0])
        return *first, *second, *torch.func.jvp(search, (x1, x2), (x1.flip(0), x2.flip(0)))

    torch.testing.assert_close(
        derivatives(lambda a, b: Index(b, metric=metric).knn(a, 4).distances),
        derivatives(lambda a, b: knn(a, b.float(), 4, metric=metric).distances),
    )


def test_only_an_index_takes_mixed_types(device, dtype):
    x1, x2 = points(device, 3, 5, 20)
    with pytest.raises(RuntimeError, match=rf"same dtype.*float32.*{str(dtype)[6:]}"):
        knn(x1, x2.to(dtype))
    with pytest.raises(RuntimeError, match=r"same dtype.*float64"):
        Index(x2.to(dtype)).knn(x1.double())
