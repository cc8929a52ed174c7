"""The ops of kernel_matmul and logsumexp, and their derivatives. define.py says what each rule is.

The scale is (..., 1, 1) or (..., 1, D), and v is (..., N, E). For logsumexp, v is the bias, with one column. The scale,
the results and all gradients are in the computing type. Bit n of `needs` asks for the gradient of argument n, and one
that is not needed comes back empty.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _checks
from .._higher_order import reductions
from .._higher_order.calculus import Gradients, any_given
from .._higher_order.profiles import EXPONENTIAL
from .._higher_order.site import Changes
from .._native import widened
from .batching import Dims, aligned, mapped_first, mapped_gradients, repeated, with_rank
from .define import Op, Saved, define

_ARGUMENTS = 5  # x1, x2, the scale, v and grad_output, as in _higher_order/reductions.py
_NO_DIRECTIONS = (None,) * _ARGUMENTS


def _bits(needs: Sequence[bool]) -> int:
    return sum(need << place for place, need in enumerate(needs))


def _flags(bits: int, count: int = _ARGUMENTS) -> list[bool]:
    return [bool(bits >> place & 1) for place in range(count)]


def _needed(results: Changes, needs: Sequence[bool]) -> Gradients:
    return tuple(result if need else None for result, need in zip(results, needs, strict=False))


def _unstacked(stacks: Changes) -> list[Changes]:
    order = max((stack.shape[-3] for stack in stacks if stack is not None), default=0)
    return [[None if stack is None else stack.select(-3, n) for stack in stacks] for n in range(order)]


def _stacked(changes: Changes) -> Tensor | None:
    """One argument's part of each direction, where None is zero."""
    given = [widened(change) for change in changes if change is not None]
    if not given:
        return None
    return torch.stack([torch.zeros_like(given[0]) if change is None else widened(change) for change in changes], -3)


def _derivative(ctx: Any, arguments: Saved, directions: Sequence[Changes], needs: Sequence[bool]) -> Sequence[Tensor]:
    return reduce_derivative(*arguments, *map(_stacked, zip(*directions, strict=True)), *ctx.options, _bits(needs))


def _gradients(ctx: Any, arguments: Saved, stacks: Changes, cotangents: Changes, needs: Sequence[bool]) -> Gradients:
    """The gradients of the arguments and directions. Derivatives commute, so the cotangents are one more direction."""
    cotangents = _needed((*cotangents, None), ctx.needs)
    of_arguments: Gradients = _NO_DIRECTIONS
    of_stacks: Gradients = _NO_DIRECTIONS
    directions = _unstacked(stacks)
    if any_given(cotangents) and any(needs[:_ARGUMENTS]):
        of_arguments = _needed(_derivative(ctx, arguments, [*directions, cotangents], needs[:_ARGUMENTS]), needs)
    if any_given(cotangents) and any(stack_needs := needs[_ARGUMENTS:]):
        others = ([*directions[:n], *directions[n + 1 :], cotangents] for n in range(len(directions)))
        parts = zip(
            *(_needed(_derivative(ctx, arguments, rest, stack_needs), stack_needs) for rest in others), strict=True
        )
        of_stacks = tuple(map(_stacked, parts))
    return *of_arguments, *of_stacks


def _tangents(ctx: Any, arguments: Saved, stacks: Changes, tangents: Changes, stack_tangents: Changes) -> list[Tensor]:
    directions = _unstacked(stacks)
    changed = [[*directions[:n], new, *directions[n + 1 :]] for n, new in enumerate(_unstacked(stack_tangents))]
    if any_given(tangents):
        changed.append([*directions, tangents])
    parts = zip(*(_derivative(ctx, arguments, each, ctx.needs) for each in changed), strict=True)
    return [sum(part[1:], part[0]) for part in parts]


def _fake_gradients(arguments: Sequence[Tensor], needs: int) -> tuple[Tensor, ...]:
    wanted = zip(arguments, _flags(needs), strict=False)
    return tuple(arguments[reductions.SCALE].new_empty(x.shape if need else 0) for x, need in wanted)


class Reduce:
    """The second result holds what backward needs of each row's logsumexp. For a kernel it has no columns."""

    schema = (
        "_reduce(Tensor x1, Tensor x2, Tensor scale, Tensor v, int profile, float p, bool squared) -> (Tensor, Tensor)"
    )

    @staticmethod
    def fake(
        x1: Tensor, x2: Tensor, scale: Tensor, v: Tensor, profile: int, p: float, squared: bool
    ) -> tuple[Tensor, Tensor]:
        _checks.check_metric(p, squared)
        rows = _checks.reduction_pairs(x1, x2, scale, v, is_kernel=profile != EXPONENTIAL)[:-1]
        return scale.new_empty((*rows, v.shape[-1])), scale.new_empty((*rows, 2 if profile == EXPONENTIAL else 0))

    @staticmethod
    def save(ctx: Any, args: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> Saved:
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(output[1])
        ctx.options = args[4:]
        return *args[:4], output[1]

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None, _: None) -> Gradients:
        if grad_output is None:
            return (None,) * 7
        *inputs, normalisers = ctx.saved_tensors
        needs = ctx.needs_input_grad[:4]
        gradients = reduce_backward(*inputs, grad_output, normalisers, *ctx.options, _bits(needs))
        return *_needed(gradients, needs), None, None, None

    @staticmethod
    def jvp(ctx: Any, saved: Saved, tangents: Changes) -> Gradients:
        *inputs, normalisers = saved
        # The gradient by grad_output does not depend on it, so only its shape counts.
        grad_output = normalisers.new_zeros(()).expand(*normalisers.shape[:-1], inputs[reductions.V].shape[-1])
        needs = _flags(1 << reductions.GRAD_OUTPUT)
        return _derivative(ctx, (*inputs, grad_output), [(*tangents[:4], None)], needs)[reductions.GRAD_OUTPUT], None

    @staticmethod
    def vmap(op: Op, size: int, dims: Dims, *args: Any) -> tuple[tuple[Tensor, Tensor], Dims]:
        tensors = [mapped_first(tensor, dim) for tensor, dim in zip(args[:4], dims, strict=False)]
        _checks.check_ranks(tensors[0].shape[1:], tensors[1].shape[1:])
        return op(*aligned(tensors), *args[4:]), (0, 0)

    @staticmethod
    def autocast(op: Op, x1: Tensor, x2: Tensor, scale: Tensor, v: Tensor, *options: Any) -> Any:
        if not x1.dtype == x2.dtype == v.dtype:
            x1, x2, v = widened(x1), widened(x2), widened(v)
        return op(x1, x2, scale, v, *options)


class ReduceBackward:
    """The normalisers only save work. They get no derivative, since the rules compute them again."""

    schema = (
        "_reduce_backward(Tensor x1, Tensor x2, Tensor scale, Tensor v, Tensor grad_output, Tensor normalisers, "
        "int profile, float p, bool squared, int needs) -> (Tensor, Tensor, Tensor, Tensor)"
    )

    @staticmethod
    def fake(*args: Any) -> tuple[Tensor, ...]:
        return _fake_gradients(args[:4], args[-1])

    @staticmethod
    def save(ctx: Any, args: tuple[Any, ...], output: tuple[Tensor, ...]) -> Saved:
        ctx.set_materialize_grads(False)
        ctx.options, ctx.needs = args[-4:-1], _flags(args[-1])
        return args[:_ARGUMENTS]

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Gradients:
        return _gradients(ctx, ctx.saved_tensors, (), cotangents, ctx.needs_input_grad[:_ARGUMENTS])

    @staticmethod
    def jvp(ctx: Any, saved: Saved, tangents: Changes) -> tuple[Tensor, ...]:
        return tuple(_tangents(ctx, saved, (), tangents[:_ARGUMENTS], ())[:4])

    @staticmethod
    def vmap(op: Op, size: int, dims: Dims, *args: Any) -> tuple[tuple[Tensor, ...], Dims]:
        tensors = repeated(size, dims[:6], args[:6])
        return mapped_gradients(op(*aligned(tensors), *args[6:]), tensors[:4], _flags(args[-1], 4))


class ReduceDerivative:
    """_higher_order/reductions.py defines this op. Directions are stacked in dimension -3. None stands for zeros."""

    schema = (
        "_reduce_derivative(Tensor x1, Tensor x2, Tensor scale, Tensor v, Tensor grad_output, Tensor? x1_directions, "
        "Tensor? x2_directions, Tensor? scale_directions, Tensor? v_directions, Tensor? grad_output_directions, "
        "int profile, float p, bool squared, int needs) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
    )

    @staticmethod
    def kernel(*args: Any) -> tuple[Tensor, ...]:
        profile, p, squared, needs = args[10:]
        return reductions.gradients(args[:5], args[5:10], profile, p, squared, _flags(needs))

    @staticmethod
    def fake(*args: Any) -> tuple[Tensor, ...]:
        return _fake_gradients(args[:5], args[-1])

    @staticmethod
    def save(ctx: Any, args: tuple[Any, ...], output: tuple[Tensor, ...]) -> Saved:
        return *ReduceBackward.save(ctx, args, output), *args[5:10]

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Gradients:
        saved = ctx.saved_tensors
        return *_gradients(ctx, saved[:5], saved[5:], cotangents, ctx.needs_input_grad[:10]), *(None,) * 4

    @staticmethod
    def jvp(ctx: Any, saved: Saved, tangents: Changes) -> tuple[Tensor, ...]:
        return tuple(_tangents(ctx, saved[:5], saved[5:], tangents[:5], tangents[5:10]))

    @staticmethod
    def vmap(op: Op, size: int, dims: Dims, *args: Any) -> tuple[tuple[Tensor, ...], Dims]:
        tensors = repeated(size, dims[:10], args[:10])
        rank = tensors[reductions.GRAD_OUTPUT].dim()
        stacks = [None if stack is None else with_rank(stack, rank + 1) for stack in tensors[5:]]
        return mapped_gradients(op(*aligned(tensors[:5]), *stacks, *args[10:]), tensors[:5], _flags(args[-1]))


reduce = define(Reduce)
reduce_backward = define(ReduceBackward)
reduce_derivative = define(ReduceDerivative)
