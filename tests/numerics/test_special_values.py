"""Zero distances, zero differences, ties, NaN and inf."""

import math

import pytest
import torch

from support import oracle
from support.checks import FULL_TYPES, HALF_TYPES, NORMS, both_passes, check
from support.regimes import FAMILIES, regime_points
from torch_cdist_safe import cdist


@pytest.mark.parametrize("regime", FAMILIES)
def test_zero_distance_passes_no_gradient_whatever_grad_output_holds(device, regime):
    x1, x2 = regime_points(regime, device)
    x2[..., 0, :] = x2[..., -1, :] = x1[..., -1, :]
    grad_output = torch.randn_like(cdist(x1, x2))
    grad_output[..., -1, 0], grad_output[..., -1, -1] = math.nan, math.inf
    for p in NORMS:
        check(x1, x2, p, grad_output)
    check(x1, x2, 2, grad_output, squared=True)


@pytest.mark.parametrize("dtype", FULL_TYPES + HALF_TYPES, ids=str)
def test_equal_points_give_exact_zeros(device, dtype):
    for width in (3, 40):
        x = torch.randn(1, width, device=device, dtype=dtype).repeat(33, 1)
        for p in NORMS:
            result, _, gradients = both_passes(x, x.clone(), p, x.new_full((33, 33), math.nan))
            assert not any(tensor.any() for tensor in (result, *gradients)), f"p={p}"


@pytest.mark.parametrize("p", NORMS)
def test_equal_coordinate_gets_exactly_no_gradient(device, p):
    x1, x2 = torch.tensor([[[1.0, 2.0, 0.0]], [[4.0, 2.0, -0.0]]], device=device)
    _, _, (grad1, grad2) = both_passes(x1, x2, p, x1.new_ones(1, 1))
    assert grad1[0, 1:].tolist() == grad2[0, 1:].tolist() == [0, 0]
    assert grad2[0, 0].item() == pytest.approx(1 if p else 0, rel=1e-5, abs=0)


@pytest.mark.parametrize("dtype", FULL_TYPES + HALF_TYPES, ids=str)
def test_each_tied_coordinate_gets_the_full_gradient(device, dtype):
    x = torch.tensor([[3.0, -3.0, 1.0, 3.0]], device=device, dtype=dtype)
    _, _, (grad1, grad2) = both_passes(x, 0 * x, math.inf, x.new_full((1, 1), 2))
    assert grad1.tolist() == (-grad2).tolist() == [[2, -2, 0, 2]]


@pytest.mark.parametrize("special", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("regime", FAMILIES)
def test_special_coordinate_spoils_only_its_own_row(device, regime, special):
    clean, spoilt = regime_points(regime, device)
    spoilt[..., 0, 0] = spoilt[..., -1, -1] = special
    for p in NORMS:
        oracle.assert_values(cdist(clean, spoilt, p), clean, spoilt, p)
        result, grad_output, (gradient, _) = both_passes(spoilt, clean, p)
        oracle.assert_values(result, spoilt, clean, p)
        others = (..., slice(1, -1), slice(None))
        oracle.assert_gradients((gradient[others], None), spoilt[others], clean, grad_output[others], p)


@pytest.mark.parametrize("dtype", FULL_TYPES + HALF_TYPES, ids=str)
def test_nan_wins_over_inf_and_inf_minus_inf_is_nan(device, dtype):
    x = torch.tensor([[math.inf, math.nan], [math.nan, math.inf], [math.inf, 0], [1, 2]], device=device, dtype=dtype)
    for p in NORMS:
        result = cdist(x, x, p)
        assert result.diagonal().isnan().tolist() == [True, True, True, False]
        oracle.assert_values(result, x, x, p)


@pytest.mark.parametrize("width", [3, 40])
def test_nan_grad_output_reaches_its_own_pair_and_no_other(device, width):
    x1, x2 = torch.randn(2, 35, width, device=device)
    grad_output = torch.randn(35, 35, device=device)
    grad_output[0, 0] = math.nan
    for p in NORMS[1:]:
        _, _, gradients = both_passes(x1, x2, p, grad_output)
        for gradient, expected in zip(gradients, oracle.gradients(x1, x2, grad_output, p), strict=True):
            assert gradient[0].isnan().any(), f"p={p}"
            oracle.assert_gradient(gradient[1:], oracle.Gradient(expected.value[1:], expected.size[1:]), p)
