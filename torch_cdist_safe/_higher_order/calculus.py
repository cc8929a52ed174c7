"""The derivatives of the jvp and the vjp of terms.py. They are made of the same two ops, so they hold at every order.

The derivative of a term of order n by the points is `rate / distance` times the term of order n + 1, where the rate is
p - n. By the distance, it is `-rate / distance` times the term itself. Terms are linear in weights and directions.
"""

import functools
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from .._native import widened
from .site import Changes, Sides, Site, filled, padded, replaced, unstacked

Gradients = tuple[Tensor | None, ...]


def any_given(changes: Changes) -> bool:
    return any(change is not None for change in changes)


def _total(parts: Sequence[Tensor]) -> Tensor:
    return functools.reduce(operator.add, parts)


def _added(parts: Sequence[Sides]) -> Sides:
    return tuple(map(_total, zip(*parts, strict=True)))


def needed(sides: Changes, needs: Sequence[bool]) -> Gradients:
    return tuple(side if need else None for side, need in zip(padded(sides), needs, strict=True))


def _with_each_changed(directions: list[Sides], stacked: Changes, tangents: Changes) -> list[list[Sides]]:
    """The product rule: each direction in turn is replaced by its tangent."""
    if not any_given(tangents):
        return []
    changes = unstacked(filled(tangents, tuple(side for side in stacked if side is not None)))
    return [replaced(directions, index, change) for index, change in enumerate(changes)]


def _direction_gradients(
    site: Site, weights: Tensor, directions: list[Sides], count: int, needs: Sequence[bool]
) -> Gradients:
    """The gradients of the weighted sum of site.jvp(directions), for the first `count` directions."""
    if not any(needs):
        return None, None
    vjps = [site.vjp(weights, replaced(directions, index), needs) for index in range(count)]
    sides = zip(*map(padded, vjps), strict=True)
    return tuple(torch.stack(side, -3) if need else None for side, need in zip(sides, needs, strict=True))


def jvp_gradients(
    site: Site, stacked: Changes, output: Tensor, grad_output: Tensor, needs: Sequence[bool]
) -> Gradients:
    """The gradients of x1, x2, the distances, directions1 and directions2, which is also the order of `needs`."""
    directions = unstacked(stacked)
    order = len(directions)
    of_points, of_distances = filled((None, None), site.points), None
    if site.rate(order) and any(needs[:3]):
        scaled = site.scaled(grad_output, order)
        if any(needs[:2]):
            of_points = site.vjp(scaled, directions, needs[:2])
        if needs[2] and site.distances is not None:
            of_distances = (scaled * output).neg_()
    of_directions = _direction_gradients(site, grad_output, directions, order, needs[3:5])
    return *needed(of_points, needs[:2]), of_distances, *of_directions


def jvp_tangent(site: Site, stacked: Changes, output: Tensor, tangents: Changes) -> Tensor:
    """The tangent of a jvp, from those of x1, x2, the distances, directions1 and directions2."""
    directions = unstacked(stacked)
    parts = [site.jvp(changed) for changed in _with_each_changed(directions, stacked, tangents[3:5])]
    if site.rate(len(directions)):
        if any_given(tangents[:2]):
            parts.append(site.scaled(site.jvp([*directions, filled(tangents, site.points)]), len(directions)))
        if tangents[2] is not None and site.distances is not None:
            parts.append(-site.scaled(output, len(directions)) * tangents[2])
    return _total(parts) if parts else torch.zeros_like(output)


def vjp_gradients(
    site: Site, weights: Tensor, stacked: Changes, cotangents: Changes, needs: Sequence[bool]
) -> Gradients:
    """The gradients of the weights, x1, x2, the distances, directions1 and directions2, in the order of `needs`."""
    directions = [*unstacked(stacked), filled(cotangents, site.points)]
    order = len(directions)
    varies = bool(site.rate(order))
    through_distances = varies and site.distances is not None and (any(needs[1:3]) if site.recomputed else needs[3])

    of_points, of_distances = filled((None, None), site.points), None
    scaled = site.scaled(weights, order) if varies and any(needs[1:4]) else None
    if scaled is not None and any(needs[1:3]):
        of_points = site.vjp(scaled, directions, needs[1:3])
    of_weights = site.jvp(directions) if needs[0] or through_distances else None
    if through_distances and scaled is not None and of_weights is not None:
        of_distances = (scaled * of_weights).neg_()
        if site.recomputed:
            of_points, of_distances = _added([of_points, site.vjp(of_distances, [], needs[1:3])]), None
    of_directions = _direction_gradients(site, weights, directions, order - 1, needs[4:])
    return of_weights if needs[0] else None, *needed(of_points, needs[1:3]), of_distances, *of_directions


def vjp_tangents(site: Site, weights: Tensor, stacked: Changes, tangents: Changes, sides: Sequence[bool]) -> Sides:
    """The tangents of a vjp, from those of the weights, x1, x2, the distances, directions1 and directions2."""
    directions = unstacked(stacked)
    order = len(directions) + 1
    vjps = [(weights, changed) for changed in _with_each_changed(directions, stacked, tangents[4:])]
    new_weights = [] if tangents[0] is None else [widened(tangents[0])]
    if site.rate(order) and any_given(tangents[1:4]):
        scaled, point_tangents = site.scaled(weights, order), filled(tangents[1:3], site.points)
        if any_given(tangents[1:3]):
            vjps.append((scaled, [*directions, point_tangents]))
        distance_tangents = site.jvp([point_tangents]) if site.recomputed else tangents[3]
        if distance_tangents is not None and site.distances is not None:
            new_weights.append(-scaled * distance_tangents)
    if new_weights:
        vjps.append((_total(new_weights), directions))
    return _added([site.vjp(*vjp, sides) for vjp in vjps]) if vjps else filled((None, None), site.points)


def as_vjp_results(sides: Changes, points: Changes, needs: Sequence[bool]) -> tuple[Tensor, ...]:
    """Gradients as a vjp op returns them: in the dtype of its points, and empty where they are not needed."""
    x1, x2 = padded(points)
    dtypes = x1.dtype, x1.dtype if x2 is None else x2.dtype
    pairs = zip(needed(sides, needs), dtypes, strict=True)
    return tuple(x1.new_zeros(0) if side is None else side.to(dtype) for side, dtype in pairs)
