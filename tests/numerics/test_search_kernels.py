"""Each way in which the GPU makes a search's group bounds, on data that tries to make it rule out a true neighbour."""

import math

import pytest
import torch

from support.allocations import allocating_with, poisoned
from support.cards import has_gemm
from support.checks import FULL_TYPES, NORMS, kernels_of, points, switch_planner, tiny_limits
from support.neighbours import assert_neighbours, check_knn, check_nearest_both
from support.regimes import SPLIT_SEARCHES
from support.retrieval import assert_best
from torch_cdist_safe import knn


@pytest.fixture
def group_min(gpu):
    """Left alone, the planner would write the distances themselves for these small inputs."""
    switch_planner(prefers_gemm=True)
    return gpu


@pytest.fixture
def gemm(group_min):
    if not has_gemm():
        pytest.skip("the GEMM needs sm_80")
    return group_min


def hard_cases(device, d, dtype, m=130, n=2100):
    def normal():
        return points(device, m, n, d, dtype)

    def scaled(factor):
        return tuple(x * factor for x in normal())

    extreme = 1e25 if dtype == torch.float32 else 1e200
    yield "tiny", scaled(1 / extreme)
    yield "huge", scaled(extreme)
    yield "offset", tuple(x + 1e4 for x in normal())
    yield "many ties", tuple(x.round() for x in normal())
    x1, x2 = normal()
    yield "duplicates", (torch.cat([x1[:60], x2[:70]]), x2[torch.randint(90, (n,), device=device)])
    yield "ever nearer", (x1 * 0.01, x2[x2.norm(dim=1).argsort(descending=True)])
    centres = torch.randn(7, d, device=device, dtype=dtype)
    yield "clusters", tuple(centres[torch.arange(len(x), device=device) % 7] + 1e-3 * x for x in (x1, x2))
    yield "mixed scales", tuple(x * torch.logspace(-15, 15, len(x), device=device)[:, None] for x in (x1, x2))
    x1[3], x1[5, 0], x2[::50], x2[7, 0], x2[1::3] = math.nan, math.inf, math.nan, -math.inf, 0
    yield "special values", (x1, x2)


@pytest.mark.parametrize("dtype", FULL_TYPES, ids=str)
@pytest.mark.parametrize("p", NORMS)
def test_group_min_tiles(group_min, dtype, p):
    for m, n, d, k in [(131, 3001, 3, 1), (70, 9001, 9, 17), (200, 1300, 16, 4), (33, 20000, 2, 128)]:
        x1, x2 = points(group_min, m, n, d, dtype)
        assert "group_min_tiles" in kernels_of(lambda x1=x1, x2=x2, k=k: knn(x1, x2, k, p))
        check_knn(x1, x2, k, p)
    if p != 2:
        check_knn(*points(group_min, 131, 1500, 301, dtype), 3, p)


@pytest.mark.parametrize("dtype", [*FULL_TYPES, torch.bfloat16], ids=str)
def test_group_min_gemm(gemm, dtype):
    for m, n, d, k in [
        (131, 3001, 17, 1),
        (300, 1001, 129, 10),
        (70, 40001, 32, 2),
        (40, 700, 2100, 33),
        (5, 3, 64, 4),
    ]:
        x1, x2 = points(gemm, m, n, d, dtype)
        assert "group_min_gemm" in kernels_of(lambda x1=x1, x2=x2, k=k: knn(x1, x2, k))
        check_knn(x1, x2, k)
        check_knn(x1, x2, k, squared=True)


@pytest.mark.parametrize("dtype", FULL_TYPES, ids=str)
@pytest.mark.parametrize(("d", "p"), [(3, 2), (7, 2), (5, 3), (6, 100), (40, 1), (48, 2), (200, 2)])
def test_hard_data(group_min, dtype, d, p):
    for name, (x1, x2) in hard_cases(group_min, d, dtype):
        for k in (1, 9, 40, 150):
            try:
                assert_neighbours(knn(x1, x2, k, p), x1, x2, k, p)
            except AssertionError as error:
                raise AssertionError(f"{name}, k={k}: {error}") from error


@pytest.mark.parametrize("dtype", FULL_TYPES, ids=str)
@pytest.mark.parametrize("d", [17, 200, 2100])
def test_hard_data_with_pivots(gemm, dtype, d):
    switch_planner(prefers_gemm=True, pivots=True)
    for name, (x1, x2) in hard_cases(gemm, d, dtype, n=2100 if d < 1000 else 500):
        for k in (1, 9, 150):
            try:
                assert_neighbours(knn(x1, x2, k), x1, x2, k)
            except AssertionError as error:
                raise AssertionError(f"{name}, k={k}: {error}") from error


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(("clusters", "pivots"), [(4, True), (50, False), (150, True)])
def test_tight_clusters(gemm, clusters, pivots, dtype):
    """Few clusters are resolved by the residuals, and many by the lists of close columns."""
    centres = torch.randn(clusters, 40, device=gemm)
    x1, x2 = (centres[torch.randint(clusters, (len(x),))] + 3e-3 * x for x in points(gemm, 140, 9000, 40))
    x1, x2 = x1.to(dtype), x2.to(dtype)
    switch_planner(prefers_gemm=True, pivots=pivots)
    for squared in (False, True):
        assert_neighbours(knn(x1, x2, 2, squared=squared), x1, x2, 2, squared=squared)
    assert_best(knn(x1, 7 * x2, 2, metric="cosine"), x1, 7 * x2, 2, "cosine")


@pytest.mark.parametrize("dtype", FULL_TYPES, ids=str)
@pytest.mark.parametrize("pivots", [False, True])
@pytest.mark.parametrize(("n", "d", "k"), [(3001, 20, 8), (20001, 64, 8), (60001, 24, 2), (9001, 2100, 3)])
def test_clusters_of_every_tightness(gemm, n, d, k, pivots, dtype):
    """Their widths lie on both sides of what counts as close, and a group holds from none to all of a cluster."""
    clusters = n // 40
    centres = torch.randn(clusters, d, device=gemm, dtype=dtype)
    widths = torch.logspace(-4, -0.7, clusters, device=gemm)[torch.randperm(clusters), None]
    members = torch.randint(clusters, (n,), device=gemm)
    members[: n // 3] = members[: n // 3].sort().values
    x2 = centres[members] + widths[members] * torch.randn(n, d, device=gemm, dtype=dtype)
    x1, labels = x2[n // 3 - 100 : n // 3 + 100], torch.arange(n, device=gemm)
    switch_planner(prefers_gemm=True, pivots=pivots)
    assert_neighbours(knn(x1, x2, k), x1, x2, k)
    assert_neighbours(knn(x2[:200], x2, k, exclude_self=True), x2[:200], x2, k, exclude_self=True)
    others = knn(x1, x2, k, labels1=labels[n // 3 - 100 : n // 3 + 100], labels2=labels)
    with tiny_limits():
        assert torch.equal(others.indices, knn(x1, x2, k + 1).indices[:, 1:])


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", FULL_TYPES, ids=str)
@pytest.mark.parametrize(("d", "pivots"), [(40, None), (130, False), (70, True)])
def test_blocks_that_take_several_tiles(gemm, d, pivots, dtype):
    x1, x2 = points(gemm, 520, 2700, d, dtype)
    switch_planner(prefers_gemm=True, num_sms=1, pivots=pivots)
    check_knn(x1, x2, 3)
    check_knn(x1[:40].view(2, 20, d), x2, 50, lengths2=torch.tensor([2700, 1300], device=gemm))
    assert_best(knn(x1[:9], x2, 5, metric="inner_product"), x1[:9], x2, 5, "inner_product")


@pytest.mark.parametrize("d", [3, 64])
def test_group_bounds_do_not_change_the_result(gpu, d):
    """A group's bound has the same bits as its refined distance, or a tie could go to the wrong row."""
    x1, x2 = points(gpu, 3000, 5000, d)
    x2[2500:] = x2[:2500]
    plain = knn(x1, x2, 5, p=1)
    switch_planner(prefers_gemm=True)
    assert all(map(torch.equal, knn(x1, x2, 5, p=1), plain))


@pytest.mark.sanitize
@pytest.mark.parametrize("d", [3, 11, 40])
def test_lengths_and_exclude_self(group_min, d):
    x = torch.randn(3, 700, d, device=group_min)
    lengths = torch.tensor([700, 0, 391], device=group_min)
    x[1], x[2, 391:] = math.nan, math.nan
    check_knn(x, x, 2, exclude_self=True, lengths1=lengths, lengths2=lengths)
    check_nearest_both(x, x.flip(-1), lengths1=lengths, lengths2=lengths)


@pytest.mark.sanitize
def test_rows_that_give_up_are_recomputed_directly(gemm):
    x1, x2 = points(gemm, 260, 900, 32)
    x1[130:140], x2[::2] = 1 + 1e-5 * x1[130:140], 1 + 1e-5 * x2[::2]
    check_knn(x1, x2, 3)


@pytest.mark.sanitize
def test_splits_of_one_row_are_merged(gpu):
    for n, k, _ in SPLIT_SEARCHES:
        x1, x2 = points(gpu, 2, n, 2)
        check_knn(x1, x2.round(decimals=1), k)


@pytest.mark.parametrize(
    ("m", "n", "d", "k"), [(700, 30001, 3, 5), (600, 9001, 70, 3), (3, 400001, 5, 7), (9, 11, 300001, 4)]
)
@pytest.mark.parametrize("preferred", [False, True])
def test_lists_continue_from_chunk_to_chunk(group_min, preferred, m, n, d, k):
    switch_planner(prefers_gemm=preferred)
    x1, x2 = points(group_min, m, n, d)
    x2[-(n // 3) :] = x2[: n // 3]
    x2[n // 2 :: 2], x1[::200] = 5 + 1e-5 * x2[n // 2 :: 2], 5
    with tiny_limits():
        check_knn(x1, x2, k)


def test_the_residuals_miss_neighbours_without_their_error_bound(gemm):
    centres = torch.randn(1000, 64, device=gemm)
    x1, x2 = (centres[torch.arange(len(x)) % 1000] + 1e-3 * x for x in points(gemm, 500, 4000, 64))
    switch_planner(prefers_gemm=True, pivots=True)
    check_knn(x1, x2, 1)
    switch_planner(prefers_gemm=True, pivots=True, unguarded=True)
    with pytest.raises(AssertionError, match="omitted"):
        assert_neighbours(knn(x1, x2, 1), x1, x2, 1)


def test_the_gemm_misses_neighbours_without_its_error_bound(gemm):
    x1, x2 = points(gemm, 500, 4000, 64)
    x1, x2 = 1e-4 * x1, x2 / x2.norm(dim=1, keepdim=True) * (1 + 1e-4 * torch.rand(4000, 1, device=gemm))
    x2[400:] *= 2
    check_knn(x1, x2, 1)
    switch_planner(prefers_gemm=True, unguarded=True)
    with pytest.raises(AssertionError, match="omitted"):
        assert_neighbours(knn(x1, x2, 1), x1, x2, 1)


@pytest.mark.parametrize("dtype", FULL_TYPES, ids=str)
@pytest.mark.parametrize("d", [17, 200, 2100])
def test_inner_products_by_the_gemm(gemm, dtype, d):
    x1, x2 = points(gemm, 131, 2001, d, dtype)
    assert "group_min_gemm" in kernels_of(lambda: knn(x1, x2, 3, metric="inner_product"))
    lengths = torch.logspace(-6, 6, len(x2), device=gemm)[torch.randperm(len(x2)), None]
    extreme = 1e25 if dtype == torch.float32 else 1e200
    x1[7], x2[5::100] = 0, 0
    for a, b in [
        (x1, x2),
        (x1, x2 * lengths),
        (x1.abs(), -x2.abs() * lengths),
        (x1 + 30, x2 + 30),
        (x1 * extreme, x2 / extreme),
    ]:
        for k in (1, 40, 200):
            assert_best(knn(a, b, k, metric="inner_product"), a, b, k, "inner_product")


def test_the_gemm_misses_products_without_its_error_bound(gemm):
    x1, x2 = points(gemm, 500, 4000, 64)
    x2[:400] = 3 + 3e-3 * x2[:400]
    x1 = x1 - x1.mean(-1, keepdim=True) + 1
    assert_best(knn(x1, x2, 1, metric="inner_product"), x1, x2, 1, "inner_product")
    switch_planner(prefers_gemm=True, unguarded=True)
    with pytest.raises(AssertionError, match="omitted"):
        assert_best(knn(x1, x2, 1, metric="inner_product"), x1, x2, 1, "inner_product")


def test_the_switch_gives_a_search_pivots(gemm):
    switch_planner(prefers_gemm=True, pivots=True)
    assert "assign_rows" in kernels_of(lambda: knn(*points(gemm, 130, 2100, 40)))


@pytest.mark.parametrize(("d", "k"), [(3, 1), (3, 5), (40, 5), (40, 140)])
@pytest.mark.parametrize("preferred", [False, True])
def test_padding_changes_no_workspace(group_min, preferred, d, k):
    """A kernel that read the padding would leave its traces in the centre, the packed rows or the distances."""
    switch_planner(prefers_gemm=preferred)
    x1, x2 = points(group_min, 300, 900, d, batch=(3,))
    lengths1, lengths2 = torch.tensor([[300, 10, 131], [70, 900, 0]], device=group_min)

    def all_memory(padding):
        arrays = []
        sides = ((x1, lengths1), (x2, lengths2))
        padded = [
            x.masked_fill((torch.arange(x.shape[1], device=group_min) >= n[:, None])[..., None], padding)
            for x, n in sides
        ]
        with allocating_with(lambda *args: arrays.append(poisoned(*args)) or arrays[-1]):
            knn(*padded, k, lengths1=lengths1, lengths2=lengths2)
        return torch.cat([array.flatten().view(torch.uint8) for array in arrays])

    assert torch.equal(all_memory(0.0), all_memory(1e6))
