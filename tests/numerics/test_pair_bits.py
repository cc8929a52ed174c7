"""A pair's distance has the same bits in every search, whatever the shape of the call and the kernels that it takes."""

import pytest
import torch

from support.checks import FULL_TYPES, NORMS, points, switch_planner
from support.neighbours import assert_neighbours
from torch_cdist_safe import Index, knn, nearest_both, radius

METRICS = [{"p": p} for p in NORMS] + [{"metric": "cosine"}, {"metric": "inner_product"}]


def matrix_of(found):
    return torch.empty_like(found.distances).scatter_(-1, found.indices, found.distances)


@pytest.mark.parametrize("dtype", FULL_TYPES, ids=str)
@pytest.mark.parametrize("options", METRICS, ids=str)
@pytest.mark.parametrize(("n", "d"), [(1500, 9), (1100, 150), (40, 5000)])
def test_any_shape_gives_the_bits_of_all_pairs(device, dtype, options, n, d):
    x1, x2 = points(device, 20, n, d, dtype)
    matrix = matrix_of(knn(x1, x2, n, **options))
    index = Index(x2, **options)
    for prefers_groups in (False, True):
        switch_planner(prefers_gemm=prefers_groups)
        for m, k in [(1, 3), (1, min(n, 200)), (3, 1), (20, 5)]:
            best = matrix[:m].sort(stable=True, descending=options.get("metric") == "inner_product")
            for found in (knn(x1[:m], x2, k, **options), index.knn(x1[:m], k)):
                assert torch.equal(found.distances, best.values[:, :k]), (m, k, prefers_groups)
                assert torch.equal(found.indices, best.indices[:, :k]), (m, k, prefers_groups)


@pytest.mark.parametrize("p", [0.5, 1, 2])
@pytest.mark.parametrize("d", [40, 700])
def test_the_radius_of_a_neighbour_holds_it(device, p, d):
    x1, x2 = points(device, 1, 900, d)
    distances, indices = knn(x1, x2, 7, p)
    pairs = radius(x1, x2, distances[0, -1].item(), p)
    assert torch.equal(pairs.edge_index[1], indices[0].sort().values)
    assert torch.equal(pairs.distances, distances[0, indices[0].argsort()])
    assert torch.equal(nearest_both(x1, x2, p).distances2[indices], distances)


@pytest.mark.sanitize
@pytest.mark.parametrize("options", [{"p": 0.5}, {"p": 2}, {"metric": "inner_product"}], ids=str)
@pytest.mark.parametrize("k", [5, 200])
def test_rows_that_differ_only_by_rounding(device, options, k):
    """Their order is decided by the last bits, which a kernel that sums in another order does not have."""
    x2 = torch.rand(300, device=device)[torch.rand(30000, 300, device=device).argsort()]
    x1 = torch.full((1, 300), 0.3, device=device)
    switch_planner(prefers_gemm=True)
    together = knn(x1.expand(5, -1), x2, k, **options)
    switch_planner(num_sms=4)  # one query then takes distance_skinny
    alone = knn(x1, x2, k, **options)
    assert torch.equal(together.indices[:1], alone.indices) and torch.equal(together.distances[:1], alone.distances)
    if "p" in options:
        assert_neighbours(alone, x1, x2, k, **options)
