"""The op that prepares rows for the cosine distance. define.py says what each rule is."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _checks
from .._higher_order.calculus import Gradients
from .._native import computing_type, widened
from .batching import Dims, mapped_first
from .define import Op, Saved, define


def _centred(values: Tensor, centres: bool) -> Tensor:
    return values - values.mean(-1, keepdim=True) if centres else values


def unit_rows_vjp(
    rows: Tensor, inverse: Tensor, centres: bool, of_rows: Tensor, of_inverse: Tensor | None = None
) -> Tensor:
    rows = rows.nan_to_num(0)  # a row of padding may be NaN
    radial = (rows * of_rows).sum(-1, keepdim=True)
    radial = radial if of_inverse is None else radial + of_inverse * inverse
    return _centred(torch.addcmul(of_rows, rows, radial, value=-1), centres) * inverse


def unit_rows_jvp(rows: Tensor, inverse: Tensor, centres: bool, tangent: Tensor) -> tuple[Tensor, Tensor]:
    rows = rows.nan_to_num(0)
    change = _centred(widened(tangent), centres) * inverse
    radial = (rows * change).sum(-1, keepdim=True)
    return change - rows * radial, -inverse * radial


class UnitRows:
    """Gives the rows at unit length, and their inverse norms, which are 0 for a row that is zero or not finite.

    The derivatives are written in terms of those two results, and so hold at every order.
    """

    schema = "_unit_rows(Tensor x, bool centres) -> (Tensor, Tensor)"

    @staticmethod
    def fake(x: Tensor, centres: bool) -> tuple[Tensor, Tensor]:
        _checks.distance_shape(x, x)
        dtype = computing_type(x.dtype)
        return x.new_empty(x.shape, dtype=dtype), x.new_empty(*x.shape[:-1], 1, dtype=dtype)

    @staticmethod
    def save(ctx: Any, args: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> Saved:
        ctx.set_materialize_grads(False)
        ctx.dtype, ctx.centres = args[0].dtype, args[1]
        return output

    @staticmethod
    def backward(ctx: Any, of_rows: Tensor | None, of_inverse: Tensor | None) -> Gradients:
        rows, inverse = ctx.saved_tensors
        of_rows = torch.zeros_like(rows) if of_rows is None else of_rows
        return unit_rows_vjp(rows, inverse, ctx.centres, of_rows, of_inverse).to(ctx.dtype), None

    @staticmethod
    def jvp(ctx: Any, saved: Saved, tangents: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        return unit_rows_jvp(saved[0], saved[1], ctx.centres, tangents[0])

    @staticmethod
    def vmap(op: Op, size: int, dims: Dims, x: Tensor, centres: bool) -> tuple[tuple[Tensor, Tensor], Dims]:
        x = mapped_first(x, dims[0])
        _checks.check_rank(x.shape[1:])
        return op(x, centres), (0, 0)


unit_rows = define(UnitRows)
