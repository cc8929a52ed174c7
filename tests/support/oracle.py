"""The direct formula in float64, and the error bounds that every result must keep.

Everything runs on the device of x1, a block of rows at a time. The results under test may be on any device.
"""

import math
from typing import NamedTuple

import torch

_BLOCK_ELEMENTS = {"cpu": 2**18, "cuda": 2**24}
_TOLERANCE = {torch.float32: 1e-5, torch.float64: 1e-12}


class Gradient(NamedTuple):
    value: torch.Tensor  # (..., rows, D)
    size: torch.Tensor  # (..., rows, 1): the sum of the Euclidean lengths of each row's terms


def _pair_shape(x1, x2):
    return (*torch.broadcast_shapes(x1.shape[:-2], x2.shape[:-2]), x1.shape[-2], x2.shape[-2])


def _differences(x1, x2, dtype):
    """Yields rows of x1 as a slice, and their differences from x2, of shape (..., rows, N, D), taken in `dtype`."""
    *batch, rows, cols = _pair_shape(x1, x2)
    elements_per_row = math.prod(batch) * cols * x1.shape[-1]
    if elements_per_row == 0:
        return
    step = max(1, _BLOCK_ELEMENTS[x1.device.type] // elements_per_row)
    x1, x2 = x1.detach().to(dtype).unsqueeze(-2), x2.detach().to(dtype).unsqueeze(-3)
    for start in range(0, rows, step):
        block = slice(start, start + step)
        yield block, (x1[..., block, :, :] - x2).double()


def _norm(t, p):
    """The p-norm over the last dimension, which is kept. Dividing by the largest element keeps the sum in range."""
    sizes = t.abs()
    if p == 1:
        return sizes.sum(-1, keepdim=True)
    largest = sizes.amax(-1, keepdim=True)
    if p == 0:
        return torch.where(largest.isnan(), largest, (sizes > 0).sum(-1, keepdim=True).double())
    if p == math.inf:
        return largest
    rescaled = largest * sizes.div_(largest).pow_(p).sum(-1, keepdim=True).pow_(1 / p)
    return torch.where((largest > 0) & largest.isfinite(), rescaled, largest)


def _slopes(t, p, squared):
    """The derivative of each pair's distance by its differences."""
    if squared:
        return 2 * t
    if p == 0:
        return torch.zeros_like(t)
    if p == 1:
        return t.sign()
    distance = _norm(t, p)
    if p == math.inf:
        return t.sign() * (t.abs() == distance)
    return (t.abs() / distance).pow_(p - 1).copysign_(t).masked_fill_(t == 0, 0)


def distances(x1, x2, p=2.0, *, squared=False):
    result = x1.new_zeros(_pair_shape(x1, x2), dtype=torch.float64)
    for rows, t in _differences(x1, x2, torch.float64):
        result[..., rows, :] = t.square_().sum(-1) if squared else _norm(t, p).squeeze(-1)
    return result


def gradients(x1, x2, grad_output, p=2.0, *, squared=False):
    """The Gradient of x1 and that of x2."""
    *batch, m, n = _pair_shape(x1, x2)
    value1, size1, value2, size2 = (
        x1.new_zeros((*batch, count, width), dtype=torch.float64) for count in (m, n) for width in (x1.shape[-1], 1)
    )
    # Ties for the largest difference are judged in the computing type.
    dtype = torch.float32 if p == math.inf and x1.dtype != torch.float64 else torch.float64
    for rows, t in _differences(x1, x2, dtype):
        weights = grad_output.detach()[..., rows, :, None].to(x1.device, torch.float64)
        slopes = _slopes(t, p, squared)
        terms = (weights * slopes).masked_fill_(slopes == 0, 0)
        lengths = _norm(terms, 2)
        value1[..., rows, :], size1[..., rows, :] = terms.sum(-2), lengths.sum(-2)
        value2 -= terms.sum(-3)
        size2 += lengths.sum(-3)
    return tuple(
        Gradient(value.sum_to_size(x.shape), size.sum_to_size((*x.shape[:-1], 1)))
        for x, value, size in ((x1, value1, size1), (x2, value2, size2))
    )


def _assert_within(actual, expected, allowed, what):
    assert actual.shape == expected.shape, f"{what}: shape {tuple(actual.shape)}, not {tuple(expected.shape)}"
    limits = torch.finfo(actual.dtype)
    actual = actual.detach().to(expected.device, torch.float64)
    allowed = torch.where(expected.isfinite(), allowed + limits.smallest_normal, 0.0)
    overflows = (expected.abs() + allowed > limits.max) & (actual == expected.sign() * math.inf)
    right = ((actual - expected).abs() <= allowed) | overflows | (actual.isnan() & expected.isnan())
    if not right.all():
        wrong = (~right).nonzero()
        first = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{what}: {len(wrong)} of {tuple(expected.shape)} entries are wrong, from {first} to "
            f"{tuple(wrong[-1].tolist())}. The first is {actual[first].item()!r}, "
            f"not {expected[first].item()!r} within {allowed[first].item():.3g}"
        )


def assert_distances(actual, expected, p=2.0):
    """Entry by entry, by the bound for the dtype of `actual`. `expected` is float64."""
    if actual.dtype in _TOLERANCE:
        growth = 1 / p if 0 < p < 1 and actual.dtype == torch.float32 else 1
        allowed = _TOLERANCE[actual.dtype] * growth * expected
    else:
        allowed = torch.finfo(actual.dtype).eps * 2 ** expected.log2().floor()  # one unit in the last place
    _assert_within(actual, expected, allowed, f"distances, {actual.dtype}, p={p}")


def assert_gradient(actual, expected, p=2.0, name="gradient"):
    """Row by row, by the bound for the dtype of `actual`. `expected` is a Gradient."""
    assert expected.size.isfinite().all(), f"{name}: rows with terms that are not finite have no bound; leave them out"
    tolerance = _TOLERANCE.get(actual.dtype, 2 * torch.finfo(actual.dtype).eps)
    growth = p if 2 < p < math.inf else 1 / p if 0 < p < 1 else 1
    _assert_within(actual, expected.value, tolerance * growth * expected.size, f"{name}, {actual.dtype}, p={p}")


def assert_values(actual, x1, x2, p=2.0, *, squared=False):
    """`actual` is cdist(x1, x2), with their dtype and with exact zeros for equal rows."""
    assert actual.dtype == x1.dtype
    expected = distances(x1, x2, p, squared=squared)
    assert_distances(actual, expected, p)
    assert not actual.detach().to(expected.device).masked_fill(expected != 0, 0).any(), "equal rows must give exactly 0"


def assert_gradients(actual, x1, x2, grad_output, p=2.0, *, squared=False):
    """`actual` is the pair of gradients of cdist(x1, x2). One of the two may be None."""
    assert any(gradient is not None for gradient in actual)
    expected = gradients(x1, x2, grad_output, p, squared=squared)
    for name, gradient, reference in zip(("gradient of x1", "gradient of x2"), actual, expected, strict=True):
        if gradient is not None:
            assert gradient.dtype == x1.dtype
            assert_gradient(gradient, reference, p, name)
