"""The public knn, nearest_both and chamfer_distance.

A tensor subclass sees their ops and not these functions, since the default `__torch_function__` cannot rebuild a named
tuple.
"""

from typing import Any, NamedTuple, SupportsFloat, SupportsIndex

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from .._native import HALF_TYPES
from .._ops import search as ops
from .._ops.define import allow_in_saved_programs
from . import arguments, fallback, metrics

_OTHER_INTEGERS = (torch.bool, torch.int8, torch.uint8, torch.int16, torch.uint16, torch.uint32, torch.uint64)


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


def nearest_rows(
    x1: Tensor,
    x2: metrics.Database,
    k: Any,
    metric: metrics.Metric,
    exclude_self: bool,
    batch: tuple[Any, ...],
    dtype: torch.dtype,
) -> Neighbours:
    """knn on prepared rows. `batch` holds the lengths, the offsets and the labels of both sides."""
    lengths1, lengths2, ptr1, ptr2, *labels = batch
    if labels[0] is not None or labels[1] is not None:
        labels = [x.long() if x is not None and x.dtype in _OTHER_INTEGERS else x for x in labels]
    kernels: Any = fallback if fallback.is_needed(x1) else ops
    p, squared, form, _ = metric
    of_x2 = x2.last_arguments(metric)
    distances, indices = kernels.knn(
        x1, x2.rows, lengths1, lengths2, k, p, squared, exclude_self, ptr1, ptr2, form, *labels, *of_x2
    )
    return Neighbours(kernels.rounded(distances, dtype) if dtype in HALF_TYPES else distances, indices)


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
    ptr1: Tensor | None = None,
    ptr2: Tensor | None = None,
    metric: str | None = None,
    labels1: Tensor | None = None,
    labels2: Tensor | None = None,
) -> Neighbours:
    """The k nearest rows of x2 for each row of x1, exactly, and without the matrix of all distances.

    Ties go to the lowest index, and NaN follows all numbers. A slot with no neighbour comes last, holds inf and index
    -1, and passes no gradient. Mask such slots with `distances.where(indices >= 0, 0)` before you use them, since an
    inf puts NaN in the gradient of any other parameter that it meets.

    Args:
        x1: shape (..., M, D); float16, bfloat16, float32 or float64.
        x2: shape (..., N, D), with the dtype and device of x1. The batch dimensions broadcast.
        k: the number of neighbours, from 0 up. It may exceed N.
        p: the order of the norm, from 0 to inf.
        squared: return squared distances, without ever taking a root. It needs p=2.
        exclude_self: do not return row i of x2 as a neighbour of row i of x1.
        lengths1: how many rows of each matrix of x1 are not padding: int32 or int64, on the inputs' device, in a
            shape that broadcasts to the batch. Values are clamped to the row count.
        lengths2: the same for x2.
        ptr1: for a ragged batch of 2-D inputs, B + 1 rising offsets from 0 to M: int32 or int64, on the inputs' device.
            Cloud b has the rows from `ptr1[b]` to `ptr1[b + 1]`. Neighbours stay within a cloud, and indices are rows
            of the whole x2.
        ptr2: the same for x2.
        metric: a name, as in `cdist`, or "inner_product". With that, `distances` holds the products, largest first,
            and an empty slot holds -inf.
        labels1: integers of shape (..., M). A pair whose labels are equal is skipped.
        labels2: the same for x2.

    Returns:
        A named tuple of `distances` and int64 `indices`, each of shape (..., M, k), nearest first.
    """
    is_plain = type(x1) is type(x2) is Tensor and lengths1 is lengths2 is ptr1 is ptr2 is labels1 is labels2 is None
    batch = lengths1, lengths2, ptr1, ptr2, labels1, labels2
    if not (is_plain and type(k) is int and 0 <= k < 2**63):
        names = "lengths1", "lengths2", "ptr1", "ptr2", "labels1", "labels2"
        tensors: Any = dict(zip(names, batch, strict=True))
        if stand_ins := arguments.stand_ins(x1, x2, k, *batch):
            options = {"squared": squared, "exclude_self": exclude_self, "metric": metric, **tensors}
            return handle_torch_function(knn, stand_ins, x1, x2, k, p, **options)
        arguments.check_tensors(x1, x2, **tensors)
        k = arguments.count("k", k)
    chosen = metrics.chosen(metric, p, squared, takes_products=True)
    return nearest_rows(*metrics.search_rows_for(chosen, x1, x2), k, chosen, bool(exclude_self), batch, x1.dtype)


def nearest_both(
    x1: Tensor,
    x2: Tensor,
    p: SupportsFloat = 2.0,
    *,
    squared: bool = False,
    lengths1: Tensor | None = None,
    lengths2: Tensor | None = None,
    metric: str | None = None,
) -> NearestBoth:
    """The nearest row in each direction, as a chamfer or Hausdorff distance needs.

    The arguments and the rules are those of `knn`.

    Returns:
        A named tuple. `distances1` and `indices1`, of shape (..., M), give the nearest row of x2 for each row of x1.
        `distances2` and `indices2`, of shape (..., N), give the nearest row of x1 for each row of x2.
    """
    if not (type(x1) is type(x2) is Tensor and lengths1 is lengths2 is None):
        if stand_ins := arguments.stand_ins(x1, x2, lengths1, lengths2):
            options: Any = {"squared": squared, "lengths1": lengths1, "lengths2": lengths2, "metric": metric}
            return handle_torch_function(nearest_both, stand_ins, x1, x2, p, **options)
        arguments.check_tensors(x1, x2, lengths1=lengths1, lengths2=lengths2)
    kernels: Any = fallback if fallback.is_needed(x1) else ops
    chosen = metrics.chosen(metric, p, squared)
    found = kernels.nearest_both(*metrics.both_rows_for(chosen, x1, x2), lengths1, lengths2, *chosen[:3])
    distances1, indices1, distances2, indices2 = found
    if x1.dtype in HALF_TYPES:
        distances1, distances2 = kernels.rounded(distances1, x1.dtype), kernels.rounded(distances2, x1.dtype)
    return NearestBoth(distances1, indices1, distances2, indices2)


def _mean_of_filled(distances: Tensor, indices: Tensor) -> Tensor:
    is_filled = indices >= 0
    return (distances.where(is_filled, 0.0) / is_filled.sum(-1, keepdim=True).clamp(min=1)).sum(-1)


def chamfer_distance(
    x1: Tensor,
    x2: Tensor,
    p: SupportsFloat = 2.0,
    *,
    squared: bool = True,
    lengths1: Tensor | None = None,
    lengths2: Tensor | None = None,
) -> Tensor:
    """The mean distance from a row of x1 to its nearest row of x2, plus the same from x2 to x1.

    The arguments are `knn`'s, but distances are squared by default, so another p needs `squared=False`. Means are over
    the rows that are not padding. A batch entry with an empty cloud gives 0, and zero gradients.

    Returns:
        A tensor with the shape of the batch.
    """
    lengths: Any = {"lengths1": lengths1, "lengths2": lengths2}
    if stand_ins := arguments.stand_ins(x1, x2, lengths1, lengths2):
        return handle_torch_function(chamfer_distance, stand_ins, x1, x2, p, squared=squared, **lengths)
    arguments.check_tensors(x1, x2, **lengths)
    kernels: Any = fallback if fallback.is_needed(x1) else ops
    found = kernels.nearest_both(x1, x2, lengths1, lengths2, arguments.exponent(p), bool(squared))
    total = _mean_of_filled(*found[:2]) + _mean_of_filled(*found[2:])
    return kernels.rounded(total, x1.dtype) if x1.dtype in HALF_TYPES else total
