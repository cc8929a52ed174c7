"""The public kernel_matmul and logsumexp."""

import numbers
from typing import Any, SupportsFloat

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from .. import _checks
from .._higher_order import profiles
from .._native import HALF_TYPES
from .._ops import reductions as ops
from .._ops.search import rounded
from . import arguments, fallback

_KERNELS = {
    "rbf": profiles.RBF,
    "matern12": profiles.MATERN12,
    "matern32": profiles.MATERN32,
    "matern52": profiles.MATERN52,
}


def _check_points(x1: Tensor, x2: Tensor) -> None:
    arguments.check_tensor("x1", x1)
    arguments.check_tensor("x2", x2)
    _checks.check_ranks(x1.shape, x2.shape)


def _check_rows(name: str, tensor: Tensor) -> None:
    arguments.check_tensor(name, tensor)
    if tensor.dim() == 0:
        raise RuntimeError(f"{name} must have an entry for each row of x2, but has shape ()")


def _as_row(scale: Any, x1: Tensor, is_lengthscale: bool) -> Tensor:
    """A scale or a lengthscale as the ops take it: one row, in the computing type."""
    name = "lengthscale" if is_lengthscale else "scale"
    real = torch.float64 if x1.dtype == torch.float64 else torch.float32
    if isinstance(scale, Tensor):
        arguments.check_tensor(name, scale)
        if scale.dim() > 0 and not (is_lengthscale and scale.shape == x1.shape[-1:]):
            shapes = f"() or ({x1.shape[-1]},)" if is_lengthscale else "()"
            raise RuntimeError(f"a tensor {name} must have shape {shapes}, but has {tuple(scale.shape)}")
        if scale.is_complex():
            raise RuntimeError(f"{name} must be real, but is {scale.dtype}")
        return scale.to(real).unsqueeze(0) if scale.dim() > 0 else scale.to(real).view(1, 1)
    if not isinstance(scale, (float, int, torch.SymFloat, torch.SymInt, numbers.Real)):
        raise TypeError(f"{name} must be a real number or a Tensor, but is {scale!r}")
    number: Any = scale if isinstance(scale, (float, int, torch.SymFloat, torch.SymInt)) else float(scale)
    if not (number > 0 if is_lengthscale else number >= 0):
        raise ValueError(f"{name} must {'be positive' if is_lengthscale else 'not be negative or NaN'}, but is {scale}")
    if number > torch.finfo(real).max or (is_lengthscale and number < torch.finfo(real).smallest_normal):
        raise ValueError(f"{name} must be within the range of {real}, but is {scale}")
    return x1.new_full((1, 1), number * 1.0, dtype=real)


def _reduce(
    x1: Tensor, x2: Tensor, scale: Tensor, v: Tensor, options: tuple[int, float, bool], uses_torch: bool
) -> Tensor:
    result = (fallback.reduce if uses_torch else ops.reduce)(x1, x2, scale, v, *options)[0]
    return (fallback.rounded if uses_torch else rounded)(result, x1.dtype) if x1.dtype in HALF_TYPES else result


def kernel_matmul(
    x1: Tensor, x2: Tensor, v: Tensor, kernel: str = "rbf", *, lengthscale: SupportsFloat | Tensor = 1.0
) -> Tensor:
    """`K @ v` without the matrix K, where K[i, j] is a function of s = |x1[i] - x2[j]| / lengthscale.

    Args:
        x1: shape (..., M, D); float16, bfloat16, float32 or float64.
        x2: shape (..., N, D), with the dtype and device of x1.
        v: shape (..., N, E) or (N,), with the dtype and device of x1. All batch dimensions broadcast.
        kernel: "rbf" is exp(-s^2 / 2), and "matern12" is exp(-s). "matern32" and "matern52" are the Matern kernels
            of smoothness 3/2 and 5/2.
        lengthscale: a positive number, or a tensor of shape () or (D,) on the device of x1.

    Returns:
        A contiguous tensor of shape (..., M, E), or (..., M) for v of shape (N,). It is differentiable in every tensor.
    """
    # A compiler must record the op, and not this function.
    if has_torch_function(tensors := (x1, x2, v, lengthscale)) and not torch.compiler.is_compiling():
        return handle_torch_function(kernel_matmul, tensors, x1, x2, v, kernel, lengthscale=lengthscale)
    _check_points(x1, x2)
    _check_rows("v", v)
    if not isinstance(kernel, str) or kernel not in _KERNELS:
        raise ValueError(f"kernel must be one of {', '.join(_KERNELS)}, but is {kernel!r}")
    scale, columns = _as_row(lengthscale, x1, is_lengthscale=True), v.unsqueeze(-1) if v.dim() == 1 else v
    result = _reduce(x1, x2, scale, columns, (_KERNELS[kernel], 2.0, False), fallback.is_needed(x1))
    return result.squeeze(-1) if v.dim() == 1 else result


def logsumexp(
    x1: Tensor,
    x2: Tensor,
    bias: Tensor | None = None,
    p: SupportsFloat = 2.0,
    *,
    scale: SupportsFloat | Tensor = 1.0,
    squared: bool | None = None,
) -> Tensor:
    """For each row i of x1, log sum_j exp(bias[j] - scale * d[i, j]), without the matrix d of distances.

    Args:
        x1: shape (..., M, D); float16, bfloat16, float32 or float64.
        x2: shape (..., N, D), with the dtype and device of x1.
        bias: shape (..., N), with the dtype and device of x1. All batch dimensions broadcast. An entry of -inf leaves
            that row of x2 out. With no row left, the result is -inf and passes no gradient.
        p: the order of the norm, from 0 to inf.
        scale: a number that is not negative, or a tensor of shape () on the device of x1.
        squared: whether d is the squared distance, which needs p=2. None means that it is when p=2.

    Returns:
        A contiguous tensor of shape (..., M). It is differentiable in every tensor but p.
    """
    if has_torch_function(tensors := (x1, x2, bias, scale)) and not torch.compiler.is_compiling():
        return handle_torch_function(logsumexp, tensors, x1, x2, bias, p, scale=scale, squared=squared)
    _check_points(x1, x2)
    if bias is None:
        bias = x1.new_zeros(()).expand(x2.shape[-2])
    _check_rows("bias", bias)
    p = arguments.exponent(p)
    options = profiles.EXPONENTIAL, p, p == 2 if squared is None else bool(squared)
    row = _as_row(scale, x1, is_lengthscale=False)
    return _reduce(x1, x2, row, bias.unsqueeze(-1), options, fallback.is_needed(x1)).squeeze(-1)
