"""The derivative rules of each op, in the form that `_registration.define` takes."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _kernels
from ._derivatives import Changes, Sides, Site, filled, padded, replaced, unstacked
from ._native import widened
from ._registration import OPS, Saved

Gradients = tuple[Tensor | None, ...]


def any_given(changes: Changes) -> bool:
    return any(change is not None for change in changes)


def _total(parts: Sequence[Tensor]) -> Tensor:
    return functools.reduce(operator.add, parts)


def _added(parts: Sequence[Sides]) -> Sides:
    return tuple(map(_total, zip(*parts, strict=True)))


def needed(sides: Changes, needs: Sequence[bool]) -> Gradients:
    return tuple(side if need else None for side, need in zip(padded(sides), needs, strict=True))


def _with_each_changed(directions: list[Sides], along: Changes, tangents: Changes) -> list[list[Sides]]:
    """The product rule: each direction in turn gives way to its tangent."""
    if not any_given(tangents):
        return []
    changes = unstacked(filled(tangents, tuple(side for side in along if side is not None)))
    return [replaced(directions, index, change) for index, change in enumerate(changes)]


def _direction_gradients(
    site: Site, weights: Tensor, directions: list[Sides], count: int, needs: Sequence[bool]
) -> Gradients:
    """Of the weighted sum of site.push(directions), by the first `count` directions."""
    if not any(needs):
        return None, None
    pulls = [site.pull(weights, replaced(directions, index), needs) for index in range(count)]
    sides = zip(*map(padded, pulls), strict=True)
    return tuple(torch.stack(side, -3) if need else None for side, need in zip(sides, needs, strict=True))


def push_gradients(site: Site, along: Changes, output: Tensor, upstream: Tensor, needs: Sequence[bool]) -> Gradients:
    """Of x1, x2, the distances, along1 and along2, which is also the order of `needs`."""
    directions = unstacked(along)
    order = len(directions)
    of_points, of_distances = filled((None, None), site.points), None
    if site.rate(order) and any(needs[:3]):
        scaled = site.scaled(upstream, order)
        if any(needs[:2]):
            of_points = site.pull(scaled, directions, needs[:2])
        if needs[2] and site.distances is not None:
            of_distances = (scaled * output).neg_()
    of_directions = _direction_gradients(site, upstream, directions, order, needs[3:5])
    return *needed(of_points, needs[:2]), of_distances, *of_directions


def push_tangent(site: Site, along: Changes, output: Tensor, tangents: Changes) -> Tensor:
    """From the tangents of x1, x2, the distances, along1 and along2."""
    directions = unstacked(along)
    parts = [site.push(changed) for changed in _with_each_changed(directions, along, tangents[3:5])]
    if site.rate(len(directions)):
        if any_given(tangents[:2]):
            parts.append(site.scaled(site.push([*directions, filled(tangents, site.points)]), len(directions)))
        if tangents[2] is not None and site.distances is not None:
            parts.append(-site.scaled(output, len(directions)) * tangents[2])
    return _total(parts) if parts else torch.zeros_like(output)


def pull_gradients(
    site: Site, weights: Tensor, along: Changes, cotangents: Changes, needs: Sequence[bool]
) -> Gradients:
    """Of the weights, x1, x2, the distances, along1 and along2, which is also the order of `needs`."""
    directions = [*unstacked(along), filled(cotangents, site.points)]
    order = len(directions)
    varies = bool(site.rate(order))
    through_distances = varies and site.distances is not None and (any(needs[1:3]) if site.recomputed else needs[3])

    of_points, of_distances = filled((None, None), site.points), None
    scaled = site.scaled(weights, order) if varies and any(needs[1:4]) else None
    if scaled is not None and any(needs[1:3]):
        of_points = site.pull(scaled, directions, needs[1:3])
    pushed = site.push(directions) if needs[0] or through_distances else None
    if through_distances and scaled is not None and pushed is not None:
        of_distances = (scaled * pushed).neg_()
        if site.recomputed:
            of_points, of_distances = _added([of_points, site.pull(of_distances, [], needs[1:3])]), None
    of_directions = _direction_gradients(site, weights, directions, order - 1, needs[4:])
    return pushed if needs[0] else None, *needed(of_points, needs[1:3]), of_distances, *of_directions


def pull_tangents(site: Site, weights: Tensor, along: Changes, tangents: Changes, sides: Sequence[bool]) -> Sides:
    """From the tangents of the weights, x1, x2, the distances, along1 and along2."""
    directions = unstacked(along)
    order = len(directions) + 1
    pulls = [(weights, changed) for changed in _with_each_changed(directions, along, tangents[4:])]
    reweighed = [] if tangents[0] is None else [widened(tangents[0])]
    if site.rate(order) and any_given(tangents[1:4]):
        scaled, motion = site.scaled(weights, order), filled(tangents[1:3], site.points)
        if any_given(tangents[1:3]):
            pulls.append((scaled, [*directions, motion]))
        growth = site.push([motion]) if site.recomputed else tangents[3]
        if growth is not None and site.distances is not None:
            reweighed.append(-scaled * growth)
    if reweighed:
        pulls.append((_total(reweighed), directions))
    return _added([site.pull(*pull, sides) for pull in pulls]) if pulls else filled((None, None), site.points)


def as_pulled(sides: Changes, x1: Tensor, needs: Sequence[bool]) -> tuple[Tensor, ...]:
    """As a pull returns them: in the dtype of its points, and empty where they are not needed."""
    return tuple(x1.new_zeros(0) if side is None else side.to(x1.dtype) for side in needed(sides, needs))


class Cdist:
    @staticmethod
    def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> Saved:
        x1, x2, p, _, squared = inputs
        ctx.options = inputs[2:]
        ctx.dtype = dtype = output.dtype
        return x1, x2, output if _kernels.reuses_distances(dtype, p, squared) else None

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Gradients:
        need1, need2 = ctx.needs_input_grad[:2]
        grad1, grad2 = OPS._cdist_backward(upstream, *ctx.saved_tensors, *ctx.options, need1, need2)
        return grad1 if need1 else None, grad2 if need2 else None, None, None, None

    @staticmethod
    def jvp(ctx: Any, saved: Saved, tangents: Changes) -> Tensor:
        x1, x2, distances = saved
        site = Site.at(x1, x2, distances, ctx.options)
        return site.push([filled(tangents, site.points)]).to(ctx.dtype)


class Pdist:
    @staticmethod
    def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> Saved:
        x, p = inputs
        return Cdist.save(ctx, (x, None, p, True, False), output)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Gradients:
        return OPS._pull(upstream, *ctx.saved_tensors, *ctx.options, True, False, None, None)[0], None

    jvp = staticmethod(Cdist.jvp)


class Push:
    @staticmethod
    def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> Saved:
        ctx.set_materialize_grads(False)
        ctx.options = inputs[5:]
        return *inputs[:5], output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> Gradients:
        if upstream is None:
            return (None,) * 8
        x1, x2, distances, *along, output = ctx.saved_tensors
        site = Site.at(x1, x2, distances, ctx.options)
        return *push_gradients(site, along, output, upstream, ctx.needs_input_grad), None, None, None

    @staticmethod
    def jvp(ctx: Any, saved: Saved, tangents: Changes) -> Tensor:
        x1, x2, distances, *along, output = saved
        return push_tangent(Site.at(x1, x2, distances, ctx.options), along, output, tangents)


class Pull:
    """Also for _cdist_backward, whose arguments are those of _pull without the directions at the end."""

    @staticmethod
    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> Saved:
        ctx.set_materialize_grads(False)
        ctx.options, ctx.sides, ctx.count = inputs[4:7], inputs[7:9], len(inputs)
        return *inputs[:4], *inputs[9:]

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Gradients:
        cotangents = needed(cotangents, ctx.sides)
        if not any_given(cotangents):
            return (None,) * ctx.count
        weights, x1, x2, distances, *along = ctx.saved_tensors
        site, needs = Site.at(x1, x2, distances, ctx.options), ctx.needs_input_grad[: ctx.count]
        gradients = pull_gradients(site, widened(weights), along, cotangents, (*needs[:4], *needs[9:]))
        return (*gradients[:4], *(None,) * 5, *gradients[4:])[: ctx.count]

    @staticmethod
    def jvp(ctx: Any, saved: Saved, tangents: Changes) -> tuple[Tensor, ...]:
        weights, x1, x2, distances, *along = saved
        site = Site.at(x1, x2, distances, ctx.options)
        sides = pull_tangents(site, widened(weights), along, (*tangents[:4], *tangents[9:]), ctx.sides)
        return as_pulled(sides, x1, ctx.sides)
