"""A search reads wide rows of x2 in their half type, in each kernel that it can take."""

import math

import pytest
import torch

from support.allocations import recorded_allocations
from support.checks import HALF_TYPES, NORMS, points, switch_planner, tiny_limits
from support.neighbours import assert_neighbours, check_knn
from support.retrieval import assert_best, reference
from torch_cdist_safe import Index, explain, knn, nearest_both

pytestmark = pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
ANGLES = ("cosine", "correlation")


@pytest.fixture(params=[False, True], ids=["as planned", "by group bounds"])
def bounds(request):
    switch_planner(prefers_gemm=request.param)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("m", "n", "d", "k"),
    [(1, 1501, 300, 10), (1, 901, 264, 4), (70, 1101, 17, 3), (35, 700, 136, 200), (2, 7, 20001, 3), (3, 20, 33, 2)],
)
def test_every_shape(device, bounds, dtype, m, n, d, k):
    x1, x2 = points(device, m, n, d, dtype)
    for p in (1, 2):
        check_knn(x1, x2, k, p)
    for metric in ("inner_product", *ANGLES):
        assert_best(knn(x1, x2, k, metric=metric), x1, x2, k, metric)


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


def awkward_rows(device, dtype, m, n, d):
    """Float32 queries, some nearly or exactly parallel to rows, and rows of every size with zeros, offsets and NaN."""
    x1, x2 = points(device, m, n, d)
    info = torch.finfo(dtype)
    x2[1::5] += 60
    x2[2], x2[3], x2[n - 1] = 0, 0.1, 0
    for row, size in ((4, info.max), (5, info.smallest_normal / 4), (7, info.smallest_normal)):
        x2[row] = x2[row] / x2[row].abs().max() * size
    x2 = x2.to(dtype)
    x1[::2] = x2[torch.arange(0, m, 2).add(1) % n].float()
    x1[::4] *= 1 + 1e-4 * torch.randn_like(x1[::4])
    x1[m - 1, 0] += 1
    return x1, x2


@pytest.mark.sanitize
@pytest.mark.parametrize("metric", ANGLES)
@pytest.mark.parametrize(("m", "n", "d"), [(1, 1501, 296), (2, 701, 37), (70, 1101, 17), (35, 700, 136), (2, 9, 5000)])
def test_angles_have_the_bits_of_unit_rows(device, bounds, dtype, metric, m, n, d):
    x1, x2 = awkward_rows(device, dtype, m, n, d)
    index = Index(x2, metric=metric)
    for k in (3, n):
        found = index.knn(x1, k)
        assert_best(found, x1, x2, k, metric)
        assert all(map(torch.equal, found, knn(x1, x2.float(), k, metric=metric)))
    pairs = index.radius(x1[:1], 2)
    assert torch.equal(pairs.distances[found.indices[0]], found.distances[0])
    queries = x1.to(dtype)
    nearest = knn(queries, x2, metric=metric)
    assert all(map(torch.equal, (part[:, 0] for part in nearest), nearest_both(queries, x2, metric=metric)))


@pytest.mark.parametrize("metric", ANGLES)
def test_rows_that_are_not_finite_come_last(device, bounds, dtype, metric):
    x1, x2 = points(device, 3, 300, 40, dtype)
    x1[1], x2[2, 3], x2[4, 0] = 0, math.inf, math.nan
    distances, indices = knn(x1, x2, 300, metric=metric)
    assert indices[:, -2:].tolist() == [[2, 4]] * 3 and distances[:, -2:].isnan().all()
    assert distances[:, :-2].isfinite().all() and (distances[1, :-2] == 1).all()


@pytest.mark.parametrize("k", [3, 150])
def test_angles_in_tight_clusters_and_in_chunks(device, bounds, dtype, k):
    """The GEMM cannot tell such rows apart, so their groups get direct bounds. Each row has a length of its own."""
    centres = torch.randn(2, 24, device=device)
    x1, x2 = (centres[torch.arange(len(x)) % 2] + 0.003 * x for x in points(device, 20, 24000, 24))
    x2 = (x2 * torch.rand_like(x2[:, :1]).add(0.1)).to(dtype)
    with tiny_limits():
        assert_best(Index(x2, metric="correlation").knn(x1, k), x1, x2, k, "correlation")


LAYOUTS = {
    "batches": lambda x: x,
    "unaligned": lambda x: x[..., 1:-2],
    "every other row": lambda x: x[..., ::2, :],
    "some rows of each matrix": lambda x: x[..., 5:, :],
    "swapped batches": lambda x: x.transpose(0, 1)[:2, :1],
    "a repeated matrix": lambda x: x[:, :1].expand(-1, 3, -1, -1),
    "a repeated row": lambda x: x[..., :1, :].expand(x.shape),
    "one matrix": lambda x: x[1, 2],
    "features apart": lambda x: x[..., ::2],
    "narrow": lambda x: x[..., :3],
    "no features": lambda x: x[..., :0],
    "no rows": lambda x: x[..., :0, :],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_angles_in_every_layout(device, bounds, dtype, layout):
    x2 = torch.randn(2, 3, 270, 44, device=device) * torch.rand(2, 3, 270, 1, device=device) + 0.5
    x2[..., 1, 6::50, :] = 0
    x2 = LAYOUTS[layout](x2.to(dtype))
    lengths = torch.tensor([[270], [101]], device=device)
    for m, metric, choice in ((1, "cosine", {}), (9, "correlation", {}), (9, "cosine", {"lengths2": lengths})):
        x1 = torch.randn(2, 3, m, x2.shape[-1], device=device).to(dtype)
        for k in (2, 200):
            assert_best(knn(x1, x2, k, metric=metric, **choice), x1, x2, k, metric, **choice)
        assert_best(Index(x2, metric=metric).knn(x1, 2), x1, x2, 2, metric)


def test_an_index_scales_its_rows_once(device, dtype):
    x1, x2 = points(device, 2, 500, 40, dtype)
    with recorded_allocations() as made:
        index = Index(x2, metric="cosine")
        for _ in range(2):
            index.knn(x1, 3)
    assert made.count(((500, 4), torch.float32)) == 1
    x2[7] = 4 * x1[0]
    assert_best(index.knn(x1, 3), x1, x2, 3, "cosine")


@pytest.mark.parametrize("m", [1, 40])
@pytest.mark.parametrize("metric", ["euclidean", "cityblock", "inner_product", *ANGLES])
def test_the_rows_are_not_copied(device, dtype, m, metric):
    x1, x2 = points(device, m, 6000, 96, dtype)
    queries = x1.float()
    with tiny_limits(), recorded_allocations() as made, torch.profiler.profile(record_shapes=True) as profile:
        knn(x1, x2, 5, metric=metric)
        Index(x2, metric=metric).knn(queries, 5)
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


@pytest.mark.parametrize("metric", ANGLES)
def test_angles_have_every_derivative(device, dtype, metric):
    x1, x2 = points(device, 9, 30, 20)
    x2 = x2.to(dtype)
    indices = Index(x2, metric=metric).knn(x1, 4).indices

    def derivatives(search, *inputs):
        leaves = [x.clone().requires_grad_() for x in inputs]
        first = torch.autograd.grad(search(*leaves).square().sum(), leaves, create_graph=True)
        second = torch.autograd.grad(first[0].square().sum(), leaves)
        return *first, *second, torch.func.jvp(search, inputs, tuple(x.flip(0) for x in inputs))[1]

    found = derivatives(lambda a, b: Index(b, metric=metric).knn(a, 4).distances, x1, x2)
    expected = derivatives(lambda a, b: reference(a, b, metric)[0].gather(1, indices), x1.double(), x2.double())
    for ours, true in zip(found, expected, strict=True):
        allowed = (
            max(1e-5, 2 * torch.finfo(ours.dtype).eps) * true.norm(dim=1) + torch.finfo(ours.dtype).smallest_normal
        )
        assert ((ours - true).norm(dim=1) <= allowed).all()


def test_angles_under_vmap_and_compile(device, dtype):
    x1, x2 = points(device, 5, 30, 20, dtype, batch=(2,))

    def search(a, b):
        return tuple(knn(a, b, 3, metric="correlation"))

    for transformed in (torch.vmap(search), torch.compile(search, backend="aot_eager", fullgraph=True)):
        assert_best(transformed(x1, x2), x1, x2, 3, "correlation")


def test_only_an_index_takes_mixed_types(device, dtype):
    x1, x2 = points(device, 3, 5, 20)
    with pytest.raises(RuntimeError, match=rf"same dtype.*float32.*{str(dtype)[6:]}"):
        knn(x1, x2.to(dtype))
    with pytest.raises(RuntimeError, match=r"same dtype.*float64"):
        Index(x2.to(dtype)).knn(x1.double())
