"""The public knn and nearest_both.

A tensor subclass sees their ops and not these functions, since the default `__torch_function__` cannot rebuild a named
tuple.
"""

from typing import Any, NamedTuple, SupportsFloat, SupportsIndex

from torch import Tensor
from torch.overrides import handle_torch_function, is_tensor_like

from .._native import HALF_TYPES
from .._ops import search as ops
from .._ops.define import allow_in_saved_programs
from . import arguments, fallback


class Neighbours(NamedTuple):
    distances: Tensor
    indices: Tensor


class NearestBoth(NamedTuple):
    distances1: Tensor
    indices1: Tensor
    distances2: Tensor
    indices2: Tensor


allow_in_saved_programs(Neighbours)
allow_in_saved_programs(NearestBoth)


def _stand_ins(*args: Any) -> list[Any]:
    """The arguments that take the place of tensors without being any, as the proxies of torch.fx do."""
    return [arg for arg in args if not isinstance(arg, Tensor) and is_tensor_like(arg)]


def _check_tensors(x1: Tensor, x2: Tensor, lengths1: Tensor | None, lengths2: Tensor | None) -> None:
    arguments.check_tensor("x1", x1)
    arguments.check_tensor("x2", x2)
    for name, lengths in (("lengths1", lengths1), ("lengths2", lengths2)):
        if lengths is not None:
            arguments.check_tensor(name, lengths)


def knn(
    x1: Tensor,
    x2: Tensor,
    k: SupportsIndex = 1,
    p: SupportsFloat = 2.0,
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
        lengths1: how many rows of each matrix of x1 are not padding: int32 or int64, on the inputs' device, in a
            shape that broadcasts to the batch. Values are clamped to the row count.
        lengths2: the same for x2.

    Returns:
        A named tuple of `distances` and int64 `indices`, each of shape (..., M, k), nearest first.
    """
    if not (type(x1) is type(x2) is Tensor and lengths1 is lengths2 is None and type(k) is int and 0 <= k < 2**63):
        if stand_ins := _stand_ins(x1, x2, k, lengths1, lengths2):
            options: Any = {
                "squared": squared,
                "exclude_self": exclude_self,
                "lengths1": lengths1,
                "lengths2": lengths2,
            }
            return handle_torch_function(knn, stand_ins, x1, x2, k, p, **options)
        _check_tensors(x1, x2, lengths1, lengths2)
        k = arguments.neighbour_count(k)
    if type(p) is not float:
        p = arguments.exponent(p)
    kernels: Any = fallback if fallback.is_needed(x1) else ops
    distances, indices = kernels.knn(x1, x2, lengths1, lengths2, k, p, bool(squared), bool(exclude_self))
    dtype = x1.dtype
    return Neighbours(kernels.rounded(distances, dtype) if dtype in HALF_TYPES else distances, indices)


def nearest_both(
    x1: Tensor,
    x2: Tensor,
    p: SupportsFloat = 2.0,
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
    if not (type(x1) is type(x2) is Tensor and lengths1 is lengths2 is None):
        if stand_ins := _stand_ins(x1, x2, lengths1, lengths2):
            options: Any = {"squared": squared, "lengths1": lengths1, "lengths2": lengths2}
            return handle_torch_function(nearest_both, stand_ins, x1, x2, p, **options)
        _check_tensors(x1, x2, lengths1, lengths2)
    kernels: Any = fallback if fallback.is_needed(x1) else ops
    found = kernels.nearest_both(x1, x2, lengths1, lengths2, arguments.exponent(p), bool(squared))
    distances1, indices1, distances2, indices2 = found
    if x1.dtype in HALF_TYPES:
        distances1, distances2 = kernels.rounded(distances1, x1.dtype), kernels.rounded(distances2, x1.dtype)
    return NearestBoth(distances1, indices1, distances2, indices2)
