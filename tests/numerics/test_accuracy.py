"""The error bounds hold on data that defeats the matrix-product formula or a plain running sum."""

import math

import pytest
import torch

from support import oracle
from support.checks import FULL_TYPES, MODES, check, check_sample, points
from torch_cdist_safe import cdist


def hard_data(x):
    centres = 10 * torch.randn_like(x[:4])
    yield x + 1000
    yield centres[torch.arange(len(x), device=x.device) % 4] + 1e-3 * x
    yield x[:1] * (1 + 4 * torch.finfo(x.dtype).eps * x)
    yield x * (torch.rand_like(x[:, :1]) < 0.5)
    yield x * torch.logspace(-6, 6, x.shape[1], device=x.device, dtype=x.dtype)
    yield x.round()


@pytest.mark.parametrize("dtype", FULL_TYPES, ids=str)
@pytest.mark.parametrize("width", [3, 130])
def test_offset_clustered_duplicate_and_padded_data(device, width, dtype):
    rows = 600 if device == "cuda" else 60
    for x in hard_data(torch.randn(rows, width, device=device, dtype=dtype)):
        x1, x2 = x[: rows // 2 + 3], x[rows // 3 :]
        for mode in MODES:
            check(x1, x2, compute_mode=mode)
        check(x1, x2, squared=True)
        for p in (0, 0.5, 1, 3, math.inf):
            check(x1, x2, p)


def test_tf32_flags_change_nothing(device):
    x1, x2 = points(device, 130, 140, 64)
    expected, earlier = cdist(x1, x2), torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        assert torch.equal(check(x1, x2)[0], expected)
    finally:
        torch.set_float32_matmul_precision(earlier)


def hard_differences(width, p, device, dtype):
    """Rows whose terms all round the same way in a running sum."""
    lost = (0.49 * torch.finfo(dtype).eps) ** (1 / p)
    rows = torch.tensor([lost, lost, lost, 0.1, 1 / 3], device=device, dtype=dtype)[:, None].repeat(1, width)
    rows[0, 0] = rows[1, -1] = 1
    rows[2, ::1024] = 1
    return rows


@pytest.mark.parametrize("dtype", FULL_TYPES, ids=str)
@pytest.mark.parametrize("p", [0.5, 1, 2, 3])
def test_sums_that_lose_their_small_terms(device, p, dtype):
    for width in (255, 1000, 100003):
        rows = hard_differences(width, p, device, dtype)
        check(rows, torch.zeros_like(rows[:1]), p)


@pytest.mark.parametrize("p", [1, 2, 3])
def test_sums_that_lose_their_small_terms_in_whole_tiles(device, p):
    copies, width = (421, 1500) if device == "cuda" else (8, 3001)
    rows = hard_differences(width, p, device, torch.float32).repeat(copies, 1)
    result = cdist(rows, torch.zeros_like(rows), p)
    oracle.assert_distances(result, oracle.distances(rows, 0 * rows[:1], p).expand(result.shape), p)


@pytest.mark.parametrize("p", [0, 1, 2, 3])
def test_ten_million_features(device, p):
    width = 10**7
    constant = torch.full((1, width), 0.1, device=device)
    one_large = torch.full((1, width), 5e-8 ** (1 / (p or 1)), device=device)
    one_large[0, 0] = 1
    for x in (constant, one_large):
        oracle.assert_values(cdist(x, torch.zeros_like(x), p), x, torch.zeros_like(x), p)


def test_counts_past_the_integers_of_float32(device):
    x = torch.ones(1, 2**24 + 2**12, device=device)
    oracle.assert_distances(cdist(x, 0 * x, 0), torch.tensor([[x.numel()]], dtype=torch.float64), 0)


@pytest.mark.parametrize("p", [1, 2, 3, math.inf])
def test_a_million_gradient_terms_of_one_sign(device, p):
    for width in (1, 3, 17) if device == "cuda" else (2,):
        far, crowd = torch.full((1, width), 5.0, device=device), torch.rand(10**6, width, device=device)
        grad_output = torch.full((1, 10**6), 0.1, device=device)
        check(far, crowd, p, grad_output)
        check(crowd, far, p, grad_output.mT)
        check(far, crowd.view(-1, 2, width), p, grad_output.view(-1, 1, 2), needs=(True, False))


@pytest.mark.parametrize("width", [3, 17])
def test_one_large_gradient_term_and_many_tiny_ones(device, width):
    m, n = (4100, 10007) if device == "cuda" else (9, 10007)
    x1, x2 = torch.ones(m, width, device=device), torch.zeros(n, width, device=device)
    grad_output = torch.full((m, n), 0.49 * torch.finfo(torch.float32).eps, device=device)
    grad_output[0] = grad_output[:, 0] = 1
    for p in (1, 2):
        check_sample(x1, x2, p, grad_output)
