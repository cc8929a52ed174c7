"""pdist keeps the promises of cdist, without the square matrix."""

import functools
import math

import pytest
import torch

from support import formula, oracle
from support.checks import (
    FULL_TYPES,
    GIB,
    HALF_TYPES,
    NORMS,
    check_pdist,
    pdist_passes,
    require_gpu_memory,
    sample_of,
    tiny_limits,
)
from support.regimes import FAMILIES, REGIMES
from torch_cdist_safe import pdist

_MOST_TERMS = {"cpu": 150_000, "cuda": 120_000_000}


def regime_input(name, device, dtype=torch.float32):
    """The regime's longer side against itself, shrunk until the oracle is quick."""
    b, m, n, d = REGIMES[name]
    rows = min(max(m, n, 2), 2307)
    while b * rows**2 * d > _MOST_TERMS[device]:
        if b > rows:
            b //= 2
        elif d > rows**2:
            d = d // 2 | 1
        else:
            rows = rows * 2 // 3
    return torch.randn((b, rows, d) if b > 1 else (rows, d), device=device, dtype=dtype)


@pytest.mark.parametrize("regime", REGIMES)
def test_every_regime(device, regime):
    x = regime_input(regime, device)
    for p in (1, 2, 3):
        check_pdist(x, p)
    with tiny_limits():
        check_pdist(x)


@pytest.mark.parametrize("dtype", [*FULL_TYPES, *HALF_TYPES], ids=str)
@pytest.mark.parametrize("regime", ["medium-narrow", "small-tiles", "tiny-batches", "long-rows"])
def test_every_norm_and_type(device, regime, dtype):
    x = regime_input(regime, device, dtype)
    for p in NORMS:
        check_pdist(x, p)


@pytest.mark.parametrize("regime", FAMILIES)
def test_half_types_under_tiny_limits(device, regime):
    with tiny_limits():
        check_pdist(regime_input(regime, device, torch.bfloat16))


@pytest.mark.parametrize("shape", [(601, 2), (3, 301, 2), (30001, 4, 2)], ids=str)
def test_distances_recomputed_in_blocks(device, shape):
    with tiny_limits():
        for p in (3, math.inf):
            check_pdist(torch.randn(shape, device=device, dtype=torch.float16), p)


@pytest.mark.sanitize
@pytest.mark.parametrize("shape", [(2, 1), (131, 3), (3, 67, 19), (301, 5, 2), (5, 9001)], ids=str)
def test_small_cases(device, shape):
    for p in (1, 2, 3):
        check_pdist(torch.randn(shape, device=device), p)


def test_order_of_pairs_is_torchs(device):
    x = torch.randn(9, 4, device=device, dtype=torch.float64)
    torch.testing.assert_close(pdist(input=x, p=3), torch.pdist(x, 3))


def test_layouts(device):
    x = torch.randn(3, 2, 37, 10, device=device)
    for view in (x.mT, x[..., ::2], x[:, :, 1::3, 1:], x.transpose(0, 1), x[:1].expand(4, -1, -1, -1)):
        check_pdist(view)
    result = pdist(x)
    check_pdist(x, 2, x.new_ones(()).expand(result.shape))
    check_pdist(x, 2, torch.randn(result.shape[::-1], device=device).permute(2, 1, 0))


def test_hard_data(device):
    x = torch.randn(70, 40, device=device)
    for data in (x + 3e4, torch.cat([x, x, x + 1e-4]), x * 1e20, x * 1e-25):
        for p in (2, 3):
            check_pdist(data, p)


def test_same_bits_twice(device):
    x = regime_input("medium-tiles", device)
    first = pdist_passes(x, 2)
    assert all(map(torch.equal, first, pdist_passes(x, 2, first[1])))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("shape", [(0, 4), (1, 4), (3, 0), (0, 3, 4), (2, 1, 4)], ids=str)
def test_empty(device, shape, dtype):
    """For the first, torch.pdist's backward is a segmentation fault."""
    x = torch.randn(shape, device=device, dtype=dtype)
    for p in (2, 3):
        result, grad_output, gradient = pdist_passes(x, p)
        assert (result.shape, gradient.shape) == ((*shape[:-2], math.comb(shape[-2], 2)), shape)
        second = formula.second_order(functools.partial(pdist, p=p), (x,), grad_output, (x,))
        assert not any(tensor.any() for tensor in (result, gradient, *second))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([[1.0]],), TypeError, "input must be a Tensor.*list"),
        ((torch.ones(3),), RuntimeError, r"at least 2 dimensions.*\(3,\)"),
        ((torch.ones(3, 2, dtype=torch.int32),), RuntimeError, "int32"),
        ((torch.ones(1, 2).expand(2**40, 2),), RuntimeError, f"{2**40} rows are too many"),
        ((torch.ones(1, 2).expand(2**24, 2),), torch.OutOfMemoryError, "out of memory"),
        ((torch.ones(3, 2), -1), RuntimeError, "-1"),
        ((torch.ones(3, 2), "two"), TypeError, "two"),
    ],
)
def test_errors_name_the_value(arguments, error, message):
    with pytest.raises(error, match=message):
        pdist(*arguments)


def test_vmap(device):
    x = torch.randn(4, 3, 2, device=device)
    oracle.assert_distances(torch.vmap(pdist, 1)(x), formula.pdist(x.movedim(1, 0).double()))
    with pytest.raises(RuntimeError, match="at least 2 dimensions"):
        torch.vmap(pdist)(x[0])


def test_autocast(device):
    x = torch.randn(9, 4, device=device, dtype=torch.bfloat16)
    with torch.autocast(device):
        result = pdist(x)
    assert result.dtype == torch.float32
    oracle.assert_distances(result, formula.pdist(x.double()))


@pytest.mark.parametrize("p", [0.5, 1, 1.5, 2, 3, math.inf])
def test_gradcheck(device, p):
    x = torch.randn(2, 3, 2, device=device, dtype=torch.float64, requires_grad=True)
    function = functools.partial(pdist, p=p)
    batched = {"check_batched_grad": True}
    assert torch.autograd.gradcheck(function, x, check_forward_ad=True, check_batched_forward_grad=True, **batched)
    assert torch.autograd.gradgradcheck(function, x, check_fwd_over_rev=True, **batched)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("shape", [(203, 5), (3, 90, 4), (901, 9, 4), (4, 20003)], ids=str)
def test_second_order_in_blocks(device, shape, dtype):
    x = torch.randn(shape, device=device, dtype=dtype)
    x[..., 1, :] = x[..., 0, :]
    with tiny_limits():
        for p in (2, 3):
            formula.check_second_order(*(functools.partial(f, p=p) for f in (pdist, formula.pdist)), (x,))


@pytest.mark.huge
@pytest.mark.parametrize(
    ("dtype", "width", "p"), [(torch.float32, 3, 1), (torch.float32, 40, 2), (torch.float16, 3, 2)]
)
def test_70000_rows(gpu, dtype, width, p):
    require_gpu_memory(24 * GIB)
    count = 70_000
    x = torch.randn(count, width, device=gpu, dtype=dtype)
    result, grad_output, gradient = pdist_passes(x, p)
    assert not result.amax().isnan()
    rows, others = sample_of(count, gpu)[:, None], torch.arange(count, device=gpu)
    low, high = torch.minimum(rows, others), torch.maximum(rows, others)
    positions = count * low - low * (low + 1) // 2 + high - low - 1
    distances, weights = (pairs[positions].masked_fill(low == high, 0) for pairs in (result, grad_output))
    oracle.assert_values(distances, x[rows[:, 0]], x, p)
    oracle.assert_gradients((gradient[rows[:, 0]], None), x[rows[:, 0]], x, weights, p)
