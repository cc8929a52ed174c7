"""Nothing overflows or underflows where the true answer is a normal number."""

import math

import pytest
import torch

from support import oracle
from support.checks import FULL_TYPES, NORMS, both_passes, check, points
from support.regimes import FAMILIES, regime_points
from torch_cdist_safe import cdist, explain

EXTREMES = {torch.float32: (1e20, 1e-25), torch.float64: (1e170, 1e-180)}


def scales_for_rows(x, choices):
    picks = torch.randint(len(choices), (*x.shape[:-1], 1), device=x.device)
    return x.new_tensor(choices)[picks]


@pytest.mark.parametrize("dtype", FULL_TYPES, ids=str)
@pytest.mark.parametrize("regime", FAMILIES)
def test_huge_and_tiny_points(device, regime, dtype):
    x1, x2 = regime_points(regime, device, dtype)
    for p in (0.5, 2, 3):
        for scale in EXTREMES[dtype]:
            check(x1 * scale, x2 * scale, p)
        check(*(x * scales_for_rows(x, (*EXTREMES[dtype], 1, 0)) for x in (x1, x2)), p)


@pytest.mark.parametrize("p", [*NORMS, 1.5, 10])
def test_every_scale_of_float32(device, p):
    for width in (3, 20):
        x1, x2 = points(device, 9, 11, width)
        for exponent in range(-100, 111, 10):
            check(x1 * 2.0**exponent, x2 * 2.0**exponent, p)


@pytest.mark.parametrize("dtype", FULL_TYPES, ids=str)
def test_tiny_difference_beside_ordinary_equal_coordinates(device, dtype):
    for width in (3, 300):
        x = torch.randn(1, width, device=device, dtype=dtype).repeat(40, 1)
        x[:, -1] = torch.randn_like(x[:, -1]) * EXTREMES[dtype][1]
        for p in NORMS:
            check(x[:25], x[20:], p)


@pytest.mark.parametrize("weight", [2.0**-120, 1, 2.0**21, 2.0**22, 2.0**60])
def test_manhattan_terms_are_whole_however_close_the_coordinates(device, weight):
    """Each case has one size of coordinate on each side, and every sum is exact."""
    m, n, d = (517, 650, 131) if device == "cuda" else (17, 19, 5)
    assert device == "cpu" or "gradient_tiles" in str(explain(*points(device, m, n, d), 1))
    grad_output = torch.randint(-1, 2, (m, n), device=device) * float(weight)

    def coordinates(rows, exponent):
        nearby = 1 + torch.randint(3, (rows, d), device=device) * 2.0**-23
        return nearby * torch.randint(-1, 2, (rows, d), device=device) * 2.0**exponent

    sizes = (-140, -100, -58, -57, -56, 0, 26, 27, 28, 29, 100)
    for first, second in (*zip(sizes, sizes, strict=True), (0, -100), (0, -140), (26, 100), (26, 28)):
        x1, x2 = coordinates(m, first), coordinates(n, second)
        terms = grad_output[..., None] * (x1[:, None].double() - x2.double()).sign()
        grad1, grad2 = both_passes(x1, x2, 1, grad_output)[2]
        assert torch.equal(grad1.double(), terms.sum(1)), (first, second)
        assert torch.equal(grad2.double(), -terms.sum(0)), (first, second)


@pytest.mark.parametrize("dtype", FULL_TYPES, ids=str)
def test_subnormal_differences_add_up(device, dtype):
    x1, x2 = (x * (torch.finfo(dtype).smallest_normal / 4) for x in points(device, 2, 3, 40001, dtype))
    for p in NORMS:
        oracle.assert_values(cdist(x1, x2, p), x1, x2, p)


@pytest.mark.parametrize("dtype", FULL_TYPES, ids=str)
def test_results_at_and_past_the_top_of_the_range(device, dtype):
    x1 = torch.tensor([[0.3, 0.4], [0.9, 0.9], [0.9, 0], [0, 0]], device=device, dtype=dtype) * torch.finfo(dtype).max
    x2 = -x1[2:]
    for p in NORMS:
        oracle.assert_values(cdist(x1, x2, p), x1, x2, p)
    oracle.assert_values(cdist(x1, x2, squared=True), x1, x2, squared=True)


@pytest.mark.parametrize("dtype", FULL_TYPES, ids=str)
@pytest.mark.parametrize("p", [0.1, 0.999, 1.001, 1.999, 2.001, 7, 100, 1e4, 1e10])
def test_unusual_exponents(device, p, dtype):
    for width in (1, 3, 70):
        x1, x2 = points(device, 33, 35, width, dtype)
        for scale in (1, 1e-3, 1e3):
            check(x1 * scale, x2 * scale, p)


@pytest.mark.parametrize("dtype", FULL_TYPES, ids=str)
def test_exponent_near_zero(device, dtype):
    check(*points(device, 33, 35, 2, dtype), 0.01)
    # Three equal terms grow by 3^100, which float32 holds only for tiny differences.
    x1, x2 = points(device, 33, 35, 3, dtype)
    for scale in (1, 1e-20):
        oracle.assert_values(cdist(x1 * scale, x2 * scale, 0.01), x1 * scale, x2 * scale, 0.01)


@pytest.mark.parametrize("dtype", FULL_TYPES, ids=str)
@pytest.mark.parametrize("width", [3, 20])
def test_huge_and_tiny_grad_outputs(device, width, dtype):
    """grad_output / distance leaves the range, though no term of the gradient does."""
    m, n = (301, 333) if device == "cuda" else (37, 41)
    x1, x2 = points(device, m, n, width, dtype)
    grad_output = torch.randn(m, n, device=device, dtype=dtype)
    choices = (*EXTREMES[dtype], 1, 0)
    for scaled in (grad_output * scales_for_rows(x1, choices), grad_output * scales_for_rows(x2, choices).mT):
        for scale in choices[:3]:
            for p in (1, 2, 3, math.inf):
                check(x1 * scale, x2 * scale, p, scaled)
