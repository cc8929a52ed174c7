"""The ops over all pairs: cdist, pdist and their derivatives. define.py says what each rule is."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _checks
from .._higher_order import calculus, kernels
from .._higher_order.calculus import Gradients
from .._higher_order.site import Changes, Site, filled
from .._native import COSINE, HALF_TYPES, computing_type, gradient_reads_distances, widened
from .batching import Dims, aligned, mapped_first, mapped_gradients, repeated
from .define import Op, Saved, define


def saves_distances(dtype: torch.dtype, p: float, squared: bool) -> bool:
    """Whether backward reads the result of forward.

    A half-precision result is too coarse to find the ties of p=inf or to be raised to a power, and float16 also lacks
    the range. Backward then computes the distances again.
    """
    return gradient_reads_distances(p, squared) and (dtype not in HALF_TYPES or (dtype == torch.bfloat16 and p == 2))


class Cdist:
    schema = "cdist(Tensor x1, Tensor x2, float p=2.0, bool allow_mm=True, bool squared=False) -> Tensor"

    @staticmethod
    def fake(x1: Tensor, x2: Tensor, p: float, allow_mm: bool, squared: bool) -> Tensor:
        _checks.check_metric(p, squared)
        return x1.new_empty(_checks.distance_shape(x1, x2))

    @staticmethod
    def save(ctx: Any, args: tuple[Any, ...], output: Tensor) -> Saved:
        x1, x2, p, _, squared = args
        ctx.options, ctx.is_self = args[2:], x1 is x2
        ctx.dtype = dtype = output.dtype
        return x1, x2, output if saves_distances(dtype, p, squared) else None

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:
        need1, need2 = ctx.needs_input_grad[:2]
        grad1, grad2 = cdist_backward(grad_output, *ctx.saved_tensors, *ctx.options, need1, need2, ctx.is_self)
        return grad1 if need1 else None, grad2 if need2 else None, None, None, None

    @staticmethod
    def jvp(ctx: Any, saved: Saved, tangents: Changes) -> Tensor:
        x1, x2, distances = saved
        site = Site.of_pairs(x1, x2, distances, ctx.options)
        return site.jvp([filled(tangents, site.points)]).to(ctx.dtype)

    @staticmethod
    def vmap(op: Op, size: int, dims: Dims, x1: Tensor, x2: Tensor, *options: Any) -> tuple[Tensor, int]:
        x1, x2 = mapped_first(x1, dims[0]), mapped_first(x2, dims[1])
        _checks.check_ranks(x1.shape[1:], x2.shape[1:])
        return op(*aligned((x1, x2)), *options), 0

    @staticmethod
    def autocast(op: Op, x1: Tensor, x2: Tensor, *options: Any) -> Tensor:
        """One tensor, or one view, is cast once, so that the kernels still see that the result is symmetric."""
        if x2 is x1:
            x1 = x2 = widened(x1)
        elif x1.dtype in HALF_TYPES and x1.dtype == x2.dtype:
            return cdist_widened(x1, x2, *options)
        return cdist(widened(x1), widened(x2), *options)


class CdistWidened(Cdist):
    """Takes a half type, and gives float32."""

    schema = "_cdist_widened(Tensor x1, Tensor x2, float p, bool allow_mm, bool squared) -> Tensor"

    @staticmethod
    def fake(x1: Tensor, x2: Tensor, p: float, allow_mm: bool, squared: bool) -> Tensor:
        return widened(Cdist.fake(x1, x2, p, allow_mm, squared))


class Pdist:
    schema = "_pdist(Tensor x, float p) -> Tensor"

    @staticmethod
    def fake(x: Tensor, p: float) -> Tensor:
        _checks.check_metric(p, squared=False)
        return x.new_empty(_checks.condensed_shape(x))

    @staticmethod
    def save(ctx: Any, args: tuple[Any, ...], output: Tensor) -> Saved:
        x, p = args
        return Cdist.save(ctx, (x, None, p, True, False), output)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:
        return pairwise_vjp(grad_output, *ctx.saved_tensors, *ctx.options, True, False, None, None)[0], None

    jvp = staticmethod(Cdist.jvp)

    @staticmethod
    def vmap(op: Op, size: int, dims: Dims, x: Tensor, p: float) -> tuple[Tensor, int]:
        x = mapped_first(x, dims[0])
        _checks.check_rank(x.shape[1:])
        return op(x, p), 0

    @staticmethod
    def autocast(op: Op, x: Tensor, p: float) -> Tensor:
        return op(widened(x), p)


class Pairwise:
    """cdist, or pdist without x2, in any form of csrc/core/forms.h and with a result of this type."""

    schema = (
        "_pairwise(Tensor x1, Tensor? x2, float p, bool allow_mm, bool squared, int form, ScalarType dtype, "
        "Tensor? prepared2=None) -> Tensor"
    )

    @staticmethod
    def fake(x1: Tensor, x2: Tensor | None, p: float, allow_mm: bool, squared: bool, *rest: Any) -> Tensor:
        _checks.check_metric(p, squared)
        return x1.new_empty(_checks.pair_shape(x1, x2), dtype=rest[1])

    @staticmethod
    def save(ctx: Any, args: tuple[Any, ...], output: Tensor) -> Saved:
        ctx.factor = 0.5 if args[5] == COSINE else 1
        return Cdist.save(ctx, args[:5], output)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:
        gradients = (
            Pdist.backward(ctx, grad_output) if ctx.saved_tensors[1] is None else Cdist.backward(ctx, grad_output)
        )
        return *(x if x is None or ctx.factor == 1 else x * ctx.factor for x in gradients[:2]), *(None,) * 6

    @staticmethod
    def jvp(ctx: Any, saved: Saved, tangents: Changes) -> Tensor:
        return Cdist.jvp(ctx, saved, [x if x is None else x * ctx.factor for x in tangents])

    @staticmethod
    def vmap(op: Op, size: int, dims: Dims, x1: Tensor, x2: Tensor | None, *options: Any) -> tuple[Tensor, int]:
        if x2 is not None:
            return Cdist.vmap(op, size, dims, x1, x2, *options)
        return Pdist.vmap(lambda x, p: op(x, None, *options), size, dims, x1, options[0])

    @staticmethod
    def autocast(op: Op, x1: Tensor, x2: Tensor | None, *options: Any) -> Tensor:
        if x2 is not None and x1.dtype != x2.dtype:
            x1, x2 = widened(x1), widened(x2)
        return op(x1, x2, *options[:4], computing_type(options[4]), options[5])


def _of_directions(values: Sequence[Any]) -> Sequence[Any]:
    """Picks the directions' values from one for each argument of PairwiseVjp. CdistBackward has no directions."""
    return values[9:] if len(values) == 11 else ()


class CdistBackward:
    """A vjp without directions, whose rules it shares. A gradient that is not needed comes back empty.

    With `are_added`, x1 and x2 are one variable. The kernel may then move terms from one gradient to the other, and the
    rules hold for their sum.
    """

    schema = (
        "_cdist_backward(Tensor upstream, Tensor x1, Tensor x2, Tensor? distances, float p, bool allow_mm, "
        "bool squared, bool need1, bool need2, bool are_added=False) -> (Tensor, Tensor)"
    )

    @staticmethod
    def fake(weights: Tensor, x1: Tensor, x2: Any, *rest: Any) -> tuple[Tensor, Tensor]:
        need1, need2 = rest[4:6]
        return x1.new_empty(x1.shape if need1 else 0), x1.new_empty(x2.shape if need2 else 0)

    @staticmethod
    def save(ctx: Any, args: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> Saved:
        ctx.set_materialize_grads(False)
        ctx.options, ctx.sides, ctx.count = args[4:7], args[7:9], len(args)
        return *args[:4], *_of_directions(args)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Gradients:
        cotangents = calculus.needed(cotangents, ctx.sides)
        if not calculus.any_given(cotangents):
            return (None,) * ctx.count
        weights, x1, x2, distances, *directions = ctx.saved_tensors
        site, needs = Site.of_pairs(x1, x2, distances, ctx.options), ctx.needs_input_grad
        needs = *needs[:4], *_of_directions(needs)
        gradients = calculus.vjp_gradients(site, widened(weights), directions, cotangents, needs)
        return *gradients[:4], *(None,) * (ctx.count - 4 - len(directions)), *gradients[4 : 4 + len(directions)]

    @staticmethod
    def jvp(ctx: Any, saved: Saved, tangents: Changes) -> tuple[Tensor, ...]:
        weights, x1, x2, distances, *directions = saved
        site = Site.of_pairs(x1, x2, distances, ctx.options)
        tangents = *tangents[:4], *_of_directions(tangents)
        sides = calculus.vjp_tangents(site, widened(weights), directions, tangents, ctx.sides)
        return calculus.as_vjp_results(sides, (x1, x2), ctx.sides)

    @staticmethod
    def vmap(op: Op, size: int, dims: Dims, *args: Any) -> tuple[tuple[Tensor, ...], Dims]:
        weights, x1, x2, *rest = mapped = repeated(size, dims, args)
        gradients = op(weights, *aligned((x1, x2)), *rest[:6], *aligned(_of_directions(mapped)))
        return mapped_gradients(gradients, (x1, x2), rest[4:6])


class PairwiseVjp(CdistBackward):
    """_higher_order/terms.py defines this op and the next."""

    schema = (
        "_pull(Tensor weights, Tensor x1, Tensor? x2, Tensor? distances, float p, bool allow_mm, bool squared, "
        "bool need1, bool need2, Tensor? along1, Tensor? along2) -> (Tensor, Tensor)"
    )
    kernel = staticmethod(kernels.pairwise_vjp)


class PairwiseJvp:
    schema = (
        "_push(Tensor x1, Tensor? x2, Tensor? distances, Tensor along1, Tensor? along2, float p, bool allow_mm, "
        "bool squared) -> Tensor"
    )
    kernel = staticmethod(kernels.pairwise_jvp)

    @staticmethod
    def fake(x1: Tensor, x2: Tensor | None, *rest: Any) -> Tensor:
        return x1.new_empty(_checks.pair_shape(x1, x2))

    @staticmethod
    def save(ctx: Any, args: tuple[Any, ...], output: Tensor) -> Saved:
        ctx.set_materialize_grads(False)
        ctx.options = args[5:]
        return *args[:5], output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> Gradients:
        if grad_output is None:
            return (None,) * 8
        x1, x2, distances, *directions, output = ctx.saved_tensors
        site = Site.of_pairs(x1, x2, distances, ctx.options)
        return *calculus.jvp_gradients(site, directions, output, grad_output, ctx.needs_input_grad), None, None, None

    @staticmethod
    def jvp(ctx: Any, saved: Saved, tangents: Changes) -> Tensor:
        x1, x2, distances, *directions, output = saved
        return calculus.jvp_tangent(Site.of_pairs(x1, x2, distances, ctx.options), directions, output, tangents)

    @staticmethod
    def vmap(op: Op, size: int, dims: Dims, *args: Any) -> tuple[Tensor, int]:
        x1, x2, distances, directions1, directions2, *options = repeated(size, dims, args)
        return op(*aligned((x1, x2)), distances, *aligned((directions1, directions2)), *options), 0


cdist = define(Cdist)
cdist_widened = define(CdistWidened)
pdist = define(Pdist)
pairwise = define(Pairwise)
cdist_backward = define(CdistBackward)
pairwise_vjp = define(PairwiseVjp)
pairwise_jvp = define(PairwiseJvp)
