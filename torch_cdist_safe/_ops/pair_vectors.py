"""The vectors `x2[cols] - x1[rows] + shifts @ cell` of periodic pairs. define.py says what each rule is.

They are linear in the points and the cell. A spare entry has -1 for its row and its column, and its vector is 0.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._higher_order.calculus import Gradients
from .._higher_order.site import Changes
from .batching import looped
from .define import Saved, define
from .rows import sum_rows


def _cell_gradient(of_vectors: Tensor, cell: Tensor, ptr1: Tensor | None, rows: Tensor, shifts: Tensor) -> Tensor:
    if cell.dim() == 2 or ptr1 is None:
        return (shifts.double().mT @ of_vectors.double()).view(cell.shape)
    clouds = torch.searchsorted(ptr1[:-1].long().contiguous(), rows.contiguous(), right=True) - 1
    products = shifts.double().unsqueeze(-1) * of_vectors.unsqueeze(1)
    return sum_rows(products.flatten(1), clouds, cell.shape[0]).view(cell.shape)


def pair_vectors_vjp(of_vectors: Tensor, args: Sequence[Any], needs: Sequence[bool]) -> list[Tensor | None]:
    """The gradients of x1, x2 and the cell, given the op's arguments."""
    x1, x2, cell, ptr1, rows, cols, shifts = args
    return [
        -sum_rows(of_vectors, rows, x1.shape[0]) if needs[0] else None,
        sum_rows(of_vectors, cols, x2.shape[0]) if needs[1] else None,
        _cell_gradient(of_vectors, cell, ptr1, rows, shifts) if needs[2] else None,
    ]


class PairVectors:
    """The points are in the computing type, and the cell is float64."""

    schema = (
        "_pair_vectors(Tensor x1, Tensor x2, Tensor cell, Tensor? ptr1, Tensor rows, Tensor cols, Tensor shifts) "
        "-> Tensor"
    )
    vmap = staticmethod(looped)

    @staticmethod
    def fake(x1: Tensor, *rest: Any) -> Tensor:
        return x1.new_empty(rest[-1].shape)

    @staticmethod
    def save(ctx: Any, args: tuple[Any, ...], output: Tensor) -> Saved:
        return args

    @staticmethod
    def backward(ctx: Any, of_vectors: Tensor) -> Gradients:
        return *pair_vectors_vjp(of_vectors, ctx.saved_tensors, ctx.needs_input_grad), None, None, None, None

    @staticmethod
    def jvp(ctx: Any, saved: Saved, tangents: Changes) -> Tensor:
        return pair_vectors(*tangents[:3], *saved[3:])


pair_vectors = define(PairVectors)
