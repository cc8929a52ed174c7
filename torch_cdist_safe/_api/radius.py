"""The public radius."""

from collections.abc import Sequence
from typing import Any, NamedTuple, SupportsFloat, SupportsIndex

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from .._native import HALF_TYPES
from .._ops import radius as ops
from .._ops.define import allow_in_saved_programs
from .._ops.search import rounded
from . import arguments, fallback, fallback_radius, metrics

_ALL_AXES = 0b111


class Pairs(NamedTuple):
    edge_index: Tensor
    distances: Tensor
    offsets: Tensor
    shifts: Tensor | None


allow_in_saved_programs(Pairs)


def _as_lists(flags: Any) -> Any:
    if isinstance(flags, (list, tuple)):
        return [_as_lists(part) for part in flags]
    return flags.tolist() if hasattr(flags, "tolist") else flags


def _are_flags(flags: Any) -> bool:
    return isinstance(flags, list) and all(flag in (0, 1) for flag in flags)


def _periodic_axes(pbc: Any, x: Tensor) -> tuple[Tensor | None, int]:
    """Returns the flags as a tensor or, if that can be avoided, as a bit mask, which needs no copy to the device."""
    flags = pbc if isinstance(pbc, Tensor) else _as_lists(pbc)
    if _are_flags(flags):
        if len(flags) != x.shape[-1]:
            raise RuntimeError(f"pbc must have a flag for each of the {x.shape[-1]} axes, but is {flags!r}")
        return None, sum(int(flag) << axis for axis, flag in enumerate(flags)) & _ALL_AXES
    if isinstance(flags, int) and flags in (0, 1):
        return None, _ALL_AXES if flags else 0
    if isinstance(flags, list) and all(_are_flags(row) and len(row) == len(flags[0]) for row in flags):
        flags = torch.tensor(flags)
    if not isinstance(flags, Tensor) or flags.is_floating_point() or flags.is_complex():
        raise TypeError(f"pbc must be a bool, or bools for the axes, but is {pbc!r}")
    return (flags if flags.dim() else flags.expand(x.shape[-1])).to(x.device, torch.int64), _ALL_AXES


def pairs_within(
    x1: Tensor,
    x2: metrics.Database,
    r: SupportsFloat,
    metric: metrics.Metric,
    exclude_self: bool,
    offsets: tuple[Tensor | None, Tensor | None],
    lattice: tuple[Tensor | None, Any],
    sizes: tuple[SupportsIndex | None, SupportsIndex | None],
    dtype: torch.dtype,
) -> Pairs:
    """radius on prepared rows. `lattice` is the cell and pbc, and `sizes` are k and the capacity."""
    cell, pbc = lattice
    if cell is not None and cell.is_complex():
        raise RuntimeError(f"cell must be real, but is {cell.dtype}")
    if cell is not None and metric.squared:
        raise ValueError(f"a cell needs the Euclidean distance, but the metric is {metric.name()!r}")
    axes = (None, 0) if cell is None or x1.dim() != 2 else _periodic_axes(pbc, x1)
    counts = [None if n is None else arguments.count(name, n) for name, n in zip(("k", "capacity"), sizes, strict=True)]
    rest: Any = (
        *offsets,
        *axes,
        arguments.real_number("r", r),
        metric.p,
        bool(exclude_self),
        *counts,
        *metric[1:3],
        dtype,
    )
    if fallback.is_needed(x1):
        edge_index, distances, starts, shifts = fallback_radius.radius(x1, x2.rows, cell, *rest)
    else:
        rest += x2.last_arguments(metric)
        edge_index, distances, starts, shifts = ops.radius(x1, x2.rows, None if cell is None else cell.double(), *rest)
        distances = rounded(distances, dtype) if dtype in HALF_TYPES else distances
    return Pairs(edge_index, distances, starts, None if cell is None else shifts)


def radius(
    x1: Tensor,
    x2: Tensor,
    r: SupportsFloat,
    p: SupportsFloat = 2.0,
    *,
    metric: str | None = None,
    exclude_self: bool = False,
    ptr1: Tensor | None = None,
    ptr2: Tensor | None = None,
    k: SupportsIndex | None = None,
    cell: Tensor | None = None,
    pbc: bool | Sequence[bool] | Sequence[Sequence[bool]] | Tensor = True,
    capacity: SupportsIndex | None = None,
) -> Pairs:
    """All pairs of a row of x1 and a row of x2 whose distance is at most r, ordered by row, column and shift.

    The distances are differentiable in x1, x2 and the cell. NaN is in no pair.

    Args:
        x1: shape (M, D); float16, bfloat16, float32 or float64.
        x2: shape (N, D), with the dtype and device of x1.
        r: the largest distance of a pair, from 0 to inf.
        p: the order of the norm, from 0 to inf.
        metric: a name, as in `cdist`. r is then in its unit.
        exclude_self: leave out the pairs of row i with row i, unless they have a shift.
        ptr1: for a ragged batch, B + 1 rising offsets from 0 to M, as in `knn`.
        ptr2: the same for x2.
        k: keep only each row's nearest k pairs.
        cell: periodic lattice vectors as rows, of shape (D, D) or (B, D, D). It needs p=2 and D <= 3. A pair's vector
            is then `x2[j] + shifts @ cell - x1[i]`, and every image within r is a pair.
        pbc: which vectors of the cell are periodic: a bool, or bools of shape (D,) or (B, D).
        capacity: the length of the result, so that the host need not wait for the number of pairs. Spare entries hold
            -1 and inf. If `offsets[-1] > capacity`, the last pairs were dropped.

    Returns:
        A named tuple. `edge_index`, of shape (2, E), holds rows of x1 and of x2, and `distances` has shape (E,). The
        pairs of row i are those from `offsets[i]` to `offsets[i + 1]`. `shifts` has shape (E, D), or is None without a
        cell. All but the distances are int64.
    """
    tensors = {"ptr1": ptr1, "ptr2": ptr2, "cell": cell}
    if stand_ins := arguments.stand_ins(x1, x2, *tensors.values(), k, pbc, capacity):
        options: Any = {
            "metric": metric,
            "exclude_self": exclude_self,
            "k": k,
            "pbc": pbc,
            "capacity": capacity,
            **tensors,
        }
        return handle_torch_function(radius, stand_ins, x1, x2, r, p, **options)
    arguments.check_tensors(x1, x2, **tensors)
    chosen = metrics.chosen(metric, p, False)
    rows = metrics.search_rows_for(chosen, x1, x2)
    return pairs_within(*rows, r, chosen, exclude_self, (ptr1, ptr2), (cell, pbc), (k, capacity), x1.dtype)
