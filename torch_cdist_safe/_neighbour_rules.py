"""The derivative rules of the neighbour ops: those of _rules.py, at the chosen pairs. The choice itself is constant."""

from collections.abc import Sequence
from typing import Any, TypeVar

from torch import Tensor

from . import _kernels, _rules
from ._derivatives import Changes, Site, filled
from ._neighbour_kernels import as_lists, nearest_both_backward
from ._registration import OPS, Saved, is_watched, needs_derivatives
from ._rules import Gradients

T = TypeVar("T")


def _save_search(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor], p: float, squared: bool) -> Saved:
    """x1 and x2, then the distances, or None, and the indices of each list."""
    ctx.set_materialize_grads(False)
    ctx.metric = p, squared
    if _kernels.reads_distances(p, squared):
        return *inputs[:2], *output
    return *inputs[:2], *(found if place % 2 else None for place, found in enumerate(output))


def pulled(x1: Tensor, x2: Tensor, lists: Sequence[Any], metric: Sequence[Any], needs: Sequence[bool]) -> Gradients:
    """`lists` holds the weights, distances and indices of one direction or of both."""
    need1, need2 = needs
    grad1, grad2 = OPS._chosen_pull(x1, x2, None, None, *lists, *(None,) * (6 - len(lists)), *metric, *needs)
    return grad1 if need1 else None, grad2 if need2 else None


def _pushed(x1: Tensor, x2: Tensor, found: Sequence[Any], metric: Sequence[Any], tangents: Changes) -> Tensor:
    site = Site.chosen(x1, x2, found[0], found[1], *metric)
    return site.push([filled(tangents, site.points)])


class Knn:
    @staticmethod
    def save(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> Saved:
        return _save_search(ctx, inputs, output, *inputs[5:7])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, _: None) -> Gradients:
        if upstream is None:
            return (None,) * 8
        x1, x2, *found = ctx.saved_tensors
        return *pulled(x1, x2, (upstream, *found), ctx.metric, ctx.needs_input_grad[:2]), *(None,) * 6

    @staticmethod
    def jvp(ctx: Any, saved: Saved, tangents: Changes) -> Gradients:
        x1, x2, *found = saved
        return _pushed(x1, x2, found, ctx.metric, tangents), None


class NearestBoth:
    @staticmethod
    def save(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> Saved:
        return _save_search(ctx, inputs, output, *inputs[4:6])

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> Gradients:
        x1, x2, *found = ctx.saved_tensors
        needs = ctx.needs_input_grad[:2]
        # The op takes lists, and making those six views would outlast the kernels of a chamfer loss.
        args = x1, x2, upstream[0], *found[:2], upstream[2], *found[2:], *ctx.metric, *needs
        may_skip_the_op = not (upstream[0] is None or upstream[2] is None or is_watched() or needs_derivatives(*args))
        if may_skip_the_op and (function := nearest_both_backward.ready_for(args)):
            return *_rules.needed(function(*args), needs), *(None,) * 4
        lists1 = [] if upstream[0] is None else as_lists(upstream[0], *found[:2])
        lists2 = [] if upstream[2] is None else as_lists(upstream[2], *found[2:])
        if lists1:
            return *pulled(x1, x2, lists1 + lists2, ctx.metric, needs), *(None,) * 4
        if lists2:
            return *pulled(x2, x1, lists2, ctx.metric, needs[::-1])[::-1], *(None,) * 4
        return (None,) * 6

    @staticmethod
    def jvp(ctx: Any, saved: Saved, tangents: Changes) -> Gradients:
        x1, x2, *found = saved
        of_x1 = _pushed(x1, x2, as_lists(*found[:2]), ctx.metric, tangents)
        of_x2 = _pushed(x2, x1, as_lists(*found[2:]), ctx.metric, tangents[1::-1])
        return of_x1.squeeze(-1), None, of_x2.squeeze(-1), None


class Push:
    @staticmethod
    def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> Saved:
        ctx.set_materialize_grads(False)
        ctx.metric = inputs[6:]
        return *inputs[:6], output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> Gradients:
        if upstream is None:
            return (None,) * 8
        x1, x2, distances, *along, indices, output = ctx.saved_tensors
        site = Site.chosen(x1, x2, distances, indices, *ctx.metric)
        return *_rules.push_gradients(site, along, output, upstream, ctx.needs_input_grad), None, None, None

    @staticmethod
    def jvp(ctx: Any, saved: Saved, tangents: Changes) -> Tensor:
        x1, x2, distances, *along, indices, output = saved
        return _rules.push_tangent(Site.chosen(x1, x2, distances, indices, *ctx.metric), along, output, tangents)


# For the lists of x1 and those of x2: where the arguments of _chosen_pull hold the weights, the side that chose, the
# side that was chosen, the distances, the directions of those two sides, and the indices.
_PLACES = ((4, 0, 1, 5, 2, 3, 6), (7, 1, 0, 8, 3, 2, 9))


def _at(arguments: Sequence[T], places: Sequence[int]) -> list[T]:
    return [arguments[place] for place in places]


def _add_at(totals: list[Tensor | None], places: Sequence[int], parts: Changes) -> None:
    for place, part in zip(places, parts, strict=False):
        if part is not None:
            total = totals[place]
            totals[place] = part if total is None else total + part


class Pull:
    """The op is the sum of two pulls, one for each direction of the search."""

    @staticmethod
    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> Saved:
        ctx.set_materialize_grads(False)
        ctx.metric, ctx.sides = inputs[10:12], inputs[12:]
        ctx.places = _PLACES[:1] if inputs[7] is None else _PLACES
        return inputs[:10]

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Gradients:
        cotangents = _rules.needed(cotangents, ctx.sides)
        gradients: list[Tensor | None] = [None] * 14
        saved = ctx.saved_tensors
        for places in ctx.places if _rules.any_given(cotangents) else ():
            weights, own, other, distances, *along, indices = _at(saved, places)
            site = Site.chosen(own, other, distances, indices, *ctx.metric)
            needs = _at(ctx.needs_input_grad, places[:6])
            _add_at(gradients, places, _rules.pull_gradients(site, weights, along, _at(cotangents, places[1:3]), needs))
        return tuple(gradients)

    @staticmethod
    def jvp(ctx: Any, saved: Saved, tangents: Changes) -> tuple[Tensor, ...]:
        sides: list[Tensor | None] = [None, None]
        for places in ctx.places:
            weights, own, other, distances, *along, indices = _at(saved, places)
            site, needs = Site.chosen(own, other, distances, indices, *ctx.metric), _at(ctx.sides, places[1:3])
            parts = _rules.pull_tangents(site, weights, along, _at(tangents, places[:6]), needs)
            _add_at(sides, places[1:3], _rules.needed(parts, needs))
        return _rules.as_pulled(sides, saved[0], ctx.sides)
