"""Gathering rows by index, and its transpose. define.py says what each rule is.

torch's own pair would do, but its sum uses floating-point atomics on a GPU. A negative index takes no part.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._higher_order.calculus import Gradients
from .._native import OPS, computing_type
from .batching import Dims, looped
from .define import Op, Saved, define


class _OverRows:
    @staticmethod
    def save(ctx: Any, args: tuple[Any, ...], output: Tensor) -> Saved:
        ctx.rows = args[0].shape[0], output.shape[0]
        return (args[1],)

    @staticmethod
    def vmap(op: Op, size: int, dims: Dims, values: Tensor, index: Tensor, *rest: Any) -> tuple[Any, Any]:
        if dims[0] is None or dims[1] is not None:
            return looped(op, size, dims, values, index, *rest)
        values = values.movedim(dims[0], 1)
        return op(values.flatten(1), index, *rest).unflatten(1, values.shape[1:]), 1


class GatherRows(_OverRows):
    schema = "_gather_rows(Tensor values, Tensor index) -> Tensor"

    @staticmethod
    def kernel(values: Tensor, index: Tensor) -> Tensor:
        if len(index) < len(values):
            return values.index_select(0, index.clamp(min=0)).masked_fill_(index.unsqueeze(-1) < 0, 0)
        # A row of zeros for the negative indices costs less than a second pass over the larger result.
        extended = values.new_zeros(values.shape[0] + 1, values.shape[1])
        extended[1:] = values
        return extended.index_select(0, (index + 1).clamp_(min=0))

    @staticmethod
    def fake(values: Tensor, index: Tensor) -> Tensor:
        return values.new_empty(index.shape[0], values.shape[1])

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:
        return sum_rows(grad_output, *ctx.saved_tensors, ctx.rows[0]), None

    @staticmethod
    def jvp(ctx: Any, saved: Saved, tangents: Sequence[Tensor]) -> Tensor:
        return gather_rows(tangents[0], *saved)


class SumRows(_OverRows):
    schema = "_sum_rows(Tensor values, Tensor index, SymInt rows) -> Tensor"

    @staticmethod
    def kernel(values: Tensor, index: Tensor, rows: int) -> Tensor:
        # The gradient of -|value - y|^2 / 2 at y = 0 is the value, so the backward of a search adds these up.
        origins = values.new_zeros(1, values.shape[1]).expand(rows, -1)
        weights = values.new_full((), -0.5, dtype=computing_type(values.dtype)).expand(index.shape)
        return OPS._search_backward(values, origins, weights, None, index, None, None, None, 2.0, True, False, True)[1]

    @staticmethod
    def fake(values: Tensor, index: Tensor, rows: int) -> Tensor:
        return values.new_empty(rows, values.shape[1])

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:
        return gather_rows(grad_output, *ctx.saved_tensors), None, None

    @staticmethod
    def jvp(ctx: Any, saved: Saved, tangents: Sequence[Tensor]) -> Tensor:
        return sum_rows(tangents[0], *saved, ctx.rows[1])


gather_rows = define(GatherRows)
sum_rows = define(SumRows)
