"""Neighbour lists that a whole block fills, by each way in which the GPU does. The CPU must give the same."""

import itertools
import math

import pytest
import torch

from support.cards import has_gemm
from support.checks import (
    FULL_TYPES,
    GIB,
    described,
    kernels_of,
    points,
    require_gpu_memory,
    switch_planner,
    tiny_limits,
)
from support.neighbours import assert_neighbours, assert_sampled_neighbours, check_knn
from support.retrieval import assert_best
from torch_cdist_safe import knn, limits

SELECTIONS = {
    "runs": {"merges_runs": True},
    "group bounds": {"prefers_gemm": True},
    "runs from group bounds": {"prefers_gemm": True, "merges_runs": True},
}


@pytest.fixture(params=SELECTIONS)
def selection(request):
    switch_planner(tree=False, **SELECTIONS[request.param])


@pytest.mark.sanitize
@pytest.mark.parametrize(("n", "k"), [(150, 129), (5000, 1024), (2500, 1030), (300, 2100), (9001, 4500), (0, 9000)])
def test_lists_of_every_length(device, selection, n, k):
    x1, x2 = points(device, 3, n, 2, batch=(2,))
    x2[0] = x2[0, x2[0].norm(dim=1).argsort(descending=True)].round(decimals=1)
    lengths = torch.tensor([n, n // 2], device=device)
    check_knn(0.01 * x1, x2, k, exclude_self=True, lengths1=lengths.flip(0) % 4, lengths2=lengths)
    check_knn(0.01 * x1.double(), x2.double(), k)


@pytest.mark.parametrize(
    ("b", "m", "n", "d", "k"),
    [(1, 70, 30001, 3, 200), (3, 5, 300007, 2, 1500), (40, 9, 700, 40, 130), (1, 3, 20001, 33, 300)],
)
def test_lists_continue_from_chunk_to_chunk(device, selection, b, m, n, d, k):
    x1, x2 = points(device, m, n, d, batch=(b,))
    x2[:, -(n // 3) :] = x2[:, : n // 3]
    lengths = torch.randint(n // 2, n + 1, (b,), device=device)
    for setting in (limits, tiny_limits):
        with setting():
            check_knn(x1, x2, k, lengths2=lengths, exclude_self=True)


@pytest.mark.sanitize
@pytest.mark.parametrize(("n", "k"), [(20011, 20011), (40001, 17000), (9000, 30000)])
def test_a_list_that_the_workspace_cannot_hold(device, n, k):
    """It is filled some slots at a time, and ties lie across their ends."""
    x1, x2 = points(device, 2, n, 17)
    x2 = x2[torch.randint(50, (n,), device=device)]
    with tiny_limits():
        assert_neighbours(knn(x1, x2, k), x1, x2, k)


def misleading_orders(x2):
    n, lengths = len(x2), x2.norm(dim=1)
    yield "shuffled", x2
    yield "ever nearer", x2[lengths.argsort(descending=True)]
    yield "ever farther", x2[lengths.argsort()]
    yield "all equal", x2[:1].expand(n, -1)
    columns = torch.arange(n, device=x2.device)[:, None]
    for period in (32, 64, 256):
        yield f"near rows {period} apart", x2 * torch.where(columns % period < 4, 1, 3)
        yield f"far rows {period} apart", x2 * torch.where(columns % period < 4, 3, 1)
    yield "mostly NaN", x2.masked_fill(columns % 256 > 0, math.nan)


@pytest.mark.parametrize("dtype", FULL_TYPES, ids=str)
@pytest.mark.parametrize(("d", "p"), [(2, 1), (20, 2)])
def test_a_sample_that_misleads_changes_nothing(device, selection, dtype, d, p):
    x1, x2 = points(device, 2, 32768, d, dtype)
    for name, rows in misleading_orders(x2):
        for k in (150, 700):
            try:
                assert_neighbours(knn(0.01 * x1, rows, k, p), 0.01 * x1, rows, k, p)
            except AssertionError as error:
                raise AssertionError(f"{name}, k={k}: {error}") from error


@pytest.mark.sanitize
@pytest.mark.parametrize("metric", ["cosine", "inner_product"])
def test_labels_that_skip_most_rows(device, selection, metric):
    x1, x2 = points(device, 3, 12000, 24)
    labels = {"labels1": torch.tensor([0, 0, 1], device=device), "labels2": (x2[:, 0] > 2).long()}
    assert_best(knn(x1, x2, 400, metric=metric, **labels), x1, x2, 400, metric, **labels)


@pytest.mark.huge
@pytest.mark.parametrize("k", [129, pytest.param(1000, marks=pytest.mark.sanitize)])
def test_one_query_whose_splits_share_a_limit(gpu, k):
    """test_planner.py shows that an H100 samples the splits of this shape."""
    require_gpu_memory(8 * GIB)
    x1, x2 = points(gpu, 1, 300007, 512)
    for name, rows in itertools.islice(misleading_orders(x2), 4):
        with described(name):
            assert_neighbours(knn(0.01 * x1, rows, k), 0.01 * x1, rows, k)
    labels = {"labels1": torch.zeros(1, device=gpu).long(), "labels2": (x2[:, 0] > 1.9).long()}
    for metric in ("cosine", "inner_product"):
        assert_best(knn(x1, x2, k, metric=metric), x1, x2, k, metric)
        assert_best(knn(x1, x2, k, metric=metric, **labels), x1, x2, k, metric, **labels)


@pytest.mark.parametrize("n", [3001, 9001, 20001, 60001])
def test_several_neighbours_in_one_group(device, selection, n):
    """Each size gets another size of group, and the neighbours lie in every place of one, alone and in runs."""
    x1, x2 = points(device, 11, n, 17)
    starts = torch.randperm(n - 2, device=device)[:90]
    for near in (starts, starts[:40] + 1, starts[:10] + 2):
        x2[near] *= 0.1
    check_knn(0.1 * x1, x2, 135)


@pytest.mark.parametrize("k", [40, 100, 128])
def test_shorter_lists_of_few_rows(gpu, k):
    """test_planner.py shows that an H100 gives these to blocks too."""
    x1, x2 = points(gpu, 130, 80021, 128)
    x2[-500:] = x2[:500]
    assert_sampled_neighbours(knn(x1, x2, k), x1, x2, k, 2)
    assert_best([part[-3:] for part in knn(x1, x2, k, metric="cosine")], x1[-3:], x2, k, "cosine")


@pytest.mark.parametrize("k", [3, 300])
def test_splits_in_a_tight_cluster_fall_back(device, selection, k):
    """One split of one row has too much to refine, while the others write their runs."""
    x1, x2 = points(device, 5, 40001, 24)
    x2[9000:19000] = x1[3] + 1e-3 * x2[9000:19000]
    check_knn(x1, x2, k)


def test_these_cases_reach_their_kernels(gpu):
    """Not asked in those cases themselves, since the profiler cannot run under compute-sanitizer."""
    for d, name, bounds in [
        (2, "runs", "distance_"),
        (2, "group bounds", "group_min_tiles"),
        *((20, name, "group_min_gemm") for name in SELECTIONS if name != "runs" and has_gemm()),
    ]:
        switch_planner(tree=False, **SELECTIONS[name])
        x1, x2 = points(gpu, 2, 32768, d)
        kernels = kernels_of(lambda x1=x1, x2=x2: knn(x1, x2, 150))
        assert "select_long" in kernels and bounds in kernels and ("merge_runs" in kernels) == ("runs" in name)
