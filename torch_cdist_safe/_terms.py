"""The terms that every derivative of a distance is a sum of.

With t = x1[i, k] - x2[j, k], u = t / distances[i, j] and some directions (a, b), the term of order n is

    sign(u)^n |u|^(p - n) * product over the directions of (a[i, k] - b[j, k]).

A push has n directions and sums over k. A pull has n - 1, weighs each pair, and sums over j for x1, and negated over i
for x2. The first-order push is forward mode, and the first-order pull is backward. A term is 0 where t is 0, unless its
power of u is the constant 1. Squared distances have u = t and a factor of 2. At p=inf the power keeps only the largest
differences.
"""

from typing import NamedTuple

from torch import Tensor

from . import _checks, _condensed
from ._blocks import Block


class Terms(NamedTuple):
    x1: Tensor
    x2: Tensor | None  # None pairs x1 with itself, and pair matrices then have pdist's layout
    distances: Tensor | None  # None where the terms do not depend on them
    along1: Tensor  # (..., directions, M, D)
    along2: Tensor | None
    p: float
    allow_mm: bool
    squared: bool

    @property
    def condensed(self) -> bool:
        return self.x2 is None

    @property
    def points(self) -> tuple[Tensor, Tensor]:
        return self.x1, self.x1 if self.x2 is None else self.x2

    @property
    def directions(self) -> list[tuple[Tensor, Tensor]]:
        along2 = self.along1 if self.along2 is None else self.along2
        return list(zip(self.along1.unbind(-3), along2.unbind(-3), strict=True))

    @property
    def square_shape(self) -> tuple[int, ...]:
        return _checks.distance_shape(*self.points)

    def read(self, pairs: Tensor, block: Block) -> Tensor:
        """A block of (..., M, N) from a pair matrix. It may be a view."""
        return _condensed.read(pairs, self.x1.shape[-2], block) if self.condensed else pairs[block]
