"""The same bits every time, and on both sides of the diagonal."""

import math

import pytest
import torch

from support import oracle
from support.checks import FULL_TYPES, HALF_TYPES, NORMS, both_passes
from support.regimes import REGIMES, regime_points
from torch_cdist_safe import cdist


@pytest.mark.parametrize("regime", REGIMES)
def test_repeated_calls_give_the_same_bits(device, regime):
    x1, x2 = regime_points(regime, device)
    for p in (1, 2, 3, math.inf):
        first, grad_output, gradients = both_passes(x1, x2, p)
        for _ in range(3):
            again, _, gradients_again = both_passes(x1.clone(), x2.clone(), p, grad_output)
            assert torch.equal(again, first), f"p={p}"
            assert all(map(torch.equal, gradients_again, gradients)), f"p={p}"


def square_shapes(device):
    yield from ((3, 20, 2), (17, 5001), (131, 3), (2, 70, 130))
    if device == "cuda":
        yield from ((2307, 3), (2307, 70), (256, 512))


def assert_symmetric(result):
    assert torch.equal(result, result.mT)
    assert not result.diagonal(dim1=-2, dim2=-1).any()


@pytest.mark.parametrize("dtype", FULL_TYPES + HALF_TYPES, ids=str)
def test_distances_within_one_tensor_are_symmetric(device, dtype):
    for shape in square_shapes(device):
        x = torch.randn(shape, device=device, dtype=dtype)
        transposed = x.mT.contiguous().mT
        for p in NORMS:
            for x1, x2 in ((x, x), (x[..., 1:, :], x[..., 1:, :]), (transposed, transposed.detach())):
                assert_symmetric(cdist(x1, x2, p))


@pytest.mark.parametrize("dtype", [torch.float32, *HALF_TYPES], ids=str)
def test_symmetric_under_autocast(device, dtype):
    for shape in square_shapes(device):
        x = torch.randn(shape, device=device, dtype=dtype, requires_grad=True)
        with torch.autocast(device):
            for function in (cdist, torch.ops.torch_cdist_safe.cdist):
                assert_symmetric(function(x, x))
                assert_symmetric(function(x[..., 1:, :], x[..., 1:, :]))


@pytest.mark.parametrize("p", [1, 2, 3, math.inf])
def test_one_tensor_on_both_sides_gets_both_gradients(device, p):
    for shape in square_shapes(device):
        x = torch.randn(shape, device=device, requires_grad=True)
        result = cdist(x, x, p)
        grad_output = torch.randn_like(result)
        result.backward(grad_output)
        oracle.assert_values(result, x, x, p)
        first, second = oracle.gradients(x, x, grad_output, p)
        oracle.assert_gradient(x.grad, oracle.Gradient(first.value + second.value, first.size + second.size), p)
