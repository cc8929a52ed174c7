"""Backward without saved distances: computes them again in the computing type, a block of workspace at a time."""

import functools
import math
from collections.abc import Callable

from torch import Tensor

from . import _checks, _condensed, _native
from ._blocks import Block, block_of, blocks
from ._limits import Limits
from ._native import Options, allocate

_ROWS_WORTH_A_LAUNCH = 4096


def _backward_of_block(
    x1: Tensor,
    x2: Tensor,
    upstream: Tensor,
    gradients: tuple[Tensor | None, Tensor | None],
    features: slice,
    options: Options,
    limits: Limits,
) -> None:
    distances = allocate(x1, upstream.shape)
    _native.forward(x1, x2, distances, options, limits)
    _native.backward(x1[..., features], x2[..., features], upstream, distances, gradients, options, limits)


def _pull_in_blocks(
    own: Tensor,
    other: Tensor,
    read_upstream: Callable[[Block], Tensor],
    gradient: Tensor,
    capacity: int,
    options: Options,
    limits: Limits,
) -> None:
    """Fills the gradient of `own`. Half of `capacity` holds distances; the rest, a block's sum and its next term."""
    batch = _checks.broadcast_batch(own, other)
    own_shape = (1,) * (len(batch) + 2 - own.dim()) + tuple(own.shape)
    walk = [size if owned == 1 else 1 for size, owned in zip(batch, own_shape, strict=False)] + [other.shape[-2]]
    rows = max(_ROWS_WORTH_A_LAUNCH, capacity // 2 // math.prod(walk))
    for owned in blocks(own_shape, min(capacity // 4, rows * own_shape[-1])):
        destination = block_of(gradient, owned)
        total, term = allocate(own, destination.shape).zero_(), allocate(own, destination.shape)
        *owned_batch, owned_rows, features = owned
        for *walked_batch, cols in blocks(walk, capacity // 2 // math.prod(destination.shape[:-1])):
            cuts = [a if size > 1 else b for a, b, size in zip(walked_batch, owned_batch, walk, strict=False)]
            x1 = block_of(own, (*cuts, owned_rows, slice(None)))
            x2 = block_of(other, (*cuts, cols, slice(None)))
            block = (*cuts, owned_rows, cols)
            _backward_of_block(x1, x2, read_upstream(block), (term, None), features, options, limits)
            total += term
        destination.copy_(total)
        del total, term


def keeps_full_precision(x1: Tensor, x2: Tensor, upstream: Tensor, limits: Limits) -> bool:
    """Whether a row's gradient is added up from so few blocks that their rounding does not matter in float32."""
    longest_walk = upstream.numel() // min(math.prod(x1.shape[:-1]), math.prod(x2.shape[:-1]))
    distances_in_block = limits.workspace_bytes // 4 // x1.element_size()
    return longest_walk * _ROWS_WORTH_A_LAUNCH <= 16 * distances_in_block


def backward(
    x1: Tensor,
    x2: Tensor,
    upstream: Tensor,
    gradients: tuple[Tensor | None, Tensor | None],
    options: Options,
    limits: Limits,
) -> None:
    limits = limits._replace(workspace_bytes=limits.workspace_bytes // 2)
    capacity = limits.workspace_bytes // x1.element_size()
    if upstream.numel() <= capacity:
        _backward_of_block(x1, x2, upstream, gradients, slice(None), options, limits)
        return
    grad1, grad2 = gradients
    if grad1 is not None and options.condensed:
        read = functools.partial(_condensed.read, upstream, x1.shape[-2])
        capacity = limits.workspace_bytes // (x1.element_size() + _condensed.INDEX_BYTES // 2)
        _pull_in_blocks(x1, x2, read, grad1, capacity, options._replace(condensed=False), limits)
    elif grad1 is not None:
        _pull_in_blocks(x1, x2, upstream.__getitem__, grad1, capacity, options, limits)
    if grad2 is not None:
        _pull_in_blocks(x2, x1, upstream.mT.__getitem__, grad2, capacity, options, limits)
