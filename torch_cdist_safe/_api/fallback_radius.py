"""radius by torch's own functions, for devices without kernels here and for ONNX export. It tests every pair."""

import math
from typing import Any

import torch
from torch import Tensor

from .. import _checks
from .._ops.define import is_exporting_onnx
from . import fallback

_MAX_IMAGES = 10**6


class _Periodic:
    """The columns of its matrix are the images of each row of x2 in turn, in the order of their shifts."""

    def __init__(self, x1: Tensor, x2: Tensor, cell: Tensor, is_periodic: Tensor, clouds: Any, r: float) -> None:
        width = x1.shape[1]
        cell = cell.where(is_periodic.unsqueeze(-1), 0)
        vectors = cell.detach().cpu().double()
        ranks = torch.linalg.matrix_rank(vectors.nan_to_num(0, 0, 0), rtol=1e-10)
        if not vectors.isfinite().all() or (ranks < is_periodic.cpu().sum(-1)).any():
            raise ValueError(
                f"the periodic vectors {vectors.tolist()} hold one that is zero, not finite or dependent on the others"
            )
        duals = torch.linalg.pinv(vectors) * is_periodic.cpu().unsqueeze(-2)
        reach = ((r * 1.0001 * duals.norm(dim=-2)).floor() + 1).where(is_periodic.cpu(), 0.0)
        if not ((2 * reach + 1).prod(-1) <= _MAX_IMAGES).all():
            raise ValueError(
                f"the cell {vectors.tolist()} has over {_MAX_IMAGES} images of a point within reach of r={r}"
            )
        ranges = [torch.arange(-n, n + 1) for n in reach.amax(0).long().tolist()]
        self.images = torch.cartesian_prod(*ranges).view(-1, width).to(x1.device)
        self.cell, self.is_periodic = cell.to(x1.dtype)[clouds[0]], is_periodic[clouds[0]]
        duals = duals.to(x1.dtype).to(x1.device)
        self.cells1, self.cells2 = (
            (x.detach().unsqueeze(-1) * duals[cloud]).sum(1).floor().nan_to_num(0, 0, 0).long()
            for x, cloud in zip((x1, x2), clouds, strict=True)
        )

    def shifts(self, rows: Tensor, cols: Tensor, images: Tensor) -> Tensor:
        return self.cells1[rows] - self.cells2[cols] + self.images[images]

    def translations(self, rows: Tensor, shifts: Tensor) -> Tensor:
        return (shifts.unsqueeze(-1) * self.cell[rows]).sum(-2)


def _largest_within(r: float, dtype: torch.dtype) -> float:
    """A comparison would round r to the nearest float32, which may be above it."""
    if dtype == torch.float64 or r == math.inf:
        return r
    unit = 2.0 ** max(math.frexp(r)[1] - 24, -149)
    return min(r // unit * unit, torch.finfo(dtype).max)


def _with_length(values: Tensor, length: int | None, spare: float) -> Tensor:
    return (
        values if length is None else torch.cat((values, values.new_full((length, *values.shape[1:]), spare)))[:length]
    )


def radius(x1: Tensor, x2: Tensor, cell: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    """Takes the arguments of the op, and returns the distances in their final type."""
    ptr1, ptr2, pbc, axes, r, p, exclude_self, k, capacity, squared, form, dtype = rest
    fallback.keep_names(x1, x2, ptr1, ptr2)
    x1, x2 = fallback.checked_and_widened(x1, x2, ptr1=ptr1, ptr2=ptr2)
    if not is_exporting_onnx():
        _checks.check_radius(x1, x2, cell, ptr1, ptr2, pbc, r, p, squared)
    elif cell is not None:
        raise RuntimeError("radius with a cell cannot be exported to ONNX")
    clouds = fallback.clouds_of(x1, ptr1), fallback.clouds_of(x2, ptr2)
    i, j = (torch.arange(x.shape[0], device=x.device) for x in (x1, x2))
    lattice, images = None, i.new_zeros(1)
    if cell is not None:
        count, width = 1 if ptr1 is None else max(ptr1.shape[0] - 1, 1), x1.shape[1]
        flags = x1.new_tensor([axes >> axis & 1 for axis in range(width)]).bool() & (True if pbc is None else pbc != 0)
        lattice = _Periodic(x1, x2, cell.expand(count, -1, -1), flags.expand(count, -1), clouds, r)
        images = torch.arange(lattice.images.shape[0], device=x1.device)
    limit = _largest_within(r, x1.dtype)

    def search(part: slice) -> tuple[Tensor, ...]:
        rows, cols = i[part, None, None], j[:, None]
        allowed = clouds[0][rows] == clouds[1][cols]
        is_self = rows == cols
        if lattice is None:
            matrix = fallback.search_matrix(x1.detach()[part], x2.detach(), p, squared, form).unsqueeze(-1)
        else:
            shifts = lattice.shifts(rows, cols, images)
            vectors = (x2[cols] - x1[rows] + lattice.translations(rows, shifts)).detach()
            matrix, is_self = torch.linalg.vector_norm(vectors, dim=-1), is_self & (shifts == 0).all(-1)
            allowed = allowed & ((lattice.images == 0) | lattice.is_periodic[rows]).all(-1)
        allowed = allowed & ~is_self if exclude_self else allowed
        within = (allowed & (fallback.rounded(matrix, dtype).to(matrix.dtype) <= limit)).flatten(1)
        matrix = matrix.flatten(1)
        if k is not None:
            nearest = fallback.nearest_in(matrix, ~within, k if is_exporting_onnx() else min(k, matrix.shape[1]))[1]
            marks = nearest.new_zeros(within.shape[0], within.shape[1] + 1)
            within = marks.scatter(1, nearest + 1, torch.ones_like(nearest))[:, 1:] > 0
        row, place = within.nonzero().unbind(1)
        return i[part][row], place, matrix[row, place], within.long().sum(1)

    row_bytes = fallback.PAIR_BYTES * x2.shape[0] * (1 if lattice is None else 4 * images.shape[0])
    parts = [slice(None)] if is_exporting_onnx() else fallback.row_chunks(x1.shape[0], row_bytes)
    rows, places, distances, counts = (torch.cat(found) for found in zip(*map(search, parts), strict=True))
    cols, shifts, chosen = places, rows.new_zeros(0, 0), None
    if lattice is not None:
        cols = places // images.shape[0]
        shifts = lattice.shifts(rows, cols, places % images.shape[0])
        chosen = x2[cols] - x1[rows] + lattice.translations(rows, shifts)
    if not is_exporting_onnx():
        distances = fallback.differentiable_values(x1[rows], x2[cols], distances, p, squared, form, chosen)
    return (
        torch.stack((_with_length(rows, capacity, -1), _with_length(cols, capacity, -1))),
        fallback.rounded(_with_length(distances, capacity, math.inf), dtype),
        torch.cat((counts.new_zeros(1), counts.cumsum(0))),
        shifts if lattice is None else _with_length(shifts, capacity, 0),
    )
