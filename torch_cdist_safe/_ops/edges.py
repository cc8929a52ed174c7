"""The derivatives of a search, as ops over the edges that it found. define.py says what each rule is.

Lists 1, of shape (..., M, k), were chosen by the rows of x1, and lists 2, of shape (..., N, k), by those of x2.
Distances, weights and directions are in the computing type. x2 may be of a half type where x1 is float32.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

from torch import Tensor

from .._higher_order import calculus, kernels
from .._higher_order.calculus import Gradients
from .._higher_order.site import Changes, Site
from .batching import Dims, aligned, looped, mapped_gradients, repeated
from .define import Op, Saved, define
from .pairwise import PairwiseJvp
from .rows import gather_rows, sum_rows

T = TypeVar("T")

# For the lists of x1 and those of x2: where the arguments of EdgeVjp hold the weights, the side that chose, the side
# that was chosen, the distances, the directions of those two sides, and the indices.
_PLACES = ((4, 0, 1, 5, 2, 3, 6), (7, 1, 0, 8, 3, 2, 9))


def with_slots(nearest: Changes) -> list[Tensor | None]:
    """The results of nearest_both, as lists of one."""
    return [None if tensor is None else tensor.unsqueeze(-1) for tensor in nearest]


def _at(args: Sequence[T], places: Sequence[int]) -> list[T]:
    return [args[place] for place in places]


def _add_at(totals: list[Tensor | None], places: Sequence[int], parts: Changes) -> None:
    for place, part in zip(places, parts, strict=False):
        if part is not None:
            total = totals[place]
            totals[place] = part if total is None else total + part


def _gradients(ctx: Any, saved: Sequence[Any], needs: Sequence[bool], cotangents: Changes) -> list[Tensor | None]:
    """The gradients of the ten tensors of EdgeVjp, which is the sum of a vjp for each direction of the search."""
    cotangents = calculus.needed(cotangents, ctx.sides)
    gradients: list[Tensor | None] = [None] * 10
    for places in _PLACES:
        weights, own, other, distances, *directions, indices = _at(saved, places)
        if weights is not None and calculus.any_given(cotangents):
            site = Site.of_edges(own, other, distances, indices, *ctx.metric)
            own_cotangents, own_needs = _at(cotangents, places[1:3]), _at(needs, places[:6])
            _add_at(gradients, places, calculus.vjp_gradients(site, weights, directions, own_cotangents, own_needs))
    return gradients


def _tangents(ctx: Any, saved: Sequence[Any], tangents: Changes) -> tuple[Tensor, ...]:
    sides: list[Tensor | None] = [None, None]
    for places in _PLACES:
        weights, own, other, distances, *directions, indices = _at(saved, places)
        if weights is not None:
            site, needs = Site.of_edges(own, other, distances, indices, *ctx.metric), _at(ctx.sides, places[1:3])
            parts = calculus.vjp_tangents(site, weights, directions, _at(tangents, places[:6]), needs)
            _add_at(sides, places[1:3], calculus.needed(parts, needs))
    return calculus.as_vjp_results(sides, saved[:2], ctx.sides)


class EdgeVjp:
    """The vjp of _higher_order/terms.py. A gradient that is not needed comes back empty."""

    schema = (
        "_chosen_pull(Tensor x1, Tensor x2, Tensor? along1, Tensor? along2, Tensor weights1, Tensor? distances1, "
        "Tensor indices1, Tensor? weights2, Tensor? distances2, Tensor? indices2, float p, bool squared, bool need1, "
        "bool need2) -> (Tensor, Tensor)"
    )
    kernel = staticmethod(kernels.edge_vjp)

    @staticmethod
    def fake(x1: Tensor, x2: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
        need1, need2 = rest[-2:]
        return x1.new_empty(x1.shape if need1 else 0), x2.new_empty(x2.shape) if need2 else x1.new_empty(0)

    @staticmethod
    def save(ctx: Any, args: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> Saved:
        ctx.set_materialize_grads(False)
        ctx.metric, ctx.sides = args[-4:-2], args[-2:]
        return args[:-4]

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Gradients:
        return *_gradients(ctx, ctx.saved_tensors, ctx.needs_input_grad, cotangents), *(None,) * 4

    jvp = staticmethod(_tangents)

    @staticmethod
    def vmap(op: Op, size: int, dims: Dims, *args: Any) -> tuple[tuple[Tensor, ...], Dims]:
        x1, x2, directions1, directions2, *rest = repeated(size, dims, args)
        gradients = op(*aligned((x1, x2)), *aligned((directions1, directions2)), *rest)
        return mapped_gradients(gradients, (x1, x2), rest[-2:])


class SearchBackward:
    """EdgeVjp without directions, which is a native op. It also takes lists in the shapes of nearest_both."""

    schema = (
        "_search_backward(Tensor x1, Tensor x2, Tensor grad_output1, Tensor? distances1, Tensor indices1, "
        "Tensor? grad_output2, Tensor? distances2, Tensor? indices2, float p, bool squared, bool need1, bool need2) "
        "-> (Tensor, Tensor)"
    )
    fake = staticmethod(EdgeVjp.fake)

    @staticmethod
    def save(ctx: Any, args: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> Saved:
        ctx.has_slots = args[4].dim() == max(args[0].dim(), args[1].dim())
        return EdgeVjp.save(ctx, args, output)

    @staticmethod
    def _as_for_edge_vjp(ctx: Any, tensors: Changes) -> Changes:
        return *tensors[:2], None, None, *(tensors[2:8] if ctx.has_slots else with_slots(tensors[2:8]))

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Gradients:
        needs = *ctx.needs_input_grad[:2], False, False, *ctx.needs_input_grad[2:]
        gradients = _gradients(ctx, SearchBackward._as_for_edge_vjp(ctx, ctx.saved_tensors), needs, cotangents)
        of_lists = (part if part is None or ctx.has_slots else part.squeeze(-1) for part in gradients[4:])
        return *gradients[:2], *of_lists, *(None,) * 4

    @staticmethod
    def jvp(ctx: Any, saved: Saved, tangents: Changes) -> tuple[Tensor, ...]:
        return _tangents(ctx, *(SearchBackward._as_for_edge_vjp(ctx, tensors) for tensors in (saved, tangents)))

    @staticmethod
    def vmap(op: Op, size: int, dims: Dims, *args: Any) -> tuple[tuple[Tensor, ...], Dims]:
        x1, x2, *rest = repeated(size, dims, args)
        return mapped_gradients(op(*aligned((x1, x2)), *rest), (x1, x2), rest[-2:])


class PairsBackward:
    """SearchBackward for the pairs of radius. Its derivatives take each pair as a list of one."""

    schema = (
        "_pairs_backward(Tensor x1, Tensor x2, Tensor grad_output, Tensor? distances, Tensor edge_index, float p, "
        "bool squared, bool need1, bool need2) -> (Tensor, Tensor)"
    )
    fake = staticmethod(EdgeVjp.fake)
    save = staticmethod(EdgeVjp.save)
    vmap = staticmethod(looped)

    @staticmethod
    def _as_for_edge_vjp(tensors: Changes, edge_index: Tensor) -> Changes:
        x1, x2, *of_pairs = tensors[:4]
        own = None if x1 is None else gather_rows(x1, edge_index[0])
        return own, x2, None, None, *with_slots((*of_pairs, edge_index[1])), None, None, None

    @staticmethod
    def backward(ctx: Any, cotangent1: Tensor | None, cotangent2: Tensor | None) -> Gradients:
        saved = ctx.saved_tensors
        rows, needs = saved[4][0], (*ctx.needs_input_grad[:2], False, False, *ctx.needs_input_grad[2:4], *(False,) * 4)
        of_pairs = None if cotangent1 is None or not ctx.sides[0] else gather_rows(cotangent1, rows)
        own, other, _, _, *of_lists = _gradients(
            ctx, PairsBackward._as_for_edge_vjp(saved, saved[4]), needs, (of_pairs, cotangent2)
        )
        of_x1 = None if own is None else sum_rows(own, rows, saved[0].shape[0])
        return of_x1, other, *(part if part is None else part.squeeze(-1) for part in of_lists[:2]), *(None,) * 5

    @staticmethod
    def jvp(ctx: Any, saved: Saved, tangents: Changes) -> tuple[Tensor, ...]:
        own, other = _tangents(ctx, *(PairsBackward._as_for_edge_vjp(x, saved[4]) for x in (saved, tangents)))
        return sum_rows(own, saved[4][0], saved[0].shape[0]) if ctx.sides[0] else own, other


class EdgeJvp:
    """The jvp of _higher_order/terms.py."""

    schema = (
        "_chosen_push(Tensor x1, Tensor x2, Tensor? distances, Tensor along1, Tensor along2, Tensor indices, float p, "
        "bool squared) -> Tensor"
    )
    kernel = staticmethod(kernels.edge_jvp)

    @staticmethod
    def fake(x1: Tensor, x2: Tensor, *rest: Any) -> Tensor:
        return x1.new_empty(rest[3].shape)

    @staticmethod
    def save(ctx: Any, args: tuple[Any, ...], output: Tensor) -> Saved:
        ctx.set_materialize_grads(False)
        ctx.metric = args[6:]
        return *args[:6], output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> Gradients:
        if grad_output is None:
            return (None,) * 8
        x1, x2, distances, *directions, indices, output = ctx.saved_tensors
        site = Site.of_edges(x1, x2, distances, indices, *ctx.metric)
        return *calculus.jvp_gradients(site, directions, output, grad_output, ctx.needs_input_grad), None, None, None

    @staticmethod
    def jvp(ctx: Any, saved: Saved, tangents: Changes) -> Tensor:
        x1, x2, distances, *directions, indices, output = saved
        site = Site.of_edges(x1, x2, distances, indices, *ctx.metric)
        return calculus.jvp_tangent(site, directions, output, tangents)

    vmap = staticmethod(PairwiseJvp.vmap)


search_backward = define(SearchBackward)
pairs_backward = define(PairsBackward)
edge_vjp = define(EdgeVjp)
edge_jvp = define(EdgeJvp)
