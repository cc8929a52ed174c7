"""The terms that every derivative of a distance is a sum of.

With t = x1[i, k] - x2[j, k], u = t / distances[i, j] and some directions (a, b), the term of order n is

    sign(u)^n |u|^(p - n) * product over the directions of (a[i, k] - b[j, k]).

A jvp has n directions and sums over k. A vjp has n - 1, weights each pair, and sums over j for x1, and negated over i
for x2. The first-order jvp is forward mode, and the first-order vjp is backward. A term is 0 where t is 0, unless its
power of u is the constant 1. Squared distances have u = t and a factor of 2. At p=inf the power keeps only the largest
differences.

After a neighbour search, the sums are over the edges that it found.
"""

from typing import NamedTuple

from torch import Tensor

from .. import _checks
from .._native import widened
from . import condensed
from .blocks import Block, block_of


class Terms(NamedTuple):
    x1: Tensor
    x2: Tensor | None  # None pairs x1 with itself, and pair matrices then have pdist's layout
    distances: Tensor | None  # None where the terms do not depend on them
    directions1: Tensor | None  # (..., directions, M, D)
    directions2: Tensor | None
    p: float
    allow_mm: bool
    squared: bool
    indices: Tensor | None = None  # (..., M, k): each row's neighbours j, or -1. Pair matrices then have this shape

    @property
    def condensed(self) -> bool:
        return self.x2 is None

    @property
    def points(self) -> tuple[Tensor, Tensor]:
        return self.x1, self.x1 if self.x2 is None else self.x2

    @property
    def directions(self) -> list[tuple[Tensor, Tensor]]:
        if self.directions1 is None:
            return []
        directions2 = self.directions1 if self.directions2 is None else self.directions2
        return list(zip(self.directions1.unbind(-3), directions2.unbind(-3), strict=True))

    @property
    def square_shape(self) -> tuple[int, ...]:
        return _checks.distance_shape(*self.points) if self.indices is None else self.indices.shape

    def read(self, pairs: Tensor, block: Block) -> Tensor:
        """A block of (..., M, N) from a pair matrix. It may be a view."""
        return condensed.read(pairs, self.x1.shape[-2], block) if self.condensed else pairs[block]

    def differences(self, sides: tuple[Tensor, Tensor], block: Block) -> Tensor:
        """A new block of (..., M, N, D), from the points or from a direction. Empty slots hold anything."""
        *batch, rows, cols, features = block
        first = block_of(sides[0], (*batch, rows, features)).unsqueeze(-2)
        if self.indices is None:
            return first - block_of(sides[1], (*batch, cols, features)).unsqueeze(-3)
        neighbours = self.indices[block[:-1]].clamp(min=0).unsqueeze(-1)
        second = block_of(sides[1], (*batch, slice(None), features)).unsqueeze(-3)
        second = second.expand(*neighbours.shape[:-2], -1, -1).gather(
            -2, neighbours.expand(*neighbours.shape[:-1], first.shape[-1])
        )
        return widened(second).neg_().add_(first)
