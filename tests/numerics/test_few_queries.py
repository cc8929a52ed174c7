"""A search by cosine with a few queries normalises the rows of x2 as it reads them."""

import math

import pytest
import torch

from support.allocations import recorded_allocations
from support.checks import kernels_of, points, tiny_limits
from support.half_rows import ANGLES, LAYOUTS, awkward_rows
from support.retrieval import assert_best
from support.spatial import assert_same_bits
from torch_cdist_safe import Index, knn

TYPES = (torch.float32, torch.float16, torch.bfloat16)


def check(x1, x2, k, metric, **choice):
    """An Index normalises its rows beforehand, and must give the same bits."""
    found = knn(x1, x2, k, metric=metric, **choice)
    assert_best(found, x1, x2, k, metric, **choice)
    index = Index(x2, metric=metric, labels2=choice.pop("labels2", None))
    assert_same_bits(found, index.knn(x1, k, **choice))


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize(
    ("m", "n", "d"),
    [
        pytest.param(1, 301, 72, marks=pytest.mark.sanitize),
        pytest.param(2, 90, 517, marks=pytest.mark.sanitize),
        (1, 40001, 17),
        (2, 20001, 128),
        (5, 1300, 768),
        (9, 5001, 384),
        (1, 300, 4096),
        (1, 20, 4100),
    ],
)
def test_every_shape(device, dtype, m, n, d):
    x1, x2 = awkward_rows(device, dtype, m, n, d)
    x1 = (x1 / x1.abs().amax(-1, keepdim=True)).to(dtype)
    for metric in ANGLES:
        for k in (3, 200):
            check(x1, x2, k, metric)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("k", [1, 40, 70000, 400_000])
def test_chunks_under_tiny_limits(device, dtype, k):
    x1, x2 = points(device, 2, 300_001, 20, dtype)
    x2[-1], x2[7] = x1[0], x1[0]
    with tiny_limits():
        check(x1, x2, k, "cosine")


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", TYPES[:2], ids=str)
def test_wide_rows_in_short_splits(gpu, dtype):
    x1, x2 = points(gpu, 1, 9001, 4096, dtype)
    x2[-1], x2[4000] = x1[0], x1[0]
    check(x1, x2, 10, "cosine")


@pytest.mark.parametrize("metric", ANGLES)
def test_labels_zero_rows_and_rows_that_are_not_finite(device, metric):
    x1, x2 = points(device, 3, 500, 40)
    x1[1], x2[::7], x2[0] = 0, 0, x1[0]
    labels1, labels2 = (torch.arange(len(x), device=device) % 4 for x in (x1, x2))
    for k in (5, 500):
        check(x1, x2, k, metric, labels1=labels1, labels2=labels2)
        check(x1, x2, k, metric, exclude_self=True)
    x2[2, 3], x2[4, 0] = math.inf, math.nan
    distances, indices = knn(x1, x2, 500, metric=metric)
    assert indices[:, -2:].tolist() == [[2, 4]] * 3 and distances[:, -2:].isnan().all()
    assert distances[:, :-2].isfinite().all() and (distances[1, :-2] == 1).all()


@pytest.mark.parametrize("metric", ANGLES)
@pytest.mark.parametrize("d", [17, 129, 4096])
@pytest.mark.parametrize("spread", [1e-2, 1e-3, 1e-5])
def test_angles_as_small_as_the_error_of_their_bounds(device, metric, d, spread):
    x1, x2 = points(device, 2, 3000, d)
    direction = torch.rand(d, device=device)
    sizes = torch.logspace(-30, 30, len(x2), device=device)[torch.randperm(len(x2)), None]
    for offset in (0, 300):
        check(offset + direction + spread * x1, (offset + direction + spread * x2) * sizes, 4, metric)


@pytest.mark.parametrize("dtype", TYPES[:2], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout(device, dtype, layout):
    x2 = LAYOUTS[layout](torch.randn(2, 3, 270, 44, device=device).to(dtype))
    for batch in ((), (2,), (1, 1)):
        check(torch.randn(*batch, 1, x2.shape[-1], device=device).to(dtype), x2[(0,) * (x2.dim() - 2)], 4, "cosine")


@pytest.mark.parametrize("is_trained", [False, True])
def test_float32_rows_are_not_copied(device, is_trained):
    x1, x2 = points(device, 1, 6000, 96)
    with torch.no_grad(), tiny_limits(), recorded_allocations() as made:
        knn(x1, x2.requires_grad_(is_trained), 5, metric="cosine")
    assert max(math.prod(sizes) * kind.itemsize for sizes, kind in made) < x2.nbytes


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_one_kernel_reads_the_rows(gpu, dtype):
    x1, x2 = points(gpu, 1, 6000, 96, dtype)
    kernels = kernels_of(lambda: knn(x1, x2, 5, metric="cosine"))
    assert "cosine_bounds" in kernels and "distance_skinny" not in kernels
