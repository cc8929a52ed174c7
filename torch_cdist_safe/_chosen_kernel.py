"""Backward of a search on the CUDA kernel. A chosen row finds its pairs by reading all indices, or from a sort."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from . import _limits, _native
from ._limits import Limits
from ._native import HALF_TYPES, allocate
from ._term_sums import SORT_BYTES

# Without a sort, the kernel reads all indices once for every 128 numbers of the chosen side.
_READS_WORTH_A_SORT = 2**27
_MOST_READS = 2**30
# With one, the time limit cuts the sorted pairs into slices, and each slice writes all of the chosen side.
_MOST_SORTED_ROWS_PER_MS = 20_000
_MOST_PARTS = 32  # of a sort that is too large; each rounds the gradient once more


class Chosen(NamedTuple):
    """The pairs that the rows of one side chose. Each tensor is (whole batch..., rows, k), with any strides."""

    weights: Tensor  # in the computing type; in backward, the upstream gradient
    distances: Tensor | None  # in the computing type; None where the gradient does not read them
    indices: Tensor  # rows of the other side, distinct within a list; -1 in an empty slot


def _reads(chosen: Chosen, other: Tensor) -> int:
    return math.prod(chosen.indices.shape[-2:]) * other.numel() // 128


def _rows_in_a_sort(chosen: Chosen, other: Tensor, of_other: Tensor, limits: Limits) -> int:
    """How many rows' lists to sort at a time, or 0 if sorting is out of reach. It may take half of the workspace."""
    if other.shape[-2] > _MOST_SORTED_ROWS_PER_MS * limits.launch_ms:
        return 0
    *batch, rows, k = chosen.indices.shape
    row_bytes = SORT_BYTES * math.prod(batch) * k
    room = limits.workspace_bytes // 2 - 2 * 8 * math.prod(batch) * (other.shape[-2] + 1)
    if rows * row_bytes <= room:
        return rows
    # Each part then leaves a whole gradient to add, and its lists may have to be copied.
    part = max(0, room - of_other.nbytes) // max(1, row_bytes * 5 // 4)
    return part if rows <= part * _MOST_PARTS and of_other.dtype not in HALF_TYPES else 0


def serves(chosen: Chosen | None, other: Tensor, of_other: Tensor | None) -> bool:
    if chosen is None or of_other is None:
        return True
    return _reads(chosen, other) <= _MOST_READS or _rows_in_a_sort(chosen, other, of_other, _limits.in_force()) > 0


def _sorted_slots(indices: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Each matrix's slots in the order of the rows that they name, and where each row's slots start."""
    named, slots = indices.reshape(math.prod(indices.shape[:-2]), -1).sort(stable=True)
    every_row = torch.arange(rows + 1, device=indices.device).expand(len(named), -1)
    return slots.contiguous(), torch.searchsorted(named.contiguous(), every_row.contiguous())


def _pull_on_chosen_rows(
    own: Tensor, other: Tensor, chosen: Chosen, gradient: Tensor, step: int, metric: tuple[float, bool], limits: Limits
) -> None:
    """Sorts the lists of `step` rows at a time."""
    term = allocate(gradient, gradient.shape) if step < own.shape[-2] else gradient
    for start in range(0, own.shape[-2], step):
        rows = ..., slice(start, start + step), slice(None)
        part = chosen.weights[rows], None if chosen.distances is None else chosen.distances[rows], chosen.indices[rows]
        sorting = _sorted_slots(part[2], other.shape[-2])
        _native.search_backward(own[rows], other, part, sorting, (None, term if start else gradient), metric, limits)
        if start:
            gradient += term
        del sorting


def _pull(
    own: Tensor,
    other: Tensor,
    chosen: Chosen,
    gradients: tuple[Tensor | None, Tensor | None],
    metric: tuple[float, bool],
    adds_to_own: bool = False,
) -> None:
    limits = _limits.in_force()
    of_own, of_other = gradients
    is_worth_a_sort = _reads(chosen, other) > _READS_WORTH_A_SORT
    step = _rows_in_a_sort(chosen, other, of_other, limits) if of_other is not None and is_worth_a_sort else 0
    if of_own is not None or step == 0:
        unsorted = of_own, None if step else of_other
        _native.search_backward(own, other, chosen, (None, None), unsorted, metric, limits, adds_to_own)
    if of_other is not None and step:
        limits = limits._replace(workspace_bytes=limits.workspace_bytes // 2)
        _pull_on_chosen_rows(own, other, chosen, of_other, step, metric, limits)


def backward(
    x1: Tensor,
    x2: Tensor,
    lists: tuple[Chosen, Chosen | None],
    metric: tuple[float, bool],
    gradients: tuple[Tensor | None, Tensor | None],
) -> None:
    if lists[1] is None:
        _pull(x1, x2, lists[0], gradients, metric)
        return
    # Only the side that chose can add to a gradient, so each is first written as the side that was chosen.
    grad1, grad2 = gradients
    _pull(x1, x2, lists[0], (None, grad2), metric)
    _pull(x2, x1, lists[1], (grad2, grad1), metric, adds_to_own=True)
    _pull(x1, x2, lists[0], (grad1, None), metric, adds_to_own=True)
