"""Inputs on which torch.cdist fails. Those that exhaust its grid or memory are in test_grid_limits and test_memory."""

import math

import pytest
import torch

from support.checks import GIB, MODES, NO_MM, both_passes, check, check_sample, points, require_gpu_memory
from torch_cdist_safe import cdist


def close_to(expected):
    return pytest.approx(expected, rel=1e-5, abs=0)


@pytest.mark.huge
def test_backward_that_reads_out_of_bounds(gpu):
    require_gpu_memory(4 * GIB)
    check_sample(*points(gpu, 128, 256, 256, batch=(257,)), 1.5)


def test_backward_with_an_invalid_configuration(device):
    """pytorch/pytorch#49928"""
    (check if device == "cuda" else check_sample)(*points(device, 512, 512, 32, batch=(4,)), 1)


@pytest.mark.parametrize("mode", MODES)
def test_diagonal_is_zero(device, mode):
    x = torch.randn(26, 384, device=device)
    assert not cdist(x, x, 2, mode).diagonal().any()
    assert not cdist(x, x.clone(), 2, mode).diagonal().any()


@pytest.mark.parametrize("mode", MODES)
def test_near_points_far_from_the_origin(device, mode):
    x = torch.tensor([[30000.0, 30000.0]], device=device)
    others = torch.tensor([[30003.0, 30004.0]] * 26, device=device)
    assert cdist(x, others, 2, mode)[0].tolist() == close_to([5] * 26)


def test_gradient_of_a_close_pair_has_unit_length(device):
    x = torch.randn(40, 64, device=device)
    _, _, gradients = check(x, x + 1e-4, 2, torch.eye(40, device=device))
    assert torch.cat(gradients).norm(dim=1).tolist() == close_to([1] * 80)


@pytest.mark.parametrize("rows", [1, 25, 26])
def test_float16_squares_do_not_overflow(device, rows):
    x = torch.tensor([[300.0, 300.0]], device=device).half()
    others = torch.tensor([[303.0, 304.0]] * rows, device=device).half()
    assert cdist(x, others).tolist() == [[5] * rows]


@pytest.mark.parametrize("scale", [1e20, 1e-25])
def test_huge_and_tiny_differences(device, scale):
    x = torch.tensor([[3 * scale, 4 * scale]], device=device)
    result, _, (gradient, _) = both_passes(x, 0 * x, 2, x.new_ones(1, 1))
    assert result.item() == close_to(5 * scale)
    assert gradient[0].tolist() == close_to([0.6, 0.8])


@pytest.mark.parametrize("difference", [2.5, 0.3])
def test_large_exponent(device, difference):
    x = torch.tensor([[difference, 0]], device=device)
    assert check(x, 0 * x, 100)[0].item() == close_to(difference)


def test_a_million_features(device):
    check(*points(device, 2, 2, 10**6), compute_mode=NO_MM)


def test_nan_is_not_dropped_by_the_maximum(device):
    x = torch.tensor([[math.nan, 1], [1, math.nan]], device=device)
    assert cdist(x, x.new_zeros(1, 2), math.inf).isnan().all()


def test_infinite_distance_stays_infinite(device):
    x = torch.tensor([[math.inf, 0]], device=device)
    assert cdist(x, torch.randn(26, 2, device=device)).isposinf().all()


def test_jacrev_tells_the_rows_apart(device):
    x, others = torch.zeros(1, 2, device=device), torch.tensor([[3.0, 4.0], [-5.0, 12.0]], device=device)
    jacobian = torch.func.jacrev(cdist)(x, others)
    assert jacobian.flatten().tolist() == close_to([-0.6, -0.8, 5 / 13, -12 / 13])
