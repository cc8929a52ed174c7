"""The first-order jvp for p=2 and float32, as a float64 GEMM.

    (x - y) . (a - b) = -[x, a, x . a, -1] . [b, y, -1, y . b]

float64 holds each product of two float32 numbers, and no TF32 flag applies to it. The error is a few times
2^-53 (|x| + |y|) (|a| + |b|), after centring, so neighbouring float32 numbers are still told apart. Only rows that
agree in all their large coordinates, and differ in tiny ones, can be too close for it.
"""

import math

import torch
from torch import Tensor

from .._native import allocate, limits_in_force
from . import condensed, term_sums
from .blocks import Block, block_of, blocks
from .terms import Terms

_MIN_FEATURES = 4
_MIN_SIDE = 8
_WHOLE_TILES = 128
_PAIR_BYTES = 32
_FEATURE_BYTES = 32

# Distances, relative to a row's norm.
_ACCURATE_ABOVE = 2.0**-32
_NOISE_BELOW = 2.0**-48


def _block_sizes(terms: Terms) -> tuple[int, int, int]:
    """Matrices, rows and columns in a block, or zeros. Half of the workspace is for pairs, and half for operands."""
    *_, m, n = terms.square_shape
    width, half = terms.x1.shape[-1] + 1, limits_in_force().workspace_bytes // 2
    max_pairs = half // (_PAIR_BYTES + (condensed.INDEX_BYTES if terms.condensed else 0))
    if terms.x1.is_cuda:
        max_pairs = int(min(max_pairs, term_sums.float64_operations(terms.x1.device) / (2 * width)))
    max_rows = half // (_FEATURE_BYTES * width)
    side = min(math.isqrt(max_pairs), max_rows // 2)
    if min(m, n, side) < _MIN_SIDE:
        return 0, 0, 0
    if side > _WHOLE_TILES:
        side -= side % _WHOLE_TILES
    rows = min(m, max_pairs // min(n, side), max_rows - min(n, side)) if n < side else min(m, side)
    cols = min(n, max_pairs // rows, max_rows - rows) if m < side else min(n, side)
    return min(max_pairs // (rows * cols), max_rows // (rows + cols)), rows, cols


def _centred(pair: tuple[Tensor, Tensor], batch: Block) -> tuple[Tensor, Tensor, Tensor]:
    """Returns these matrices of each side, and their centre.

    The centre is the point of their bounding box nearest the origin. Unlike a mean, it makes no coordinate larger.
    """
    first, second = (block_of(x, (*batch, slice(None), slice(None))) for x in pair)
    low = torch.minimum(first.amin(-2, keepdim=True), second.amin(-2, keepdim=True))
    high = torch.maximum(first.amax(-2, keepdim=True), second.amax(-2, keepdim=True))
    return first, second, low.clamp_(min=0).add_(high.clamp_(max=0)).nan_to_num_(0, 0, 0).double()


def _operand(first: Tensor, second: Tensor, centres: tuple[Tensor, Tensor], dot_at: int) -> Tensor:
    """Rows of [first, second, -1, -1] in float64, with first . second in place of one -1."""
    rows, width = first.shape[-2:]
    operand = allocate(first, (*centres[0].shape[:-2], rows, 2 * width + 2), torch.float64)
    left, right, tail = operand.split((width, width, 2), -1)
    torch.sub(first, centres[0], out=left)
    torch.sub(second, centres[1], out=right)
    tail.fill_(-1)[..., dot_at] = (left * right).sum(-1)
    return operand


def _finalize(terms: Terms, out: Tensor, block: Block, sums: Tensor, row_norms: Tensor) -> bool:
    values = allocate(out, sums.shape) if terms.condensed else out[block]
    if terms.distances is None:
        torch.mul(sums, 2, out=values)
    else:
        distances = terms.read(terms.distances, block)
        # This check would synchronise a GPU, so there pairs below the rounding error count as equal points.
        if out.is_cpu and ((distances > 0) & (distances < (row_norms * _ACCURATE_ABOVE).float())).any():
            return False
        torch.div(sums, distances, out=values).masked_fill_(distances <= (row_norms * _NOISE_BELOW).float(), 0)
    if terms.condensed:
        condensed.write(out, terms.x1.shape[-2], block, values)
    return True


def try_jvp(terms: Terms, out: Tensor) -> bool:
    """Fills `out` and returns True, unless the direct formula must do it or would be as fast."""
    *batch_shape, m, n = shape = terms.square_shape
    width = terms.x1.shape[-1]
    applies = terms.p == 2 and terms.allow_mm and len(terms.directions) == 1 and out.dtype == torch.float32
    if not applies or width < _MIN_FEATURES or math.prod(shape) * width <= term_sums.capacity(terms):
        return False
    matrices, max_rows, max_cols = _block_sizes(terms)
    if not matrices:
        return False
    for batch in blocks(batch_shape, matrices):
        x, y, centre = _centred(terms.points, batch)
        a, b, direction_centre = _centred(terms.directions[0], batch)
        for (rows,) in blocks((m,), max_rows):
            left = _operand(x[..., rows, :], a[..., rows, :], (centre, direction_centre), dot_at=0).neg_()
            row_norms = torch.linalg.vector_norm(left[..., :width], dim=-1, keepdim=True)
            for (cols,) in blocks((n,), max_cols):
                block = (*batch, rows, cols)
                if terms.condensed and not condensed.holds_any(block):
                    continue
                right = _operand(b[..., cols, :], y[..., cols, :], (direction_centre, centre), dot_at=1)
                if not _finalize(terms, out, block, left @ right.mT, row_norms):
                    return False
                del right
            del left
    return True
