"""Backward of a search on the CUDA kernel. A chosen row finds its pairs by reading all indices, or from a sort."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from . import _limits, _native
from ._limits import Limits
from ._term_sums import SORT_BYTES

# Without a sort, the kernel reads all indices once for every 128 numbers of the chosen side.
_READS_WORTH_A_SORT = 2**27
_MOST_READS = 2**30
# With one, the time limit cuts the sorted pairs into slices, and each slice writes all of the chosen side.
_MOST_SORTED_ROWS_PER_MS = 20_000


class Chosen(NamedTuple):
    """The pairs that the rows of one side chose. Each tensor is (whole batch..., rows, k), with any strides."""

    weights: Tensor  # in the computing type; in backward, the upstream gradient
    distances: Tensor | None  # in the computing type; None where the gradient does not read them
    indices: Tensor  # rows of the other side, distinct within a list; -1 in an empty slot


def _reads(chosen: Chosen, other: Tensor) -> int:
    return math.prod(chosen.indices.shape[-2:]) * other.numel() // 128


def _can_sort(chosen: Chosen, other: Tensor, limits: Limits) -> bool:
    scratch = SORT_BYTES * chosen.indices.numel() + 2 * 8 * math.prod(other.shape[:-2]) * (other.shape[-2] + 1)
    return scratch <= limits.workspace_bytes // 2 and other.shape[-2] <= _MOST_SORTED_ROWS_PER_MS * limits.launch_ms


def serves(chosen: Chosen | None, other: Tensor, of_other: Tensor | None) -> bool:
    if chosen is None or of_other is None:
        return True
    return _reads(chosen, other) <= _MOST_READS or _can_sort(chosen, other, _limits.in_force())


def _sorted_slots(indices: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Each matrix's slots in the order of the rows that they name, and where each row's slots start."""
    named, slots = indices.reshape(math.prod(indices.shape[:-2]), -1).sort(stable=True)
    every_row = torch.arange(rows + 1, device=indices.device).expand(len(named), -1)
    return slots.contiguous(), torch.searchsorted(named.contiguous(), every_row.contiguous())


def _pull(
    own: Tensor,
    other: Tensor,
    chosen: Chosen,
    gradients: tuple[Tensor | None, Tensor | None],
    metric: tuple[float, bool],
    adds_to_own: bool = False,
) -> None:
    limits = _limits.in_force()
    sorts = (
        gradients[1] is not None and _reads(chosen, other) > _READS_WORTH_A_SORT and _can_sort(chosen, other, limits)
    )
    if sorts:
        limits = limits._replace(workspace_bytes=limits.workspace_bytes // 2)
    sorting = _sorted_slots(chosen.indices, other.shape[-2]) if sorts else (None, None)
    _native.search_backward(own, other, chosen, sorting, gradients, metric, limits, adds_to_own)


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
