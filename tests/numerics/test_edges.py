"""The backward of a search, with its edges spread over the rows in every way."""

import contextlib

import pytest
import torch

from support.checks import FULL_TYPES, HALF_TYPES, NORMS, kernels_of, points, tiny_limits
from support.neighbours import check_knn, check_nearest_both
from torch_cdist_safe import knn

LIMITS = pytest.mark.parametrize("limited", [contextlib.nullcontext, tiny_limits], ids=["default", "tiny"])


@pytest.mark.sanitize
@pytest.mark.parametrize(("m", "n", "d", "k"), [(300, 70, 3, 4), (5000, 2, 7, 1), (40, 50, 133, 60), (700, 300, 2, 9)])
def test_few_rows_and_many(device, m, n, d, k):
    x1, x2 = points(device, m, n, d, batch=(2,))
    check_knn(x1, x2, k, lengths1=torch.tensor([m, m // 2], device=device))
    check_nearest_both(x1.half(), x2.half(), p=1)


@pytest.mark.sanitize
def test_sums_that_are_carried_from_chunk_to_chunk(device):
    with tiny_limits():
        check_knn(*points(device, 1100, 90, 2), 64)


@LIMITS
@pytest.mark.parametrize("dtype", FULL_TYPES + HALF_TYPES, ids=str)
def test_rows_that_all_choose_the_same(device, dtype, limited):
    x1, x2 = points(device, 20000, 30, 5, dtype)
    with limited():
        check_knn(x1 + 100, x2, 3)
        check_nearest_both(x1 + 100, x2, 3)


@LIMITS
@pytest.mark.parametrize("p", NORMS)
@pytest.mark.parametrize(
    ("shape1", "shape2", "k"),
    [
        ((7, 3), (300, 20, 3), 5),
        ((300, 20, 3), (7, 3), 5),
        ((3, 1, 60, 5), (1, 40, 9, 5), 9),
        ((2, 50, 1, 6, 2), (2, 1, 30, 8, 2), 2),
        ((2, 3), (3000, 3), 2900),
    ],
    ids=str,
)
def test_batches_that_share_rows(device, shape1, shape2, k, p, limited):
    x1, x2 = torch.randn(shape1, device=device), torch.randn(shape2, device=device)
    with limited():
        check_knn(x1, x2, k, p)
        check_nearest_both(x1, x2, p)


@pytest.mark.parametrize("batch", [(), (3,)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_more_edges_than_one_sort_holds(device, dtype, batch):
    x1, x2 = points(device, 3001, 200, 3, dtype, batch)
    with tiny_limits():
        check_knn(x1, x2, 40, lengths1=torch.tensor(2500, device=device))


@pytest.mark.parametrize(("m", "n", "d"), [(1500, 3000, 20), (1500, 40, 1000)], ids=["rows", "features"])
def test_more_sums_than_the_workspace_carries(gpu, m, n, d):
    with tiny_limits():
        check_knn(*points(gpu, m, n, d), 40)


@pytest.mark.parametrize("rows", [255, 256, 257, 65535, 65536, 70001])
def test_every_number_of_digits(device, rows):
    x1, x2 = points(device, 40, rows, 2)
    x2[-1] = x1[0]
    check_knn(x1, x2, 100 if device == "cuda" else 3)


@pytest.mark.huge
def test_warps_that_take_their_rows_in_rounds(gpu):
    x1, x2 = (x.requires_grad_() for x in points(gpu, 3000, 2_000_000, 40))
    distances, indices = knn(x1, x2, 8)
    (gradient,) = torch.autograd.grad(distances.sum(), x2)
    terms = torch.nn.functional.normalize(x2.detach()[indices].double() - x1.detach()[:, None], dim=-1)
    expected = torch.zeros_like(x2, dtype=torch.float64).index_add_(0, indices.flatten(), terms.flatten(0, 1))
    assert ((gradient - expected).abs() <= 1e-5 * indices.flatten().bincount(minlength=len(x2))[:, None]).all()


def test_every_search_has_the_same_two_kernels(gpu):
    for dtype, batch in ((torch.float32, ()), (torch.float16, (2,))):
        x1, x2 = points(gpu, 300, 70, 3, dtype)
        distances = knn(x1.expand(*batch, -1, -1).requires_grad_(), x2.requires_grad_(), 4).distances
        kernels = kernels_of(distances.sum().backward)
        assert "sort_edges" in kernels and "gradient_edges" in kernels
