"""The public cdist_chunks."""

import math
import numbers
from collections.abc import Callable, Iterator
from typing import SupportsFloat

import torch
from torch import Tensor

from .. import _checks
from .._native import computing_type
from . import arguments, metrics
from .pairwise import cdist
from .reused_rows import ReusedRows, can_reuse, may_pack
from .transfer import moved

_WHOLE_TILES = 128


class Chunks:
    """What `cdist_chunks` returns. It can be iterated more than once, and computes each block when it is asked for."""

    def __init__(
        self,
        x1: Tensor,
        x2: Tensor,
        distances_to: Callable[[Tensor], Callable[[Tensor], Tensor]],
        rows: int,
        device: torch.device | None,
    ) -> None:
        self._x1, self._x2, self._distances_to, self._device = x1, x2, distances_to, device
        self._starts = range(0, x1.shape[-2], rows)

    def __len__(self) -> int:
        return len(self._starts)

    def __iter__(self) -> Iterator[tuple[slice, Tensor]]:
        distances = self._distances_to(moved(self._x2, self._device))
        for start in self._starts:
            rows = slice(start, min(start + self._starts.step, self._starts.stop))
            yield rows, distances(moved(self._x1[..., rows, :], self._device))


def _matrix_shape(x1: Tensor, x2: Tensor, device: torch.device | None) -> tuple[int, ...]:
    """Checks the inputs as they will be once they are moved, and cast by autocast."""
    if device is None and x1.device != x2.device:
        return _checks.distance_shape(x1, x2)
    device_type = (device or x1.device).type
    casts = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    x1, x2 = (
        torch.empty(x.shape, dtype=computing_type(x.dtype) if casts else x.dtype, device="meta") for x in (x1, x2)
    )
    return _checks.distance_shape(x1, x2)


def cdist_chunks(
    x1: Tensor,
    x2: Tensor,
    p: SupportsFloat = 2.0,
    compute_mode: str = arguments.DEFAULT_MODE,
    *,
    squared: bool = False,
    max_bytes: int = 2**30,
    device: torch.device | str | int | None = None,
    metric: str | None = None,
) -> Chunks:
    """Computes `cdist(x1, x2)` a few rows at a time, for a matrix that is too large to hold.

    Each block is differentiable. To hold only one at a time, run backward inside the loop. If an input comes from a
    network, pass `leaf = x.detach().requires_grad_()` instead, and call `x.backward(leaf.grad)` after the loop.

    Args:
        x1, x2, p, compute_mode, squared, metric: as in `cdist`.
        max_bytes: the largest size of a block, unless one row is larger.
        device: where to compute and leave the blocks. x2 is moved there once, and x1 a chunk at a time.

    Returns:
        An iterable with a `len()`, of pairs `(rows, block)`: a slice, and `cdist(x1[..., rows, :], x2)`.
    """
    arguments.check_tensor("x1", x1)
    arguments.check_tensor("x2", x2)
    arguments.allows_mm(compute_mode)
    chosen = metrics.chosen(metric, p, squared)
    _checks.check_metric(chosen.p, chosen.squared)
    if isinstance(max_bytes, bool) or not isinstance(max_bytes, numbers.Real):
        raise TypeError(f"max_bytes must be a number, but is {max_bytes!r}")
    if not max_bytes > 0:
        raise ValueError(f"max_bytes must be positive, but is {max_bytes}")
    device = None if device is None else torch.device(device)
    *batch, m, n = _matrix_shape(x1, x2, device)

    # Half types count as float32, which is what a block is if it is asked for under autocast.
    row_bytes = math.prod(batch) * n * computing_type(x1.dtype).itemsize
    rows = max(1, m if m * row_bytes <= max_bytes else int(max_bytes // row_bytes))
    if _WHOLE_TILES < rows < m:
        rows -= rows % _WHOLE_TILES

    def distances_to(b: Tensor) -> Callable[[Tensor], Tensor]:
        packs = x1.dim() == 2 and may_pack(b, rows, chosen, compute_mode)
        if rows < m and can_reuse(x1, b, chosen, packs):
            return ReusedRows(b, chosen, compute_mode, packs).distances_from
        return lambda a: cdist(a, b, p, compute_mode, squared=squared, metric=metric)

    return Chunks(x1, x2, distances_to, rows, device)
