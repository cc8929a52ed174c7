"""The part of a higher-order vjp that goes to the neighbours of a search. Any number of edges may meet in a row.

Atomic additions would come in no fixed order, and one running sum would lose the error bound. So the terms of a block
are sorted by row and added pairwise.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .._native import allocate, limits_in_force
from . import term_sums
from .blocks import Block, block_of, blocks
from .terms import Terms

# How often a row of the gradient may be rounded to its own dtype before a float64 total must be used instead.
_MAX_ROUNDINGS = {torch.float64: math.inf, torch.float32: 32}


def _subtract_rows(total: Tensor, rows: Tensor, values: Tensor, max_repeats: int) -> None:
    """total[rows[i]] -= values[i] for each i. Row -1 is skipped. Only it may repeat more than `max_repeats` times."""
    rows, order = rows.sort(stable=True)
    sums = values.index_select(0, order).masked_fill_(rows[:, None] < 0, 0)
    del order, values
    reach = 1
    while reach < max_repeats:
        sums[reach:] += sums[:-reach].where((rows[reach:] == rows[:-reach])[:, None], 0)
        reach *= 2
    # The last entry of a run now holds its sum. All of the run store the same value, so their order does not matter.
    rows.clamp_(min=0)
    sums = sums.index_select(0, torch.searchsorted(rows, rows, right=True).sub_(1))
    total[rows] = total.index_select(0, rows).sub_(sums)


def _blocks_within(region: Sequence[slice], capacity: int) -> Iterator[Block]:
    for block in blocks([cut.stop - cut.start for cut in region], capacity):
        yield tuple(slice(a.start + b.start, a.start + b.stop) for a, b in zip(region, block, strict=True))


def _subtract_part(terms: Terms, weights: Tensor, total: Tensor, region: Block, first_row: int, capacity: int) -> None:
    """The terms in `region` of (..., M, k, D). `total` is the contiguous part of the gradient that they go to."""
    assert terms.indices is not None
    *batch, count, width = total.shape
    evaluate = term_sums.evaluator(terms, weights)
    starts = torch.arange(0, math.prod(batch) * count, count, device=total.device).view(*batch, 1, 1)
    for block in _blocks_within(region, capacity):
        *local_batch, _, _, features = (
            slice(b.start - a.start, b.stop - a.start) for a, b in zip(region, block, strict=True)
        )
        rows = terms.indices[block[:-1]] - first_row
        matrices = block_of(starts, (*local_batch, slice(None), slice(None)))
        rows = (rows + matrices).masked_fill_((rows < 0) | (rows >= count), -1)
        max_in_degree = math.prod(rows.shape[:-1]) // matrices.numel()
        columns = total.view(-1, width)[:, features]
        _subtract_rows(columns, rows.flatten(), evaluate(block).flatten(0, -2), max_in_degree)


def subtract(terms: Terms, weights: Tensor, gradient: Tensor) -> None:
    """Subtracts each weighted term from its row of the gradient of x2."""
    sizes = (*terms.square_shape, gradient.shape[-1])
    gradient = block_of(gradient, (slice(None),) * (len(sizes) - 1))
    *batch, count, width = gradient.shape
    capacity, whole = term_sums.capacity(terms) // 2, tuple(slice(0, size) for size in sizes)
    dims = zip(sizes, next(blocks(sizes, capacity)), (*batch, 1, 1), strict=False)
    roundings = math.prod(math.ceil(size / cut.stop) for size, cut, kept in dims if kept == 1)
    max_totals = limits_in_force().workspace_bytes // 2 // 16  # each may be a matrix, with an int64 start
    if roundings <= _MAX_ROUNDINGS[gradient.dtype] and math.prod(batch) <= max_totals:
        _subtract_part(terms, weights, gradient, whole, 0, capacity)
        return
    # Rows are cut last, since each cut of them must visit all the edges again.
    for *matrices, features, rows in blocks((*batch, width, count), max_totals):
        part = gradient[(*matrices, rows, features)]
        total = allocate(part, part.shape, torch.float64).copy_(part)
        cuts = (every if kept == 1 else own for own, every, kept in zip(matrices, whole, batch, strict=False))
        _subtract_part(terms, weights, total, (*cuts, *whole[-3:-1], features), rows.start, capacity)
        part.copy_(total)
        del total
