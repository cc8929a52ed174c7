"""The public cdist and pdist."""

import functools
from collections.abc import Callable
from typing import Any, SupportsFloat

import torch
from torch import Tensor
from torch.overrides import has_torch_function_unary, has_torch_function_variadic

from .._native import NORM
from .._ops import pairwise as ops
from . import arguments, fallback, metrics
from .overrides import call_with_overrides

# For tensor types that wrap ordinary ones, such as DTensor. A rule takes cdist with its options bound, x1 and x2.
WRAPPER_RULES: dict[type, Callable[..., Tensor]] = {}


def matrix_of(x1: Tensor, x2: Tensor, metric: metrics.Metric, compute_mode: str, dtype: torch.dtype) -> Tensor:
    """cdist of prepared rows."""
    p, squared, form, _ = metric
    if fallback.is_needed(x1):
        return fallback.cdist(x1, x2, p, compute_mode, squared, form, dtype)
    options = p, arguments.allows_mm(compute_mode), squared
    return ops.cdist(x1, x2, *options) if form == NORM else ops.pairwise(x1, x2, *options, form, dtype)


def cdist(
    x1: Tensor,
    x2: Tensor,
    p: SupportsFloat = 2.0,
    compute_mode: str = arguments.DEFAULT_MODE,
    *,
    squared: bool = False,
    metric: str | None = None,
) -> Tensor:
    """The p-norm distance between each row of x1 and each row of x2: a drop-in for `torch.cdist`.

    Args:
        x1: shape (..., M, D); float16, bfloat16, float32 or float64.
        x2: shape (..., N, D), with the dtype and device of x1. The batch dimensions broadcast.
        p: the order of the norm, from 0 to inf.
        compute_mode: as in `torch.cdist`. Every mode keeps the same error bound.
            "donot_use_mm_for_euclid_dist" rules out the matrix-product kernels.
        squared: return squared distances, without ever taking a root. It needs p=2. A Hessian at equal rows is
            right only with this, and not if you square the result yourself.
        metric: SciPy's name of a metric: "minkowski" (the default, which alone reads p), "euclidean", "sqeuclidean",
            "cityblock" or "manhattan", "chebyshev", "hamming", "cosine" or "correlation".

    Returns:
        A contiguous tensor of shape (..., M, N).
    """
    # A compiler must record the op, and not this function.
    if has_torch_function_variadic(x1, x2) and not torch.compiler.is_compiling():
        theirs = None if squared or metric is not None else fallback.torch_cdist
        extra: dict[str, Any] = {"squared": squared} if metric is None else {"squared": squared, "metric": metric}
        return call_with_overrides(cdist, theirs, (x1, x2), {"p": p, "compute_mode": compute_mode}, **extra)
    if type(x1) is not Tensor or type(x2) is not Tensor:
        arguments.check_tensor("x1", x1)
        arguments.check_tensor("x2", x2)
        for wrapper, rule in WRAPPER_RULES.items():
            if isinstance(x1, wrapper) or isinstance(x2, wrapper):
                return rule(
                    functools.partial(cdist, p=p, compute_mode=compute_mode, squared=squared, metric=metric), x1, x2
                )
    allow_mm = arguments.allows_mm(compute_mode)
    if metric is None and type(p) is float and not fallback.is_needed(x1):
        return ops.cdist(x1, x2, p, allow_mm, bool(squared))
    chosen = metrics.chosen(metric, p, squared)
    return matrix_of(*metrics.both_rows_for(chosen, x1, x2), chosen, compute_mode, x1.dtype)


def pdist(input: Tensor, p: SupportsFloat = 2.0, *, squared: bool = False, metric: str | None = None) -> Tensor:
    """The p-norm distance between each two rows of the input: a drop-in for `torch.pdist` that also takes batches.

    Args:
        input: shape (..., N, D); float16, bfloat16, float32 or float64.
        p, squared, metric: as in `cdist`.

    Returns:
        A contiguous tensor of shape (..., N * (N - 1) / 2): the pairs i < j of `cdist(input, input)`, row by row.
    """
    if has_torch_function_unary(input) and not torch.compiler.is_compiling():
        extra: dict[str, Any] = {"squared": squared, "metric": metric} if squared or metric is not None else {}
        return call_with_overrides(pdist, None if extra else fallback.torch_pdist, (input,), {"p": p}, **extra)
    arguments.check_tensor("input", input)
    chosen = metrics.chosen(metric, p, squared)
    rows = metrics.rows_for(chosen, input)
    if fallback.is_needed(input):
        return fallback.pdist(rows, *chosen[:3], input.dtype)
    if chosen.form == NORM and not chosen.squared:
        return ops.pdist(rows, chosen.p)
    return ops.pairwise(rows, None, chosen.p, True, chosen.squared, chosen.form, input.dtype)
