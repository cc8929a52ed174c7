"""Data built against the GEMM's pivots, and the promise that ties stay ties."""

import math

import pytest
import torch

from bench.datasets import DATASETS, pair
from support import oracle
from support.cards import has_gemm
from support.checks import HALF_TYPES, both_passes, check, check_pdist, points, switch_planner, tiny_limits
from torch_cdist_safe import cdist, explain, limits

DTYPES = (torch.float32, torch.float64, torch.bfloat16)


@pytest.fixture
def gemm(gpu):
    if not has_gemm():
        pytest.skip("the GEMM needs sm_80")
    switch_planner(prefers_gemm=True, pivots=True)
    return gpu


def check_plain_and_squared(x1, x2, grad_output=None):
    assert ("distance_gemm" in str(explain(x1, x2))) == has_gemm(x1.dtype)
    check(x1, x2, 2, grad_output)
    check(x1, x2, 2, grad_output, squared=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("d", [17, 200, 2000])
def test_close_pairs_on_both_sides_of_a_border(gemm, dtype, d):
    """Most rows are one of two points, which so become the pivots. The others straddle the plane between them."""
    axis = torch.randn(d, device=gemm, dtype=torch.float64)
    ends = torch.stack([axis, -axis])[torch.randint(2, (2, 2000), device=gemm)]
    gaps = torch.logspace(-7, 0, 60, device=gemm, dtype=torch.float64)
    gaps = torch.cat([gaps, torch.linspace(0.2, 0.5, 60, device=gemm)])[:, None]
    off_axis = torch.randn(len(gaps), d, device=gemm) * torch.logspace(-3, 0, 4, device=gemm).repeat(30)[:, None]
    off_axis = off_axis - (off_axis.double() @ axis)[:, None] * axis / axis.square().sum()
    ends[0, 5::16][: len(gaps)], ends[1, 5::16][: len(gaps)] = off_axis + gaps * axis, off_axis - gaps * axis
    x1, x2 = (ends + 3).to(dtype)
    check_plain_and_squared(x1, x2, torch.eye(len(x1), device=gemm, dtype=dtype))


@pytest.mark.parametrize("bad", [1e6, 1e18, 1e36, 1e-30, math.nan, math.inf])
def test_pivots_that_are_outliers(gemm, bad):
    """A third of the rows are bad, so many of the sampled ones are."""
    x1, x2 = points(gemm, 600, 700, 70)
    is_bad = torch.rand(600, device=gemm) < 1 / 3
    x1[is_bad] *= bad
    for other in (x2, x1):
        oracle.assert_values(cdist(x1, other), x1, other)
    if math.isfinite(bad):
        check(x1, x2)
    else:
        _, grad_output, (gradient, _) = both_passes(x1, x2)
        oracle.assert_gradients((gradient[~is_bad], None), x1[~is_bad], x2, grad_output[~is_bad])


@pytest.mark.parametrize("gap", [1e-10, 1e-20, 1e-30, 1e-42])
def test_pivots_that_nearly_coincide(gemm, gap):
    corners = torch.randn(2, 40, device=gemm)[torch.randint(2, (900,), device=gemm)]
    corners[:, 0] = gap * torch.randint(3, (900,), device=gemm)
    oracle.assert_values(cdist(corners[:400], corners[400:]), corners[:400], corners[400:])
    if gap > 1e-38:
        check(corners[:400], corners[400:])


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float16], ids=str)
@pytest.mark.parametrize("is_sorted", [False, True], ids=["shuffled", "sorted"])
def test_more_clusters_than_pivots(gemm, dtype, is_sorted):
    labels = torch.randint(150, (2, 4400), device=gemm)
    labels = labels.sort().values if is_sorted else labels
    x = torch.randn(150, 132, device=gemm)[labels] + 0.01 * torch.randn(2, 4400, 132, device=gemm)
    x1, x2 = x.to(dtype)
    check_plain_and_squared(x1[:300], x2)
    check_pdist(x1[:700])


@pytest.mark.parametrize("name", DATASETS)
def test_ordinary_data_as_the_planner_chooses(gemm, name):
    switch_planner(prefers_gemm=True)
    for dtype in DTYPES:
        x1, x2 = (x.to(dtype) for x in pair(DATASETS[name], 1100, 1001, 75, gemm))
        check_plain_and_squared(x1, x2)


def test_only_some_matrices_of_a_batch_need_pivots(gemm):
    switch_planner(prefers_gemm=True)
    sides = zip(*(pair(DATASETS[name], 1030, 1025, 48, gemm) for name in ("normal", "padded", "low rank")), strict=True)
    x1, x2 = map(torch.stack, sides)
    check(x1, x2)
    check(x1[1], x2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, *HALF_TYPES], ids=str)
@pytest.mark.parametrize("close_rows", [8, 128, 1500])
def test_equal_rows_give_equal_columns(device, dtype, close_rows):
    """Pairs that fail the guard crowd some tiles and not others."""
    m, n = (2048, 4099) if device == "cuda" else (150, 1699)
    x1, x2 = points(device, m, n, 200, dtype)
    x1[:64], x2[:close_rows] = x2[0] + 1e-3 * x1[:64], x2[0] + 1e-3 * x2[:close_rows]
    x2[5] = x2[-1]
    x2[-2] = x2[3]
    for pivots in (None, False, True):
        switch_planner(prefers_gemm=pivots is not None, pivots=pivots)
        for setting in (limits, tiny_limits):
            with setting():
                distances = cdist(x1, x2)
            assert torch.equal(distances[:, [5, 3]], distances[:, [-1, -2]])
    oracle.assert_values(distances, x1, x2)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_sample_of_every_path_with_pivots(gemm, dtype):
    x1, x2 = (x.to(dtype) for x in pair(DATASETS["near-duplicates"], 141, 290, 134, gemm))
    check(x1, x2)
    oracle.assert_values(cdist(x2, x2), x2, x2)
