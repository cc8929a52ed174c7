"""Each way in which the GPU makes a search's keys, on data that tries to make it rule out a true neighbour."""

import math

import pytest
import torch

from support.checks import FULL_TYPES, NORMS, kernels_of, points, switch_planner, tiny_limits
from support.neighbours import assert_neighbours, check_knn, check_nearest_both
from torch_cdist_safe import _chosen_kernel, knn, limits


@pytest.fixture
def minima(gpu):
    """Left alone, the planner would write the distances themselves for these small inputs."""
    switch_planner(prefers_gemm=True)
    yield gpu
    switch_planner()


@pytest.fixture
def product(minima):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("the product needs sm_80")
    return minima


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
def test_minima_of_tiles(minima, dtype, p):
    for m, n, d, k in [(131, 3001, 3, 1), (70, 9001, 9, 17), (200, 1300, 16, 4), (33, 20000, 2, 128)]:
        x1, x2 = points(minima, m, n, d, dtype)
        assert "group_min_tiles" in kernels_of(lambda x1=x1, x2=x2, k=k: knn(x1, x2, k, p))
        check_knn(x1, x2, k, p)
    if p != 2:
        check_knn(*points(minima, 131, 1500, 301, dtype), 3, p)


@pytest.mark.parametrize("dtype", [*FULL_TYPES, torch.bfloat16], ids=str)
def test_minima_of_the_product(product, dtype):
    for m, n, d, k in [
        (131, 3001, 17, 1),
        (300, 1001, 129, 10),
        (70, 40001, 32, 2),
        (40, 700, 2100, 33),
        (5, 3, 64, 4),
    ]:
        x1, x2 = points(product, m, n, d, dtype)
        assert "group_min_gemm" in kernels_of(lambda x1=x1, x2=x2, k=k: knn(x1, x2, k))
        check_knn(x1, x2, k)
        check_knn(x1, x2, k, squared=True)


@pytest.mark.parametrize("dtype", FULL_TYPES, ids=str)
@pytest.mark.parametrize(("d", "p"), [(3, 2), (7, 2), (5, 3), (6, 100), (40, 1), (48, 2), (200, 2)])
def test_hard_data(minima, dtype, d, p):
    for name, (x1, x2) in hard_cases(minima, d, dtype):
        for k in (1, 9, 40):
            try:
                assert_neighbours(knn(x1, x2, k, p), x1, x2, k, p)
            except AssertionError as error:
                raise AssertionError(f"{name}, k={k}: {error}") from error


@pytest.mark.parametrize("d", [3, 64])
def test_the_keys_do_not_change_the_result(gpu, d):
    """A group's least distance has the same bits as its rescan, or a tie could go to the wrong row."""
    x1, x2 = points(gpu, 3000, 5000, d)
    x2[2500:] = x2[:2500]
    plain = knn(x1, x2, 5, p=1)
    switch_planner(prefers_gemm=True)
    try:
        assert all(map(torch.equal, knn(x1, x2, 5, p=1), plain))
    finally:
        switch_planner()


@pytest.mark.sanitize
@pytest.mark.parametrize("d", [3, 11, 40])
def test_lengths_and_exclude_self(minima, d):
    x = torch.randn(3, 700, d, device=minima)
    lengths = torch.tensor([700, 0, 391], device=minima)
    x[1], x[2, 391:] = math.nan, math.nan
    check_knn(x, x, 2, exclude_self=True, lengths1=lengths, lengths2=lengths)
    check_nearest_both(x, x.flip(-1), lengths1=lengths, lengths2=lengths)


@pytest.mark.sanitize
def test_rows_that_give_up_are_redone_directly(product):
    x1, x2 = points(product, 260, 900, 32)
    x1[130:140], x2[::2] = 1 + 1e-5 * x1[130:140], 1 + 1e-5 * x2[::2]
    check_knn(x1, x2, 3)


@pytest.mark.sanitize
def test_slices_of_one_row_are_merged(gpu):
    x1, x2 = points(gpu, 2, 40000, 2)
    check_knn(x1, x2.round(decimals=1), 40)


@pytest.mark.parametrize(
    ("m", "n", "d", "k"), [(700, 30001, 3, 5), (600, 9001, 70, 3), (3, 400001, 5, 7), (9, 11, 300001, 4)]
)
@pytest.mark.parametrize("preferred", [False, True])
def test_lists_continue_from_chunk_to_chunk(minima, preferred, m, n, d, k):
    switch_planner(prefers_gemm=preferred)
    x1, x2 = points(minima, m, n, d)
    x2[-(n // 3) :] = x2[: n // 3]
    x2[n // 2 :: 2], x1[::200] = 5 + 1e-5 * x2[n // 2 :: 2], 5
    with tiny_limits():
        check_knn(x1, x2, k)


def test_the_product_misses_neighbours_without_its_error_bound(product):
    x1, x2 = points(product, 500, 4000, 64)
    x1, x2 = 1e-4 * x1, x2 / x2.norm(dim=1, keepdim=True) * (1 + 1e-4 * torch.rand(4000, 1, device=product))
    x2[400:] *= 2
    check_knn(x1, x2, 1)
    switch_planner(prefers_gemm=True, unguarded=True)
    with pytest.raises(AssertionError, match="omitted"):
        assert_neighbours(knn(x1, x2, 1), x1, x2, 1)


@pytest.fixture(params=["scanned", "sorted"])
def sorts(request, monkeypatch):
    """Left alone, backward would sort only large searches."""
    if request.param == "sorted":
        monkeypatch.setattr("torch_cdist_safe._chosen_kernel._READS_WORTH_A_SORT", 0)
    return request.param == "sorted"


@pytest.mark.sanitize
@pytest.mark.parametrize(("m", "n", "d", "k"), [(300, 70, 3, 4), (9000, 2, 7, 1), (40, 50, 133, 60)])
def test_the_gradient_of_chosen_pairs(gpu, sorts, m, n, d, k):
    x1, x2 = points(gpu, m, n, d, batch=(2,))
    check_knn(x1, x2, k, lengths1=torch.tensor([m, m // 2], device=gpu))
    check_nearest_both(x1.half(), x2.half(), p=1)


def test_rows_that_all_choose_are_summed_in_slices(gpu, sorts):
    x1, x2 = points(gpu, 20000, 300, 5)
    with limits(launch_ms=1):
        check_knn(x1 + 100, x2, 3)


@pytest.mark.parametrize("batch", [(), (3,)], ids=str)
def test_lists_too_long_for_one_sort_are_sorted_in_parts(gpu, monkeypatch, batch):
    monkeypatch.setattr(_chosen_kernel, "_READS_WORTH_A_SORT", 0)
    sizes, sort = [], _chosen_kernel._sorted_slots
    monkeypatch.setattr(_chosen_kernel, "_sorted_slots", lambda *args: sizes.append(args[0].shape[-2]) or sort(*args))
    x1, x2 = points(gpu, 9001, 700, 3, batch=batch)
    with tiny_limits():
        check_knn(x1, x2, 4, lengths1=torch.tensor(8000, device=gpu))
        assert len(sizes) > 3
        assert sum(sizes) == 9001
        check_nearest_both(x1, x2, p=3)
        check_knn(x1.bfloat16(), x2.bfloat16(), 4)


def test_these_cases_reach_their_kernels(gpu, sorts):
    """Not asked in those cases themselves, since the profiler cannot run under compute-sanitizer."""
    x1, x2 = points(gpu, 2, 40000, 2)
    assert "merge_lists" in kernels_of(lambda: knn(x1, x2, 40))
    x1, x2 = (x.requires_grad_() for x in points(gpu, 300, 70, 3, batch=(2,)))
    kernels = kernels_of(knn(x1, x2, 4).distances.sum().backward)
    assert "gradient_edges" in kernels
    assert ("searchsorted" in kernels) == sorts
