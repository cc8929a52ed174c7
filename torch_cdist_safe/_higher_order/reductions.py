"""Derivatives of every order of the reductions, in float64 and a block of pairs at a time.

Let L be the sum of grad_output times a reduction's result. It is a function of five arguments: x1, x2, the scale, v and
grad_output. Its gradient by the last is forward, and by the others backward. Every further derivative is that gradient
differentiated along some directions, which is the formula of backward evaluated on jets.

Terms have the shape (..., channels, M, N), where the channels are the features or the columns of v.
"""

import functools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .. import _checks
from .._native import allocate, computing_type
from . import profiles
from .blocks import Block, block_of, blocks
from .jets import Jet
from .term_sums import max_elements

X1, X2, SCALE, V, GRAD_OUTPUT = range(5)
_LIVE_JETS = 24  # the most that a block holds at once, with the temporaries of one operation


def _spread(tensor: Tensor, argument: int) -> Tensor:
    """A view of (..., rows, channels) that broadcasts to the terms."""
    return tensor.mT.unsqueeze(-2 if argument in (X2, V) else -1)


def _cuts(size: int, step: int) -> list[slice]:
    return [cut for (cut,) in blocks((size,), step)]


class _Sweep:
    """Reads blocks of the arguments as jets, and adds the highest derivative of each term to its gradient."""

    def __init__(
        self,
        arguments: Sequence[Tensor],
        directions: Sequence[Tensor | None],
        totals: Sequence[Tensor | None],
        pairs: Sequence[int],
    ) -> None:
        self._real, self._pairs = arguments[SCALE].dtype, pairs
        self._jets = []
        for argument, (value, stacked) in enumerate(zip(arguments, directions, strict=True)):
            changes = {} if stacked is None else {1 << n: change for n, change in enumerate(stacked.unbind(-3))}
            self._jets.append(Jet({0: value, **changes}).map(functools.partial(_spread, argument=argument)))
        self._totals = [None if total is None else _spread(total, argument) for argument, total in enumerate(totals)]
        order = max(stacked.shape[-3] for stacked in directions if stacked is not None)
        self._highest = 2**order - 1

        features, values = arguments[X1].shape[-1], arguments[V].shape[-1]
        capacity = max(1, max_elements(arguments[X1].device, 8 * _LIVE_JETS * 2**order))
        step = min(max(features, values), capacity)
        self.features, self.values = _cuts(max(features, 1), step), _cuts(values, step)
        self._has_features, self._max_pairs = features > 0, capacity // step

    def row_blocks(self) -> Iterator[list[Block]]:
        """For each block of the batch and the rows, its blocks of pairs."""
        *rows, n = self._pairs
        width = min(n, max(math.isqrt(self._max_pairs), self._max_pairs // math.prod(rows)))
        for block in blocks(rows, self._max_pairs // width):
            yield [(*block, cols) for cols in _cuts(n, width)]

    def needs(self, *arguments: int) -> bool:
        return any(self._totals[argument] is not None for argument in arguments)

    def read(self, argument: int, block: Block, channels: slice = slice(None)) -> Jet:
        place = (*block[:-2], channels, *block[-2:])
        jet = self._jets[argument].map(lambda part: block_of(part, place))
        if argument in (X1, X2) and not self._has_features:
            return jet.map(lambda part: part.sum(-3, keepdim=True, dtype=torch.float64))  # one feature of zeros
        return jet.map(lambda part: part.to(torch.float64, memory_format=torch.contiguous_format))

    def differences(self, block: Block, features: slice) -> Jet:
        jet = self.read(X1, block, features) - self.read(X2, block, features)
        # Ties for the largest difference are judged in the computing type, as in backward.
        return jet.with_value(jet.value.to(self._real).double())

    def add(self, argument: int, block: Block, terms: Jet, channels: slice = slice(None), sign: int = 1) -> None:
        total, part = self._totals[argument], terms.parts.get(self._highest)
        if total is not None and part is not None:
            total = block_of(total, (*block[:-2], channels, *block[-2:]))
            shape = torch.broadcast_shapes(part.shape, total.shape)
            total.add_(part.expand(shape).sum_to_size(total.shape), alpha=sign)


def _add_kernel_terms(sweep: _Sweep, block: Block, profile: int) -> None:
    def inverse(features: slice) -> Jet:
        return sweep.read(SCALE, block, features).pow(-1)

    def scaled(features: slice) -> Jet:
        return sweep.differences(block, features) * inverse(features)

    def products(values: slice) -> Jet:
        return sweep.read(GRAD_OUTPUT, block, values) * sweep.read(V, block, values)

    squares = profiles.feature_sum(lambda features: (s := scaled(features)) * s, sweep.features)
    for own, other in ((V, GRAD_OUTPUT), (GRAD_OUTPUT, V)):
        if sweep.needs(own):
            kernel = profiles.kernel_derivative(profile, squares, 0)
            for values in sweep.values:
                sweep.add(own, block, kernel * sweep.read(other, block, values), values)
    if not sweep.needs(X1, X2, SCALE):
        return
    weights = profiles.kernel_derivative(profile, squares, 1) * profiles.feature_sum(products, sweep.values) * 2
    for features in sweep.features:
        s = scaled(features)
        terms = weights * s * inverse(features)
        sweep.add(X1, block, terms, features)
        sweep.add(X2, block, terms, features, sign=-1)
        if sweep.needs(SCALE):
            sweep.add(SCALE, block, terms * s, features, sign=-1)


def _add_logsumexp_terms(sweep: _Sweep, row_block: list[Block], p: float, squared: bool) -> None:
    """The rows' sums are computed again here, since a large scale would amplify any rounding in those of forward."""
    scale, grad_output = sweep.read(SCALE, row_block[0]), sweep.read(GRAD_OUTPUT, row_block[0])
    reference = grad_output.value.new_full((), torch.finfo(torch.float64).min)
    sums = Jet({})
    for block in row_block:
        distances, _ = profiles.norm(functools.partial(sweep.differences, block), sweep.features, p, squared)
        exponents = sweep.read(V, block) - scale * distances
        earlier, reference = reference, torch.maximum(reference, exponents.value.amax(-1, keepdim=True))
        terms = exponents.with_value(exponents.value - reference).exp()
        sums = sums * (earlier - reference).exp() + terms.map(lambda part: part.sum(-1, keepdim=True))
    is_empty = sums.value == 0
    sums = sums.with_value(sums.value.masked_fill(is_empty, 1))
    sweep.add(GRAD_OUTPUT, row_block[0], sums.log())  # the reference is a constant, so it adds no derivative
    if not sweep.needs(X1, X2, SCALE, V):
        return

    grad_output, inverse = grad_output.map(lambda part: torch.where(is_empty, 0, part)), sums.pow(-1)
    for block in row_block:
        distances, slopes = profiles.norm(functools.partial(sweep.differences, block), sweep.features, p, squared)
        exponents = sweep.read(V, block) - scale * distances
        weights = exponents.with_value(exponents.value - reference).exp() * inverse * grad_output
        sweep.add(V, block, weights)
        if sweep.needs(SCALE):
            sweep.add(SCALE, block, weights * distances, sign=-1)
        for features in sweep.features if sweep.needs(X1, X2) else ():
            terms = weights * scale * slopes(features)
            sweep.add(X1, block, terms, features, sign=-1)
            sweep.add(X2, block, terms, features)


def _check_derivative(arguments: Sequence[Tensor], directions: Sequence[Tensor | None], pairs: Sequence[int]) -> None:
    shape, given = (*pairs[:-1], arguments[V].shape[-1]), tuple(arguments[GRAD_OUTPUT].shape)
    if given != shape:
        raise RuntimeError(f"the gradient of the result must have shape {shape}, but has {given}")
    stacks = [(x, stacked) for x, stacked in zip(arguments, directions, strict=True) if stacked is not None]
    order = stacks[0][1].shape[-3] if stacks and stacks[0][1].dim() > 2 else 0
    if order == 0 or any(stacked.shape != (*x.shape[:-2], order, *x.shape[-2:]) for x, stacked in stacks):
        shapes = [tuple(stacked.shape) for _, stacked in stacks]
        raise RuntimeError(f"the directions must be equally long stacks of their arguments, but have shapes {shapes}")


def gradients(
    arguments: Sequence[Tensor],
    directions: Sequence[Tensor | None],
    profile: int,
    p: float,
    squared: bool,
    needs: Sequence[bool],
) -> tuple[Tensor, ...]:
    """The five gradients of L, differentiated along the directions. One that is not needed comes back empty."""
    x1, x2, scale, v, _ = arguments
    pairs = _checks.reduction_pairs(x1, x2, scale, v, is_kernel=profile != profiles.EXPONENTIAL)
    _check_derivative(arguments, directions, pairs)
    wanted = zip(arguments, needs, strict=True)
    totals = [allocate(x1, x.shape if need else (0,), torch.float64).zero_() for x, need in wanted]
    if math.prod(pairs) * v.shape[-1] > 0:
        sweep = _Sweep(arguments, directions, [total if total.numel() else None for total in totals], pairs)
        for row_block in sweep.row_blocks():
            if profile == profiles.EXPONENTIAL:
                _add_logsumexp_terms(sweep, row_block, p, squared)
            else:
                for block in row_block:
                    _add_kernel_terms(sweep, block, profile)
    real = computing_type(x1.dtype)
    return tuple(total if total.dtype == real else allocate(x1, total.shape, real).copy_(total) for total in totals)
