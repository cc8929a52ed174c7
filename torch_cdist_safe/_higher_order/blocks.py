"""Cuts an index space into blocks of bounded size."""

import itertools
from collections.abc import Iterator, Sequence

from torch import Tensor

Block = tuple[slice, ...]


def blocks(sizes: Sequence[int], capacity: int) -> Iterator[Block]:
    """Covers `sizes` with blocks of at most `capacity` elements, keeping the last dimensions whole where it can."""
    cuts: list[list[slice]] = []
    for size in reversed(sizes):
        extent = max(1, min(size, capacity))
        capacity //= extent
        cuts.insert(0, [slice(start, min(start + extent, size)) for start in range(0, size, extent)])
    return itertools.product(*cuts)


def block_of(tensor: Tensor, block: Block) -> Tensor:
    """The part of `tensor` that broadcasts to this block. The result has the block's rank."""
    tensor = tensor[(None,) * (len(block) - tensor.dim())]
    return tensor[tuple(slice(None) if size == 1 else cut for size, cut in zip(tensor.shape, block, strict=True))]
