"""What the ops do on real tensors."""

import torch
from torch import Tensor

from . import _checks, _limits, _native, _recompute
from ._native import HALF_TYPES, Options, allocate, convert_both, kernel_layout


def cdist(x1: Tensor, x2: Tensor, p: float, allow_mm: bool, squared: bool) -> Tensor:
    _checks.check_metric(p, squared)
    out = allocate(x1, _checks.distance_shape(x1, x2))
    x1, x2 = convert_both(kernel_layout, x1, x2)
    _native.forward(x1, x2, out, Options(p, allow_mm, squared), _limits.in_force())
    return out


def _reads_distances(p: float, squared: bool) -> bool:
    return p not in (0, 1) and not squared


def reuses_distances(dtype: torch.dtype, p: float, squared: bool) -> bool:
    """Whether backward wants the result of forward.

    A half-precision result is too coarse to find the ties of p=inf or to be raised to a power, and float16 also lacks
    the range. Backward then computes the distances again.
    """
    return _reads_distances(p, squared) and (dtype not in HALF_TYPES or (dtype == torch.bfloat16 and p == 2))


def recomputes_distances(dtype: torch.dtype, p: float, squared: bool) -> bool:
    return _reads_distances(p, squared) and not reuses_distances(dtype, p, squared)


def cdist_backward(
    upstream: Tensor,
    x1: Tensor,
    x2: Tensor,
    distances: Tensor | None,
    p: float,
    allow_mm: bool,
    squared: bool,
    need1: bool,
    need2: bool,
) -> tuple[Tensor, Tensor]:
    grad1 = allocate(x1, x1.shape if need1 else (0,))
    grad2 = allocate(x2, x2.shape if need2 else (0,))
    wanted = grad1 if need1 else None, grad2 if need2 else None
    x1, x2 = convert_both(kernel_layout, x1, x2)
    options, limits = Options(p, allow_mm, squared), _limits.in_force()
    if distances is not None or not _reads_distances(p, squared):
        _native.backward(x1, x2, upstream, distances, wanted, options, limits)
    else:
        _recompute.backward(x1, x2, upstream, wanted, options, limits)
    return grad1, grad2
