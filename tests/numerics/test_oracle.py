"""The checkers agree with autograd on the plain formula, and reject what is wrong."""

import math

import pytest
import torch

from support import oracle
from support.checks import FULL_TYPES, HALF_TYPES, NORMS, points
from torch_cdist_safe import _native

INF, NAN = math.inf, math.nan


@pytest.mark.parametrize("p", NORMS)
def test_oracle_matches_the_plain_formula_across_blocks(device, p, monkeypatch):
    monkeypatch.setitem(oracle._BLOCK_ELEMENTS, device, 300)
    x1 = torch.randn(2, 1, 7, 4, dtype=torch.float64, device=device, requires_grad=True)
    x2 = torch.randn(3, 5, 4, dtype=torch.float64, device=device, requires_grad=True)
    plain = torch.linalg.vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, dim=-1)
    grad_output = torch.randn_like(plain)
    torch.testing.assert_close(oracle.distances(x1, x2, p), plain, rtol=1e-14, atol=0)
    expected = torch.autograd.grad(plain, (x1, x2), grad_output) if p else (0 * x1, 0 * x2)
    found = [gradient.value for gradient in oracle.gradients(x1, x2, grad_output, p)]
    torch.testing.assert_close(found, list(expected), rtol=1e-12, atol=1e-12)


def test_oracle_keeps_its_range():
    for scale in (1e300, 1e-300):
        x = torch.tensor([[3 * scale, 4 * scale]], dtype=torch.float64)
        assert oracle.distances(x, 0 * x).item() / scale == pytest.approx(5, rel=1e-15)


def test_size_of_a_gradient_row_does_not_cancel():
    x1, x2 = torch.zeros(1, 2), torch.tensor([[3.0, 4.0], [-3.0, -4.0]])
    of_x1, of_x2 = oracle.gradients(x1, x2, torch.full((1, 2), 2.0))
    assert of_x1.value.tolist() == [[0, 0]]
    assert of_x1.size.item() == pytest.approx(4)
    assert of_x2.size.flatten().tolist() == pytest.approx([2, 2])


@pytest.mark.parametrize(
    ("dtype", "p", "bound"),
    [
        (torch.float32, 2, 1e-5),
        (torch.float32, 3, 1e-5),
        (torch.float32, 0.5, 2e-5),
        (torch.float64, 0.5, 1e-12),
        (torch.float16, 2, 2**-10),
        (torch.bfloat16, 2, 2**-7),
    ],
)
def test_value_bound_is_tight(dtype, p, bound):
    actual = torch.tensor([1000.0, 1.0], dtype=dtype)
    error = torch.tensor([0, bound], dtype=torch.float64)
    oracle.assert_distances(actual, actual + 0.9 * error, p)
    with pytest.raises(AssertionError, match="1 of"):
        oracle.assert_distances(actual, actual + 1.1 * error, p)


@pytest.mark.parametrize(
    ("dtype", "p", "bound"),
    [
        (torch.float32, 2, 1e-5),
        (torch.float32, INF, 1e-5),
        (torch.float32, 3, 3e-5),
        (torch.float32, 0.5, 2e-5),
        (torch.float64, 1, 1e-12),
        (torch.bfloat16, 2, 2**-6),
    ],
)
def test_gradient_bound_is_tight_and_per_row(dtype, p, bound):
    actual = torch.ones(2, 1, dtype=dtype)
    size = torch.tensor([[1000.0], [4.0]], dtype=torch.float64)
    oracle.assert_gradient(actual, oracle.Gradient(actual + 0.9 * 4 * bound * (size > 0).double(), size), p)
    with pytest.raises(AssertionError, match="1 of"):
        oracle.assert_gradient(actual, oracle.Gradient(actual + 1.1 * 4 * bound * (size > 0).double(), size), p)


def test_special_values_pass_only_where_expected():
    def judge(actual, expected):
        oracle.assert_distances(torch.tensor([actual]), torch.tensor([expected], dtype=torch.float64))

    for pair in [(NAN, NAN), (INF, INF), (INF, 1e39), (0.0, 1e-38)]:
        judge(*pair)
    for pair in [(NAN, 1), (1.0, NAN), (INF, NAN), (NAN, INF), (3e38, INF), (INF, 3e38), (-INF, 1e39), (0.0, 2e-38)]:
        with pytest.raises(AssertionError):
            judge(*pair)


@pytest.mark.parametrize("dtype", FULL_TYPES + HALF_TYPES, ids=str)
def test_one_bad_entry_is_rejected(dtype):
    x1, x2 = points("cpu", 4, 5, 3, dtype)
    grad_output = torch.randn(4, 5, dtype=dtype)
    values = oracle.distances(x1, x2).to(dtype)
    gradients = [gradient.value.to(dtype) for gradient in oracle.gradients(x1, x2, grad_output)]
    oracle.assert_values(values, x1, x2)
    oracle.assert_gradients(gradients, x1, x2, grad_output)
    for bad in (NAN, INF, 100):
        values[-1, -1] = gradients[1][-1, -1] = bad
        with pytest.raises(AssertionError):
            oracle.assert_values(values, x1, x2)
        with pytest.raises(AssertionError):
            oracle.assert_gradients(gradients, x1, x2, grad_output)


def test_wrong_shapes_and_inexact_zeros_are_rejected():
    x = torch.ones(2, 3)
    with pytest.raises(AssertionError, match="shape"):
        oracle.assert_values(torch.zeros(1, 2), x, x)
    with pytest.raises(AssertionError, match="exactly 0"):
        oracle.assert_values(torch.full((2, 2), 1e-40), x, x)


def test_fresh_memory_is_poisoned(device):
    like = torch.zeros(1, device=device)
    assert _native.allocate(like, (4,)).isnan().all()
    assert _native.allocate(like, (8,), torch.uint8).view(torch.float32).isnan().all()
    assert (_native.allocate(like, (4,), torch.int64) < -1).all()
