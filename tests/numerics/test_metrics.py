"""The named metrics, in every function that takes one."""

import math

import pytest
import torch

from support.checks import FULL_TYPES, HALF_TYPES, NO_MM, points, switch_planner, tiny_limits
from support.retrieval import assert_best, assert_values, reference
from support.spatial import assert_same_bits, offsets, tree
from torch_cdist_safe import Index, cdist, cdist_chunks, knn, nearest_both, pdist, radius

NAMES = (
    "minkowski",
    "euclidean",
    "sqeuclidean",
    "cityblock",
    "manhattan",
    "chebyshev",
    "hamming",
    "cosine",
    "correlation",
)
ANGLES = ("cosine", "correlation")


@pytest.fixture(params=[False, True], ids=["kernels", "torch's ops"])
def route(request, device):
    if request.param:
        if device != "cpu":
            pytest.skip("the CPU stands in for such a device")
        request.getfixturevalue("without_kernels")


@pytest.mark.parametrize("metric", NAMES)
def test_values_are_scipys(device, route, metric):
    scipy_distance = pytest.importorskip("scipy.spatial.distance")
    x1, x2 = ((3 * x).round() for x in points(device, 9, 30, 7, torch.float64))
    name = metric.replace("manhattan", "cityblock")
    matrix = torch.from_numpy(scipy_distance.cdist(x1.cpu(), x2.cpu(), name)).to(device)
    close = {"rtol": 1e-12, "atol": 1e-15}
    torch.testing.assert_close(cdist(x1, x2, metric=metric), matrix, **close)
    torch.testing.assert_close(
        pdist(x2, metric=metric).cpu(), torch.from_numpy(scipy_distance.pdist(x2.cpu(), name)), **close
    )
    torch.testing.assert_close(
        torch.cat([b for _, b in cdist_chunks(x1, x2, max_bytes=999, metric=metric)]), matrix, **close
    )
    torch.testing.assert_close(knn(x1, x2, 5, metric=metric).distances, matrix.sort().values[:, :5], **close)
    torch.testing.assert_close(nearest_both(x1, x2, metric=metric)[::2], (matrix.amin(1), matrix.amin(0)), **close)
    r = matrix.median().item() + 1e-9
    pairs = radius(x1, x2, r, metric=metric)
    assert torch.equal(pairs.edge_index, (matrix <= r).nonzero().T)
    torch.testing.assert_close(pairs.distances, matrix[matrix <= r], **close)


def test_squared_pdist(device, route):
    x = torch.randn(2, 9, 4, device=device, dtype=torch.float64)
    torch.testing.assert_close(pdist(x, squared=True), pdist(x).square())


@pytest.mark.parametrize("dtype", FULL_TYPES)
def test_cosines_that_peers_get_wrong(device, route, dtype):
    def cosine(a, b):
        return cdist(*(torch.tensor([row], device=device, dtype=dtype) for row in (a, b)), metric="cosine").item()

    assert cosine([1] * 5, [1] * 5) == cosine([-0.0, 3], [0, 6]) == 0
    assert cosine([1, 0], [1, 1e-4]) == pytest.approx(5e-9, rel=1e-4)
    assert cosine([0, 0], [1, 2]) == cosine([1, 2], [0, 0]) == cosine([0, 0], [0, 0]) == cosine([], []) == 1
    assert cosine([-0.0, 1], [0, -1]) == 2
    for size in (1e30, 1e-30):
        assert cosine([3 * size, size], [1 / size, 2 / size]) == pytest.approx(cosine([3, 1], [1, 2]), rel=1e-6)
    assert all(math.isnan(cosine([bad, 1], other)) for bad in (math.nan, math.inf) for other in ([1, 1], [0, 0]))


@pytest.mark.parametrize("metric", ANGLES)
@pytest.mark.parametrize("dtype", FULL_TYPES + HALF_TYPES)
@pytest.mark.parametrize("d", [1, 3, 9, 70, 515, pytest.param(4099, marks=pytest.mark.sanitize)])
def test_the_bound_holds_at_every_angle_and_size(device, metric, dtype, d):
    info, base = torch.finfo(dtype), torch.randn(d, dtype=torch.float64)
    near = base + torch.logspace(-16, 0, 12, dtype=torch.float64)[:, None] * torch.randn(12, d)
    extremes = [base / base.abs().max() * size for size in (info.max, info.smallest_normal, 0)]
    x = torch.cat((near, -near[::3], 1000 + near[-3:], torch.stack(extremes), torch.full((1, d), 0.1))).to(
        device, dtype
    )
    expected = reference(x, x, metric)
    found = cdist(x, x, metric=metric)
    assert found.dtype == dtype and found.min() >= 0 and found.max() <= 2 and torch.equal(found, found.T)
    assert_values(found, *expected)
    i, j = torch.triu_indices(len(x), len(x), 1, device=device)
    assert_values(pdist(x, metric=metric), expected[0][i, j], expected[1][i, j])
    # A row's direction does not depend on the rows or the layout around it.
    assert cdist(x[11:12], x.T.contiguous().T, metric=metric)[0, 11] == (d == 1 and metric == "correlation")


@pytest.mark.parametrize("metric", ANGLES)
@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_a_direction_is_the_same_in_every_type_and_layout_at_every_width(device, metric, dtype):
    for d in range(1, 67):
        x1, x2 = points(device, 3, 37, d)
        x2 = x2.to(dtype)
        found = knn(x1, x2.float(), 37, metric=metric)
        assert_best(found, x1, x2.float(), 37, metric)
        # Transposed rows are copied, and then normalised in place.
        for rows in (x2, x2.float().T.contiguous().T):
            assert_same_bits(Index(rows, metric=metric).knn(x1, 37), found)


@pytest.mark.sanitize
@pytest.mark.parametrize("metric", ["cosine", "hamming"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_batches_and_large_matrices(device, metric, dtype):
    for shape1, shape2 in (((2, 1, 19, 2), (3, 37, 2)), ((3, 70, 2), (2100, 2)), ((0, 3, 2), (4, 2)), ((3, 2), (0, 2))):
        x1, x2 = (torch.randn(shape, device=device).round().to(dtype) for shape in (shape1, shape2))
        with tiny_limits():
            assert_values(cdist(x1, x2, metric=metric), *reference(x1, x2, metric))
    x = torch.randn(2, 300, 2, device=device).round().to(dtype)
    i, j = torch.triu_indices(300, 300, 1, device=device)
    assert torch.equal(pdist(x, metric=metric), cdist(x, x, metric=metric)[:, i, j])


def test_cosine_by_the_matrix_product(device):
    x1, x2 = (x + 3 for x in points(device, 300, 700, 200))
    x1[5], x2[9], x2[10] = 0, 0, x1[0]
    switch_planner(prefers_gemm=True)
    found, lists = cdist(x1, x2, metric="cosine"), knn(x1, x2, 5, metric="cosine")
    assert_values(found[:20], *reference(x1[:20], x2, "cosine"))
    assert_best([part[:20] for part in lists], x1[:20], x2, 5, "cosine")
    assert found[0, 10] == 0


@pytest.mark.sanitize
@pytest.mark.parametrize("mode", ["use_mm_for_euclid_dist", NO_MM])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_cosines_that_the_kernels_halve_as_they_store(device, mode, dtype):
    """Some pairs fail the GEMM's guard, and so do most in the last rows. Zero rows are in only some of the tiles."""
    x = torch.randn(700, 20, device=device)
    x[1:90:2], x[400:] = -x[:90:2], x[400] + 0.01 * x[400:]
    x[[17, 530]], x[300, 3] = 0, math.nan
    x, (i, j) = x.to(dtype), torch.triu_indices(700, 700, 1, device=device)
    expected, allowed = reference(x, x, "cosine")
    switch_planner(prefers_gemm=mode != NO_MM, num_sms=2, pivots=False)
    found = cdist(x, x[20:], 2, mode, metric="cosine")
    assert_values(pdist(x, metric="cosine"), expected[i, j], allowed[i, j])
    assert_values(found, expected[:, 20:], allowed[:, 20:])
    assert found.nan_to_num().max() <= 2


def test_a_fraction_of_more_features_than_float16_can_count(device):
    x = torch.zeros(2, 70000, device=device, dtype=torch.float16)
    x[1] = 1
    assert cdist(x, x, 2, NO_MM, metric="hamming").tolist() == [[0, 1], [1, 0]]


SEARCHES = [
    (1, 3000, 100, 10),
    (140, 1500, 3, 4),
    (40, 700, 33, 128),
    (9, 1400, 5, 129),
    (3, 1100, 40, 1200),
    (4, 5, 0, 3),
]


@pytest.mark.sanitize
@pytest.mark.parametrize("metric", ["cosine", "inner_product"])
@pytest.mark.parametrize(("m", "n", "d", "k"), SEARCHES)
@pytest.mark.parametrize("has_labels", [False, True])
def test_searches(device, metric, m, n, d, k, has_labels):
    x1, x2 = points(device, m, n, d)
    x2 *= torch.logspace(-3, 3, n, device=device)[torch.randperm(n), None]
    x2[::7], x1[2:3] = 0, 0
    labels = {"labels1": torch.randint(3, (m,), device=device), "labels2": torch.randint(3, (n,), device=device)}
    choice = labels if has_labels else {"exclude_self": True}
    for prefers_groups in (False, True):
        switch_planner(prefers_gemm=prefers_groups, tree=False)
        found = knn(x1, x2, k, metric=metric, **choice)
        assert_best(found, x1, x2, k, metric, **choice)


@pytest.mark.parametrize("metric", [*ANGLES, "inner_product", "hamming"])
@pytest.mark.parametrize("dtype", FULL_TYPES + HALF_TYPES)
def test_padded_batches_with_labels(device, route, metric, dtype):
    x1, x2 = (x.round() for x in points(device, 11, 40, 6, dtype, batch=(2, 3)))
    x2[:, 1, 25:] = math.nan
    choice = {
        "lengths2": torch.tensor([40, 25, 2], device=device),
        "labels1": torch.randint(2, (3, 11), device=device, dtype=torch.uint8),
        "labels2": torch.randint(2, (40,), device=device, dtype=torch.int32),
    }
    assert_best(knn(x1, x2, 7, metric=metric, **choice), x1, x2, 7, metric, **choice)


def test_zero_rows_in_a_search(device, route):
    x1 = torch.tensor([[1.0, 0], [0, 0]], device=device)
    x2 = torch.tensor([[-1.0, 0], [0, 0], [1, 9], [-1, 9], [0, 0]], device=device)
    for uses_tree in (False, True):
        with tree(uses_tree):
            found, pairs = knn(x1, x2, 5, metric="cosine"), radius(x1, x2, 0.999, metric="cosine")
            assert radius(x1, x2, 1, metric="cosine").offsets.tolist() == [0, 3, 8]
            assert radius(x1, x2, 2, metric="cosine").distances.max() == 2
        assert found.indices.tolist() == [[2, 1, 4, 3, 0], [0, 1, 2, 3, 4]]
        assert found.distances[0, [1, 2, 4]].tolist() == [1, 1, 2] and (found.distances[1] == 1).all()
        assert pairs.edge_index.tolist() == [[0], [2]]


@pytest.mark.parametrize("dtype", FULL_TYPES)
def test_the_order_of_products(device, route, dtype):
    info = torch.finfo(dtype)
    values = [
        math.inf,
        2.0**100,
        3,
        3,
        1,
        info.smallest_normal,
        0,
        -info.smallest_normal,
        -1,
        -(2.0**100),
        -math.inf,
        math.nan,
    ]
    order = [7, 0, 3, 11, 5, 9, 1, 10, 2, 8, 4, 6]
    x2 = torch.empty(12, 1, device=device, dtype=dtype)
    x2[order, 0] = torch.tensor(values, device=device, dtype=dtype)
    found = knn(x2.new_ones(1, 1), x2, 13, metric="inner_product")
    assert found.indices.tolist() == [[*order, -1]]
    assert_same_bits([found.distances], [x2.new_tensor([[*values, -math.inf]])])


@pytest.mark.sanitize
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner_product"])
def test_labels_in_trees_and_ragged_batches(device, metric):
    x = torch.randn(2, 300, 3, device=device).round()
    labels = torch.randint(2, (2, 300), device=device) * 2**62 - 5
    with tree(False):
        expected = knn(x, x, 6, metric=metric, labels1=labels, labels2=labels)
    assert (labels.gather(1, expected.indices.flatten(1)).view(2, 300, 6) != labels.unsqueeze(-1)).all()
    flat, ptr = x.flatten(0, 1), offsets([300, 300], device)
    with tree(True):
        assert_same_bits(knn(x, x, 6, metric=metric, labels1=labels, labels2=labels), expected)
        found = knn(
            flat, flat, 6, metric=metric, labels1=labels.flatten(), labels2=labels.flatten(), ptr1=ptr, ptr2=ptr
        )
    assert_same_bits((found.distances.view(2, 300, 6), found.indices.view(2, 300, 6) % 300), expected)


@pytest.mark.parametrize("metric", ["hamming", "cosine", "sqeuclidean"])
@pytest.mark.parametrize("dtype", FULL_TYPES + HALF_TYPES)
def test_the_radius_of_a_neighbour_is_exact_in_every_unit(device, route, metric, dtype):
    x1, x2 = (x.round() for x in points(device, 1, 60, 7, dtype))
    distances = knn(x1, x2, 60, metric=metric).distances[0].double()
    for r in distances[::9].tolist():
        for limit in (r, math.nextafter(r, 0)):
            assert radius(x1, x2, limit, metric=metric).offsets[-1] == (distances <= limit).sum()
