"""What the ops do on real tensors."""

import functools
from typing import Any

import torch
from torch import Tensor

from . import _checks, _limits, _native, _products, _recompute, _term_sums
from ._limits import Limits
from ._native import HALF_TYPES, Options, allocate, convert_both, kernel_layout
from ._replay import replayed
from ._terms import Terms

_LEAST_GUARDED_WORK = 2**32
_MOST_CONDENSED_ROWS = 2**31 - 1


@functools.lru_cache(maxsize=64)  # a look-up takes a fraction of the time
def _options(p: float, allow_mm: bool, squared: bool, condensed: bool) -> Options:
    _checks.check_metric(p, squared)
    return Options(p, allow_mm, squared, condensed)


@replayed(2)
def cdist(x1: Tensor, x2: Tensor, p: float, allow_mm: bool, squared: bool, dtype: torch.dtype | None = None) -> Tensor:
    options = _options(p, allow_mm, squared, False)
    out = allocate(x1, _checks.distance_shape(x1, x2), dtype)
    x1, x2 = convert_both(kernel_layout, x1, x2)
    _native.forward(x1, x2, out, options, _limits.in_force())
    return out


def cdist_widened(x1: Tensor, x2: Tensor, p: float, allow_mm: bool, squared: bool) -> Tensor:
    return cdist(x1, x2, p, allow_mm, squared, torch.promote_types(x1.dtype, torch.float32))


@replayed(1)
def pdist(x: Tensor, p: float) -> Tensor:
    options = _options(p, True, False, True)
    shape = _checks.condensed_shape(x)
    if x.shape[-2] > _MOST_CONDENSED_ROWS:
        raise RuntimeError(f"the pairs of {x.shape[-2]} rows are too many to index")
    out = allocate(x, shape)
    x = kernel_layout(x)
    _native.forward(x, x, out, options, _limits.in_force())
    return out


def reads_distances(p: float, squared: bool) -> bool:
    return p not in (0, 1) and not squared


def reuses_distances(dtype: torch.dtype, p: float, squared: bool) -> bool:
    """Whether backward wants the result of forward.

    A half-precision result is too coarse to find the ties of p=inf or to be raised to a power, and float16 also lacks
    the range. Backward then computes the distances again.
    """
    return reads_distances(p, squared) and (dtype not in HALF_TYPES or (dtype == torch.bfloat16 and p == 2))


def recomputes_distances(dtype: torch.dtype, p: float, squared: bool) -> bool:
    return reads_distances(p, squared) and not reuses_distances(dtype, p, squared)


def _product_is_worth_distances(upstream: Tensor, x1: Tensor, x2: Tensor, options: Options, limits: Limits) -> bool:
    """The gradient of squared distances needs none itself, but the guard of the matrix product does."""
    features = x1.shape[-1]
    return (
        upstream.is_cuda
        and options.allow_mm
        and not options.condensed
        and features >= 64
        and min(upstream.shape[-2:]) >= 128
        and upstream.numel() * features > _LEAST_GUARDED_WORK
        and _recompute.keeps_full_precision(x1, x2, upstream, limits)
    )


@replayed(4)
def cdist_backward(
    upstream: Tensor,
    x1: Tensor,
    x2: Tensor | None,
    distances: Tensor | None,
    p: float,
    allow_mm: bool,
    squared: bool,
    need1: bool,
    need2: bool,
) -> tuple[Tensor, Tensor]:
    """For pdist, x2 is None and the first gradient is the whole one."""
    condensed = x2 is None
    if x2 is None:
        x2 = x1
    grad1 = allocate(x1, x1.shape if need1 else (0,))
    grad2 = allocate(x2, x2.shape if need2 else (0,))
    wanted = grad1 if need1 else None, grad2 if need2 else None
    x1, x2 = convert_both(kernel_layout, x1, x2)
    options, limits = _options(p, allow_mm, squared, condensed), _limits.in_force()
    guarded = squared and _product_is_worth_distances(upstream, x1, x2, options, limits)
    if distances is not None or not (guarded or reads_distances(p, squared)):
        _native.backward(x1, x2, upstream, distances, wanted, options, limits)
    else:
        _recompute.backward(x1, x2, upstream, wanted, options, limits)
    return grad1, grad2


def checked_terms(*arguments: Any) -> Terms:
    terms = Terms(*arguments)
    _checks.check_metric(terms.p, terms.squared)
    if terms.x1.dtype in HALF_TYPES:
        raise RuntimeError(f"terms with directions need float32 or float64 points, but these are {terms.x1.dtype}")
    if terms.distances is None and reads_distances(terms.p, terms.squared):
        raise RuntimeError(f"the terms for p={terms.p} need the distances")
    return terms


def push(*arguments: Any) -> Tensor:
    terms = checked_terms(*arguments)
    out = allocate(terms.x1, _checks.pair_shape(terms.x1, terms.x2))
    if terms.p == 0 or out.numel() == 0 or terms.x1.shape[-1] == 0:
        return out.zero_()
    if not _products.try_push(terms, out):
        _term_sums.push(terms, out)
    return out


def pull(weights: Tensor, x1: Tensor, x2: Tensor | None, distances: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    p, allow_mm, squared, need1, need2, along1, along2 = rest
    if along1 is None:
        return cdist_backward(weights, x1, x2, distances, p, allow_mm, squared, need1, need2)
    terms = checked_terms(x1, x2, distances, along1, along2, p, allow_mm, squared)
    if p == 2:
        # The power is constant, so this is the backward of the direction's own squared distances, or half of it.
        ((a, b),) = terms.directions
        grad1, grad2 = cdist_backward(weights, a, None if x2 is None else b, None, p, allow_mm, True, need1, need2)
        return (grad1, grad2) if squared else (grad1.mul_(0.5), grad2.mul_(0.5))
    grad1, grad2 = allocate(x1, x1.shape if need1 else (0,)), allocate(x1, terms.points[1].shape if need2 else (0,))
    if weights.numel() == 0 or x1.shape[-1] == 0:
        return grad1.zero_(), grad2.zero_()
    _term_sums.pull(terms, weights, (grad1 if need1 else None, grad2 if need2 else None))
    return grad1, grad2
