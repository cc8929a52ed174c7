"""The public knn and nearest_both.

`__torch_function__` sees their ops and not these functions, because its default cannot rebuild a named tuple.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _checks, _fallback, _neighbour_ops, _registration
from ._native import HALF_TYPES, widened


class Neighbours(NamedTuple):
    distances: Tensor
    indices: Tensor


class NearestBoth(NamedTuple):
    distances1: Tensor
    indices1: Tensor
    distances2: Tensor
    indices2: Tensor


_registration.allow_in_saved_programs(Neighbours)
_registration.allow_in_saved_programs(NearestBoth)


def _prepared(
    x1: Tensor, x2: Tensor, lengths1: Tensor | None, lengths2: Tensor | None, p: Any, squared: bool
) -> tuple[Tensor, Tensor, float, bool, bool]:
    """x1, x2 and p as the ops take them; whether the device has kernels; whether to round to the inputs' half type."""
    _checks.check_tensor("x1", x1)
    _checks.check_tensor("x2", x2)
    if lengths1 is not None:
        _checks.check_tensor("lengths1", lengths1)
    if lengths2 is not None:
        _checks.check_tensor("lengths2", lengths2)
    if type(p) is not float:
        p = _checks.exponent(p)
    _checks.check_metric(p, squared)
    device_type = "cuda" if x1.is_cuda else "cpu" if x1.is_cpu else x1.device.type
    if device_type not in _checks.DEVICES_WITH_KERNELS:
        _checks.search_shape(x1, x2, lengths1, lengths2)
        return widened(x1), widened(x2), p, False, x1.dtype in HALF_TYPES
    if device_type == "meta" or not _registration.any_autocast_is_on() or not torch.is_autocast_enabled(device_type):
        return x1, x2, p, True, x1.dtype in HALF_TYPES
    if x1.dtype != x2.dtype:
        x1, x2 = widened(x1), widened(x2)
    return x1, x2, p, True, False


def knn(
    x1: Tensor,
    x2: Tensor,
    k: int = 1,
    p: float = 2.0,
    *,
    squared: bool = False,
    exclude_self: bool = False,
    lengths1: Tensor | None = None,
    lengths2: Tensor | None = None,
) -> Neighbours:
    """The k nearest rows of x2 for each row of x1, exactly, and without the matrix of all distances.

    Ties go to the lowest index, and NaN follows all numbers. A slot with no neighbour comes last, holds inf and index
    -1, and passes no gradient.

    Args:
        x1: shape (..., M, D); float16, bfloat16, float32 or float64.
        x2: shape (..., N, D), with the dtype and device of x1. The batch dimensions broadcast.
        k: from 0 up; it may exceed N.
        p: from 0 to inf.
        squared: return squared distances, without ever taking a root. Needs p=2.
        exclude_self: row i of x2 is no candidate for row i of x1.
        lengths1: how many rows of each matrix of x1 are not padding: int64, on the inputs' device, in a shape that
            broadcasts to the batch. Values are clamped to the row count.
        lengths2: the same for x2.

    Returns:
        A named tuple of `distances` and int64 `indices`, each of shape (..., M, k), nearest first.
    """
    first, second, p, has_kernels, rounds = _prepared(x1, x2, lengths1, lengths2, p, squared)
    search = _neighbour_ops.knn if has_kernels else _fallback.knn
    k = _checks.neighbour_count(k)
    distances, indices = search(first, second, lengths1, lengths2, k, p, bool(squared), bool(exclude_self))
    return Neighbours(distances.to(x1.dtype) if rounds else distances, indices)


def nearest_both(
    x1: Tensor,
    x2: Tensor,
    p: float = 2.0,
    *,
    squared: bool = False,
    lengths1: Tensor | None = None,
    lengths2: Tensor | None = None,
) -> NearestBoth:
    """The nearest row in each direction, as a chamfer or Hausdorff distance needs. Arguments and rules are `knn`'s.

    Returns:
        A named tuple. `distances1` and `indices1`, of shape (..., M), give the nearest row of x2 for each row of x1.
        `distances2` and `indices2`, of shape (..., N), give the nearest row of x1 for each row of x2.
    """
    first, second, p, has_kernels, rounds = _prepared(x1, x2, lengths1, lengths2, p, squared)
    search = _neighbour_ops.nearest_both if has_kernels else _fallback.nearest_both
    distances1, indices1, distances2, indices2 = search(first, second, lengths1, lengths2, p, bool(squared))
    if rounds:
        distances1, distances2 = distances1.to(x1.dtype), distances2.to(x1.dtype)
    return NearestBoth(distances1, indices1, distances2, indices2)
