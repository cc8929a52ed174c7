"""Reads and writes rectangular blocks of the symmetric matrix that pdist stores as its pairs i < j."""

import torch
from torch import Tensor

from .blocks import Block

INDEX_BYTES = 48  # the most scratch that one pair of a block takes here


def _position(low: Tensor, high: Tensor, rows: int) -> Tensor:
    return low * (2 * rows - 3 - low) // 2 - 1 + high


def read(pairs: Tensor, rows: int, block: Block) -> Tensor:
    """A copy of the block, with 0 on the matrix's diagonal."""
    *batch, down, across = block
    i = torch.arange(down.start, down.stop, device=pairs.device)[:, None]
    j = torch.arange(across.start, across.stop, device=pairs.device)
    positions = torch.where(i < j, _position(i, j, rows), _position(j, i, rows))
    return pairs[tuple(batch)][..., positions].masked_fill_(i == j, 0)


def holds_any(block: Block) -> bool:
    return block[-2].start < block[-1].stop - 1


def write(pairs: Tensor, rows: int, block: Block, values: Tensor) -> None:
    """Stores the part of the block that lies above the matrix's diagonal."""
    *batch, down, across = block
    height, width = values.shape[-2:]
    i, j = torch.triu_indices(height, width, max(down.start - across.start + 1, -height), device=pairs.device)
    kept = values[..., i, j]
    pairs[tuple(batch)][..., _position(i.add_(down.start), j.add_(across.start), rows)] = kept
