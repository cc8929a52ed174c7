"""The search for more neighbours than the native one holds: blocks of the matrix, merged into lists by torch's top-k.

Candidates are compared by rank, the bits of a distance as an integer. That puts NaN above inf, and leaves room above
NaN for a pair that is no candidate.
"""

import math

import torch
from torch import Tensor

from . import _native, _term_sums
from ._blocks import Block, block_of, blocks
from ._limits import Limits
from ._native import Lengths, Options, SearchOptions, allocate

_RANK_TYPES = {torch.float32: torch.int32, torch.float64: torch.int64}
_CANDIDATE_BYTES = 64  # the most scratch that one takes, that of top-k and sort included
_LEAST_ROWS = 32  # with fewer in a block, reading x2 takes longer than the arithmetic

Lists = tuple[Tensor, Tensor]  # ranks and indices


def _absent(ranks: Tensor) -> int:
    return torch.iinfo(ranks.dtype).max


def _merged(lists: Lists, ranks: Tensor, first_col: int) -> Lists:
    """The nearest of the lists and of a later block of columns. They are not sorted, but equal ranks are in order."""
    count = lists[0].shape[-1]
    ranks = torch.cat((lists[0], ranks), -1)
    width = ranks.shape[-1]
    farthest = ranks.topk(count, largest=False, sorted=False).values.amax(-1, keepdim=True)
    # top-k breaks ties as it likes, so it is asked again with keys that have none.
    keys = (ranks - farthest).sign_().int().mul_(width).add_(torch.arange(width, device=ranks.device))
    places = keys.topk(count, largest=False).indices
    kept = lists[1].gather(-1, places.clamp(max=count - 1))
    return ranks.gather(-1, places), kept.where(places < count, places + (first_col - count))


def _block_ranks(x1: Tensor, x2: Tensor, shape: tuple[int, ...], options: SearchOptions, limits: Limits) -> Tensor:
    distances = allocate(x1, (*shape, x2.shape[-2]))
    _native.forward(x1, x2, distances, Options(options.p, False, options.squared), limits)
    return distances.masked_fill_(distances.isnan(), math.nan).view(_RANK_TYPES[x1.dtype])  # so that all NaN tie


def _next_neighbours(
    x1: Tensor,
    x2: Tensor,
    lengths: Lengths,
    block: Block,
    count: int,
    after: Lists | None,
    step: int,
    options: SearchOptions,
    limits: Limits,
) -> Lists:
    """For a block of (..., M), the sorted lists of the `count` neighbours that follow the neighbour `after`."""
    *batch, rows = block
    shape, n = tuple(cut.stop - cut.start for cut in block), x2.shape[-2]
    x1, x2 = block_of(x1, (*block, slice(None))), block_of(x2, (*batch, slice(None), slice(None)))
    length1, length2 = (None if side is None else side[(*batch, None, None)] for side in lengths)
    i = torch.arange(rows.start, rows.stop, device=x1.device)[:, None]
    ranks = allocate(x1, (*shape, count), _RANK_TYPES[x1.dtype])
    absent = _absent(ranks)
    lists = ranks.fill_(absent), allocate(x1, (*shape, count), torch.int64).fill_(-1)
    for start in range(0, n, step):
        # The last block reaches back. Another shape could get another kernel, and equal rows would then not tie.
        stop = min(start + step, n)
        ranks = _block_ranks(x1, x2[..., stop - step : stop, :], shape, options, limits)[..., start - stop :]
        j = torch.arange(start, stop, device=x1.device)
        if options.exclude_self:
            ranks.masked_fill_(i == j, absent)
        if length2 is not None:
            ranks.masked_fill_(j >= length2, absent)
        if after is not None:
            ranks.masked_fill_((ranks < after[0]) | (ranks == after[0]) & (j <= after[1]), absent)
        lists = _merged(lists, ranks, start)
    ranks, order = lists[0].sort(stable=True)
    if length1 is not None:
        ranks.masked_fill_(i >= length1, absent)
    return ranks, lists[1].gather(-1, order)


def search(
    x1: Tensor, x2: Tensor, lengths: Lengths, distances: Tensor, indices: Tensor, options: SearchOptions, limits: Limits
) -> None:
    """As _native.search."""
    *shape, k = indices.shape
    n = x2.shape[-2]
    found = min(k, n)
    distances[..., found:], indices[..., found:] = math.inf, -1
    if n == 0:
        return
    limits = limits._replace(workspace_bytes=limits.workspace_bytes // 2)
    capacity = _term_sums.most_elements(x1.device, 2 * _CANDIDATE_BYTES)
    most_slots = min(found, capacity // 4)
    most_cols = max(2 * most_slots, capacity // min(shape[-1], _LEAST_ROWS) - 2 * most_slots)
    step = math.ceil(n / math.ceil(n / most_cols))
    for block in blocks(shape, capacity // (2 * most_slots + step)):
        after = None
        for (slots,) in blocks((found,), most_slots):
            count = slots.stop - slots.start
            ranks, chosen = _next_neighbours(x1, x2, lengths, block, count, after, step, options, limits)
            after = ranks[..., -1:].clone(), chosen[..., -1:].clone()
            empty = ranks == _absent(ranks)
            distances[(*block, slots)] = ranks.view(x1.dtype).masked_fill_(empty, math.inf)
            indices[(*block, slots)] = chosen.masked_fill_(empty, -1)
            del ranks, chosen, empty
