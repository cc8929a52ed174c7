"""A search reads the rows of x2 in their half type, in each kernel that it can take."""

import math

import pytest
import torch

from support.allocations import recorded_allocations
from support.checks import HALF_TYPES, NORMS, described, points, switch_planner, tiny_limits
from support.half_rows import ANGLES, LAYOUTS, awkward_rows
from support.neighbours import assert_neighbours, check_knn
from support.retrieval import assert_best
from support.spatial import assert_same_bits, cloud, offsets, tree
from torch_cdist_safe import Index, explain, knn, limits, nearest_both, radius

pytestmark = pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)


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


@pytest.mark.parametrize(
    ("m", "n", "d"),
    [
        (1, 9001, 1),
        (2, 3001, 3),
        pytest.param(150, 2101, 4, marks=pytest.mark.sanitize),
        (70, 1101, 9),
        (1, 901, 16),
        (3, 40, 0),
    ],
)
def test_narrow_rows(device, bounds, dtype, m, n, d):
    x1, x2 = points(device, m, n, d, dtype)
    for p, k in ((1, 2), (2, 5), (3, 150)):
        check_knn(x1, x2, k, p)
    for metric in ("inner_product", "cosine"):
        assert_best(knn(x1, x2, 3, metric=metric), x1, x2, 3, metric)


def assert_walks_agree(x1, x2, sizes=None, **metric):
    """Searches that walk the rows give the bits that they give for the same rows in float32."""
    ptr1, ptr2 = (None, None) if sizes is None else (offsets(side, x1.device) for side in sizes)
    index, wide = (Index(rows, ptr2=ptr2, **metric) for rows in (x2, x2.float()))
    lists = wide.knn(x1, 4, ptr1=ptr1)
    assert_same_bits(index.knn(x1, 4, ptr1=ptr1), lists)
    if metric.get("metric") != "inner_product":
        r = lists.distances[:, -1].nan_to_num(0).median().item()
        for options in ({}, {"k": 2}, {"capacity": 2 * len(x1)}):
            assert_same_bits(*(rows.radius(x1, r, ptr1=ptr1, **options) for rows in (index, wide)))


@pytest.mark.sanitize
@pytest.mark.parametrize(("d", "is_sorted"), [(3, True), (3, False), (41, False)])
def test_walks(device, dtype, d, is_sorted):
    x1, x2 = awkward_rows(device, dtype, 35, 75, d)
    with tree(is_sorted):
        assert_walks_agree(x1, x2)
        assert_walks_agree(x1, x2, ([2, 0, 33], [40, 5, 30]), metric="correlation")


@pytest.mark.parametrize(("m", "n", "d"), [(40, 1300, 1), (70, 300, 2), (33, 200, 16), (9, 90, 300), (2, 19, 70001)])
def test_walks_by_every_metric(device, dtype, m, n, d):
    x1, x2 = awkward_rows(device, dtype, m, n, d + 1)
    x1, x2 = x1[:, 1:], x2[:, 1:]
    x2[9, 0], x2[11, -1] = math.inf, math.nan
    metrics = [
        {"p": 2},
        *({"metric": name} for name in (*ANGLES, "inner_product")),
        *({"p": p} for p in NORMS if p != 2),
    ]
    for metric in metrics[: 2 if d > 1000 else None]:
        rows = x2.where(x2.abs() < 1e6, 1) if "inner_product" in metric.values() else x2  # its terms must not overflow
        for is_sorted in (False, True)[: 1 + (d <= 16)]:
            # Under the usual limit, a GPU would add up the widest rows in another order.
            with tree(is_sorted), limits(launch_ms=10_000), described(metric):
                assert_walks_agree(x1, rows, **metric)
                assert_walks_agree(x1, rows, ([1, 0, m - 1], [n - 7, 4, 3]), **metric)


@pytest.mark.parametrize("kind", ["tiny", "huge", "duplicates"])
def test_walks_rescale_their_sums(device, dtype, kind):
    x1, x2 = (cloud(kind, n, 150, device, dtype) for n in (5, 60))
    for p in (2, 3):
        assert_walks_agree(torch.cat((x1, x2[:2])).float(), x2, p=p)


@pytest.mark.parametrize("is_sorted", [False, True])
def test_every_number_is_widened_exactly(device, dtype, is_sorted):
    numbers = torch.arange(-(2**15), 2**15, device=device).short().view(dtype).unsqueeze(1)
    with tree(is_sorted):
        pairs = Index(numbers, math.inf).radius(numbers.new_zeros(1, 1, dtype=torch.float32), math.inf)
        signs = Index(numbers, math.inf).knn(numbers[~numbers.isnan()].unique()[::97, None].float())
    assert torch.equal(pairs.distances, numbers[~numbers.isnan()].float().abs())
    assert not signs.distances.nan_to_num(0, 0).any()


@pytest.mark.parametrize("metric", ["euclidean", *ANGLES])
def test_batches_of_trees(device, dtype, metric):
    x1, x2 = points(device, 50, 140, 5, dtype, batch=(3,))
    x1, x2, lengths = x1[..., 1:], x2[:, 7:, 1:], torch.tensor([133, 0, 70], device=device)
    x2[:, 3], x2[2, 70:] = 0, math.nan
    with tree(True):
        found = knn(x1, x2, 6, metric=metric, lengths2=lengths)
    with tree(False):
        assert_same_bits(found, knn(x1, x2, 6, metric=metric, lengths2=lengths))


def test_periodic_pairs(device, dtype):
    x1, x2 = points(device, 20, 30, 3)
    x2, cell = x2.to(dtype), 2 * torch.eye(3, device=device)
    assert_same_bits(Index(x2).radius(x1, 1.1, cell=cell), radius(x1, x2.float(), 1.1, cell=cell))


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


@pytest.mark.parametrize("metric", ANGLES)
@pytest.mark.parametrize(
    ("m", "n", "d"),
    [
        (1, 1501, 296),
        (35, 700, 136),
        *(pytest.param(*shape, marks=pytest.mark.sanitize) for shape in ((2, 701, 37), (70, 1101, 17), (2, 9, 5000))),
    ],
)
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
    with pytest.raises(RuntimeError, match=rf"same dtype.*float32.*{str(dtype)[6:]}"):
        radius(x1, x2.to(dtype), 1)
    with pytest.raises(RuntimeError, match=r"same dtype.*float64"):
        Index(x2.to(dtype)).knn(x1.double())
