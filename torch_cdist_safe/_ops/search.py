"""The ops of the neighbour search. define.py says what each rule is.

Distances are in the computing type, also where the points are of a half type. The choice of neighbours is a constant
to every derivative.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _checks
from .._higher_order.calculus import Gradients
from .._higher_order.site import Changes, Site, filled
from .._native import COSINE, NORM, PRODUCT, computing_type, gradient_reads_distances, origins, widened
from .batching import Dims, aligned, looped, mapped_first, with_rank
from .cosine import Found, chosen_rows, cosine_gradients, distances_to_save
from .define import Op, Saved, define
from .edges import search_backward, with_slots
from .unit_rows import unit_rows, unit_rows_jvp


def gradients_of(
    x1: Tensor, x2: Tensor, lists: Sequence[Any], metric: Sequence[Any], needs: Sequence[bool], form: int = NORM
) -> tuple[Tensor | None, Tensor | None]:
    """`lists` holds the grad_output, distances and indices of x1's rows, and then those of x2's or three None."""
    need1, need2 = needs
    if form in (COSINE, PRODUCT):
        factor = 0.5 if form == COSINE else -0.5
        lists = [x * factor if place % 3 == 0 and x is not None else x for place, x in enumerate(lists)]
    if form == PRODUCT:
        # The gradient of a product by one row is the other row, and so is that of -|0 - other|^2 / 2.
        return (
            gradients_of(origins(x1), x2, lists, metric, (True, False))[0] if need1 else None,
            gradients_of(x1, origins(x2), lists, metric, (False, True))[1] if need2 else None,
        )
    grad1, grad2 = search_backward(x1, x2, *lists, *metric, need1, need2)
    return grad1 if need1 else None, grad2 if need2 else None


def tangent_of(
    x1: Tensor, x2: Tensor, found: Sequence[Any], metric: Sequence[Any], tangents: Changes, form: int
) -> Tensor:
    if form == PRODUCT:
        by_x1 = tangent_of(origins(x1), x2, found, metric, (tangents[0], None), NORM)
        return -0.5 * (by_x1 + tangent_of(x1, origins(x2), found, metric, (None, tangents[1]), NORM))
    site = Site.of_edges(x1, x2, found[0], found[1], *metric)
    tangent = site.jvp([filled(tangents, site.points)])
    return 0.5 * tangent if form == COSINE else tangent


def in_type_of(x1: Tensor, x2: Tensor) -> Tensor:
    """A search takes float32 queries against a half type, but its checks take one type."""
    return widened(x2) if x1.dtype == torch.float32 else x2


def knn_gradients(
    x1: Tensor,
    x2: Tensor,
    lists: Sequence[Any],
    metric: Sequence[Any],
    needs: Sequence[bool],
    form: int,
    normalization2: Sequence[Any],
) -> Gradients:
    """`lists` holds the grad_output, distances and indices, and `normalization2` the last three arguments of Knn."""
    (grad_output, distances, indices), (normalizes, centres, scalings) = lists, normalization2
    if normalizes:
        return cosine_gradients(x1, x2, grad_output, Found(distances, indices, False, centres, scalings), needs)
    return gradients_of(x1, x2, (*lists, None, None, None), metric, needs, form)


def _fake_lists(x1: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    return x1.new_empty(shape, dtype=computing_type(x1.dtype)), x1.new_empty(shape, dtype=torch.int64)


def _save(ctx: Any, args: tuple[Any, ...], output: Sequence[Tensor], p: float, squared: bool, form: int) -> Saved:
    """x1 and x2, then the distances, or None, and the indices of each list."""
    ctx.set_materialize_grads(False)
    ctx.metric, ctx.form = (p, squared), form
    if gradient_reads_distances(p, squared):
        return *args[:2], *output
    return *args[:2], *(found if place % 2 else None for place, found in enumerate(output))


class Search:
    """The rules that all searches share."""

    @staticmethod
    def vmap(op: Op, size: int, dims: Dims, *args: Any) -> tuple[tuple[Tensor, ...], Dims]:
        x1, x2, *rest = args
        x1, x2 = mapped_first(x1, dims[0]), mapped_first(x2, dims[1])
        _checks.check_ranks(x1.shape[1:], x2.shape[1:])
        if dims[0] is None and dims[1] is None:
            x1 = x1.expand(size, *x1.shape[1:])  # lengths cannot enlarge the batch
        batch_rank = max(x1.dim(), x2.dim()) - 2
        lengths = [
            None if side is None else with_rank(mapped_first(side, dim), batch_rank)
            for side, dim in zip(rest[:2], dims[2:4], strict=True)
        ]
        found = op(*aligned((x1, x2)), *lengths, *rest[2:])
        return found, (0,) * len(found)

    @staticmethod
    def autocast(op: Op, x1: Tensor, x2: Tensor, *rest: Any) -> Any:
        return op(x1, x2, *rest) if x1.dtype == x2.dtype else op(widened(x1), widened(x2), *rest)


class Knn(Search):
    """By cosine, both sides are unit rows, unless `normalizes2` leaves x2 to the op, which reads a half type in place.

    `prepared2` and `scalings2` are what an Index has cached, and no graph holds them.
    """

    schema = (
        "_knn(Tensor x1, Tensor x2, Tensor? lengths1, Tensor? lengths2, SymInt k, float p, bool squared, "
        "bool exclude_self, Tensor? ptr1=None, Tensor? ptr2=None, int form=0, Tensor? labels1=None, "
        "Tensor? labels2=None, Tensor? prepared2=None, bool normalizes2=False, bool centres2=False, "
        "Tensor? scalings2=None) -> (Tensor, Tensor)"
    )

    @staticmethod
    def fake(x1: Tensor, x2: Tensor, lengths1: Any, lengths2: Any, k: int, *rest: Any) -> tuple[Tensor, Tensor]:
        _checks.check_metric(*rest[:2])
        return _fake_lists(
            x1, (*_checks.search_shape(x1, in_type_of(x1, x2), lengths1, lengths2, *rest[3:5], *rest[6:8])[:-1], k)
        )

    @staticmethod
    def vmap(op: Op, size: int, dims: Dims, *args: Any) -> tuple[tuple[Tensor, ...], Dims]:
        if any(args[place] is not None for place in (8, 9, 13, 16)):  # a ragged batch, or an Index's cache
            return looped(op, size, dims, *args)
        rank = max(x.dim() - (dim is not None) for x, dim in zip(args[:2], dims, strict=False))
        labels = [
            x if dim is None else with_rank(x.movedim(dim, 0), rank)
            for x, dim in zip(args[11:], dims[11:], strict=True)
        ]
        return Search.vmap(op, size, dims, *args[:11], *labels)

    @staticmethod
    def autocast(op: Op, x1: Tensor, x2: Tensor, *rest: Any) -> Any:
        return op(x1 if x1.dtype == x2.dtype else widened(x1), x2, *rest)

    @staticmethod
    def save(ctx: Any, args: tuple[Any, ...], output: Sequence[Tensor]) -> Saved:
        ctx.normalization2 = args[14:16]
        x1, x2, distances, indices = _save(ctx, args, output, args[5], args[6], args[10])
        return x1, x2, distances_to_save(ctx, output[0]) if args[14] else distances, indices, args[16]

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None, _: None) -> Gradients:
        if grad_output is None:
            return (None,) * 17
        x1, x2, *found, scalings = ctx.saved_tensors
        lists, needs, normalization2 = (grad_output, *found), ctx.needs_input_grad[:2], (*ctx.normalization2, scalings)
        return knn_gradients(x1, x2, lists, ctx.metric, needs, ctx.form, normalization2) + (None,) * 15

    @staticmethod
    def jvp(ctx: Any, saved: Saved, tangents: Changes) -> Gradients:
        x1, x2, distances, indices, _ = saved
        tangent2, (normalizes, centres) = tangents[1], ctx.normalization2
        if normalizes:
            x2, indices = chosen_rows(x2, indices) if tangent2 is None else (x2, indices)
            x2, inverse = unit_rows(x2, centres)
            tangent2 = None if tangent2 is None else unit_rows_jvp(x2, inverse, centres, tangent2)[0]
        return tangent_of(x1, x2, (distances, indices), ctx.metric, (tangents[0], tangent2), ctx.form), None


class NearestBoth(Search):
    schema = (
        "_nearest_both(Tensor x1, Tensor x2, Tensor? lengths1, Tensor? lengths2, float p, bool squared, int form=0) "
        "-> (Tensor, Tensor, Tensor, Tensor)"
    )

    @staticmethod
    def fake(x1: Tensor, x2: Tensor, lengths1: Any, lengths2: Any, *metric: Any) -> tuple[Tensor, ...]:
        _checks.check_metric(*metric[:2])
        *batch, m, n = _checks.search_shape(x1, x2, lengths1, lengths2)
        return *_fake_lists(x1, (*batch, m)), *_fake_lists(x1, (*batch, n))

    @staticmethod
    def save(ctx: Any, args: tuple[Any, ...], output: Sequence[Tensor]) -> Saved:
        return _save(ctx, args, output, args[4], args[5], args[6])

    @staticmethod
    def backward(ctx: Any, grad_output1: Tensor | None, _: None, grad_output2: Tensor | None, __: None) -> Gradients:
        x1, x2, *found = ctx.saved_tensors
        needs, absent = ctx.needs_input_grad[:2], (None, None, None)
        lists2 = absent if grad_output2 is None else (grad_output2, *found[2:])
        if grad_output1 is not None:
            return gradients_of(x1, x2, (grad_output1, *found[:2], *lists2), ctx.metric, needs, ctx.form) + (None,) * 5
        if grad_output2 is not None:
            return gradients_of(x2, x1, (*lists2, *absent), ctx.metric, needs[::-1], ctx.form)[::-1] + (None,) * 5
        return (None,) * 7

    @staticmethod
    def jvp(ctx: Any, saved: Saved, tangents: Changes) -> Gradients:
        x1, x2, *found = saved
        of_x1 = tangent_of(x1, x2, with_slots(found[:2]), ctx.metric, tangents, ctx.form)
        of_x2 = tangent_of(x2, x1, with_slots(found[2:]), ctx.metric, tangents[1::-1], ctx.form)
        return of_x1.squeeze(-1), None, of_x2.squeeze(-1), None


class Rounded:
    """Gives a search's distances the half type of its points, except under autocast.

    A plain cast would do the first, but a captured graph must keep an op that autocast can replace.
    """

    schema = "_rounded(Tensor distances, ScalarType dtype) -> Tensor"

    @staticmethod
    def fake(distances: Tensor, dtype: torch.dtype) -> Tensor:
        return distances.new_empty(distances.shape, dtype=dtype)

    @staticmethod
    def save(ctx: Any, args: tuple[Any, ...], output: Tensor) -> Saved:
        ctx.dtypes = args[0].dtype, output.dtype
        return ()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:
        return grad_output.to(ctx.dtypes[0]), None

    @staticmethod
    def jvp(ctx: Any, saved: Saved, tangents: Sequence[Tensor]) -> Tensor:
        return tangents[0].to(ctx.dtypes[1])

    @staticmethod
    def vmap(op: Op, size: int, dims: Dims, distances: Tensor, dtype: torch.dtype) -> tuple[Tensor, int | None]:
        return op(distances, dtype), dims[0]

    @staticmethod
    def autocast(op: Op, distances: Tensor, dtype: torch.dtype) -> Tensor:
        return distances.clone()


knn = define(Knn)
nearest_both = define(NearestBoth)
rounded = define(Rounded)
