"""The place where derivatives are taken: the points, their distances, and the jvp and vjp ops of terms.py there."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._native import HALF_TYPES, OPS, gradient_reads_distances, origins, widened

Sides = tuple[Tensor, ...]  # one tensor for x1 and one for x2, or only one for pdist
Changes = Sequence[Tensor | None]  # tangents or cotangents, None for zero


def padded(sides: Changes) -> tuple[Any, Any]:
    """Two sides, as the ops take them. The second is None for pdist."""
    return sides[0], sides[1] if len(sides) > 1 else None


def _zeros_for(x: Tensor) -> Tensor:
    """A search reads half rows in place, so their zeros must not take the memory of a float32 copy."""
    return origins(x, torch.float32) if x.dtype in HALF_TYPES else torch.zeros_like(x)


def filled(changes: Changes, like: Sides) -> Sides:
    return tuple(_zeros_for(x) if c is None else widened(c) for c, x in zip(changes, like, strict=False))


def _stacked(directions: Sequence[Sides]) -> tuple[Any, Any]:
    if len(directions) == 1:
        return padded([side.unsqueeze(-3) for side in directions[0]])
    return padded([torch.stack(side, -3) for side in zip(*directions, strict=True)]) if directions else (None, None)


def unstacked(stacked: Changes) -> list[Sides]:
    return list(zip(*(side.unbind(-3) for side in stacked if side is not None), strict=True))


def replaced(directions: Sequence[Sides], index: int, *new: Sides) -> list[Sides]:
    return [*directions[:index], *new, *directions[index + 1 :]]


class Site(NamedTuple):
    """Where derivatives are taken. Its tensors are float32 or float64, but the x2 of a search may be of a half type."""

    points: Sides
    distances: Tensor | None
    options: tuple[float, bool, bool]  # p, allow_mm, squared
    recomputed: bool  # the distances are no input of the op, so the chain rule through them is left to its rule
    indices: Tensor | None = None  # the edges of a search, where the sums are over those alone

    @staticmethod
    def of_pairs(x1: Tensor, x2: Tensor | None, distances: Tensor | None, options: tuple[float, bool, bool]) -> "Site":
        p, _, squared = options
        points = tuple(widened(x) for x in (x1, x2) if x is not None)
        if not gradient_reads_distances(p, squared):
            return Site(points, None, options, recomputed=False)
        if distances is not None and distances.dtype not in HALF_TYPES:
            return Site(points, distances, options, recomputed=False)
        distances = OPS._pdist(*points, p) if x2 is None else OPS.cdist(*points, *options)
        return Site(points, distances, options, recomputed=True)

    @staticmethod
    def of_edges(x1: Tensor, x2: Tensor, distances: Tensor | None, indices: Tensor, p: float, squared: bool) -> "Site":
        distances = distances if gradient_reads_distances(p, squared) else None
        return Site((widened(x1), x2), distances, (p, False, squared), recomputed=False, indices=indices)

    def jvp(self, directions: Sequence[Sides]) -> Tensor:
        if self.indices is not None:
            tensors = *self.points, self.distances, *_stacked(directions), self.indices
            return OPS._chosen_push(*tensors, self.options[0], self.options[2])
        return OPS._push(*padded(self.points), self.distances, *_stacked(directions), *self.options)

    def vjp(self, weights: Tensor, directions: Sequence[Sides], needs: Sequence[bool]) -> Sides:
        """A side that is not needed comes back empty."""
        if self.indices is not None:
            # A gradient has the type of its points, and this one may be added to others.
            x1, x2 = self.points[0], widened(self.points[1]) if needs[1] else self.points[1]
            tensors = x1, x2, *_stacked(directions), weights, self.distances, self.indices, None, None, None
            return OPS._chosen_pull(*tensors, self.options[0], self.options[2], *needs)
        arguments = weights, *padded(self.points), self.distances, *self.options, *needs, *_stacked(directions)
        return OPS._pull(*arguments)[: len(self.points)]

    def rate(self, order: int) -> float:
        """The factor p - order of the power rule, or 0 where the terms of this order are piecewise constant."""
        p = self.options[0]
        return 0 if p in (0, math.inf) else p - order

    def scaled(self, pairs: Tensor, order: int) -> Tensor:
        """pairs * rate / distances. At zero distance it is 0 whatever `pairs` holds, and so are its derivatives."""
        if self.distances is not None:
            equal = self.distances == 0
            if self.indices is not None:
                equal = equal | (self.indices < 0)  # an empty slot passes nothing either
            # Backward through a division by 0 would give NaN, but without a graph the masking can be skipped.
            divisors = torch.where(equal, 1, self.distances) if torch.is_grad_enabled() else self.distances
            pairs = (pairs / divisors).masked_fill_(equal, 0)
        rate = self.rate(order)
        return pairs if rate == 1 else pairs * rate
