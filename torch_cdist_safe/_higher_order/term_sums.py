"""Jvps and vjps of any order by the direct formula, a block of workspace at a time."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from .._native import C, limits_in_force
from . import condensed
from .blocks import Block, block_of, blocks
from .terms import Terms

_CACHED_TERMS = 2**18  # larger blocks would not fit a CPU's cache
_OPERATIONS_PER_TERM = 256  # of the slowest step, a power
_ADJACENT_FEATURES = 1024
_ASSUMED_LANES = 16  # a quarter of the smallest SM, since torch's kernels need not reach the peak
SORT_BYTES = 64  # the most scratch that sorting takes for one edge


def float64_operations(gpu: torch.device) -> float:
    """How many float64 operations one of torch's own kernels may be given, to end within launch_ms."""
    properties = C.device_properties(gpu.index)
    lanes = torch.cuda.get_device_properties(gpu).multi_processor_count * _ASSUMED_LANES
    return limits_in_force().launch_ms * 1e6 * properties.clock_ghz * lanes / properties.float64_slowdown


def max_elements(device: torch.device, element_bytes: int) -> int:
    """How many elements, with this much scratch each, torch's own kernels may be given at once."""
    maximum = _CACHED_TERMS if device.type == "cpu" else float64_operations(device) / _OPERATIONS_PER_TERM
    return int(min(maximum, limits_in_force().workspace_bytes // element_bytes))


def capacity(terms: Terms) -> int:
    """The most terms in a block. Each may need a few temporaries and a float64 total."""
    index_bytes = condensed.INDEX_BYTES if terms.condensed else 0 if terms.indices is None else SORT_BYTES
    term_bytes = 4 * terms.x1.element_size() + 16 + index_bytes
    return max_elements(terms.x1.device, term_bytes)


def _powers(terms: Terms, order: int, block: Block) -> tuple[Tensor, Tensor | None]:
    """The power of u in each term, and where the term is 0 whatever its other factors are."""
    t = terms.differences(terms.points, block)
    power, is_odd = terms.p - order, order % 2 == 1
    if power == 0 and not is_odd:
        return t.fill_(2 if terms.squared else 1), None
    vanishes = t == 0
    if terms.squared:
        return t.mul_(2), vanishes
    if power == 0:
        return t.sign_(), vanishes
    assert terms.distances is not None
    distances = terms.read(terms.distances, block[:-1]).unsqueeze(-1)
    if power == math.inf:
        vanishes |= t.abs() != distances
        return t.sign_(), vanishes
    if power == 1 and is_odd:
        return t.div_(distances), vanishes
    if abs(power) < 1:
        # A small power brings a quotient that has underflowed back into range, so the power comes first. Half of it
        # keeps each side in range too.
        sizes = t.abs().pow_(power / 2).div_(distances.pow(power / 2)).square_()
    else:
        sizes = t.abs().div_(distances).pow_(power)
    return sizes.copysign_(t) if is_odd else sizes, vanishes


def evaluator(terms: Terms, weights: Tensor | None) -> Callable[[Block], Tensor]:
    directions = terms.directions
    order = len(directions) + (weights is not None)

    def evaluate(block: Block) -> Tensor:
        values, vanishes = _powers(terms, order, block)
        for direction in directions:
            values *= terms.differences(direction, block)
        if weights is not None:
            values *= terms.read(weights, block[:-1]).unsqueeze(-1)
        if terms.indices is not None:
            values.masked_fill_(terms.indices[block[:-1]].unsqueeze(-1) < 0, 0)
        return values if vanishes is None else values.masked_fill_(vanishes, 0)

    return evaluate


def _sums(
    evaluate: Callable[[Block], Tensor],
    sizes: Sequence[int],
    kept: Sequence[int],
    max_terms: int,
    wanted: Callable[[Block], bool] = lambda block: True,
) -> Iterator[tuple[Block, Tensor]]:
    """Sums terms of shape `sizes` down to the shape `kept`, and yields the result in blocks."""
    reduced_sizes = [size if keep == 1 else 1 for size, keep in zip(sizes, kept, strict=True)]
    summed = [dim for dim, keep in enumerate(kept) if keep == 1]
    steps = min(math.prod(reduced_sizes), max(1, max_terms // min(kept[-1], _ADJACENT_FEATURES)))
    for owned in filter(wanted, blocks(kept, max_terms // steps)):
        total = None
        for reduced in blocks(reduced_sizes, steps):
            block = tuple(a if keep == 1 else b for a, b, keep in zip(reduced, owned, kept, strict=True))
            part = evaluate(block).sum(summed, keepdim=True)
            total = part if total is None else total.double().add_(part)
        assert total is not None
        yield owned, total


def jvp(terms: Terms, out: Tensor) -> None:
    shape, features = terms.square_shape, terms.x1.shape[-1]

    def is_stored(block: Block) -> bool:
        return not terms.condensed or condensed.holds_any(block[:-1])

    for block, total in _sums(evaluator(terms, None), (*shape, features), (*shape, 1), capacity(terms), is_stored):
        if terms.condensed:
            condensed.write(out, shape[-1], block[:-1], total.squeeze(-1).to(out.dtype))
        else:
            out[block[:-1]] = total.squeeze(-1)


def vjp(terms: Terms, weights: Tensor, gradients: tuple[Tensor | None, Tensor | None]) -> None:
    sizes = (*terms.square_shape, terms.x1.shape[-1])
    for gradient, summed, sign in zip(gradients, (-2, -3), (1, -1), strict=True):
        if gradient is not None:
            spread = block_of(gradient.unsqueeze(summed), (slice(None),) * len(sizes))
            for block, total in _sums(evaluator(terms, weights), sizes, spread.shape, capacity(terms)):
                spread[block] = total.mul_(sign)
