"""Casts, lays out, normalises and packs the x2 of cdist_chunks once, where each block's cdist would do so again."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function_variadic

from .._native import COSINE, HALF_TYPES, UNTRACED_OPS, computing_type, distinct_part, widened
from .._ops import pairwise as ops
from .._ops.define import is_plain_eager, version_of
from .._ops.unit_rows import UnitRows, unit_rows
from . import arguments, fallback, metrics

# Smaller blocks are limited by reading x2, which its packed rows would not speed up.
_MIN_ROWS_TO_PACK = 64


def _needs_copy(x: Tensor) -> bool:
    return x.dtype in HALF_TYPES or (x.shape[-1] > 1 and x.stride(-1) != 1)


def may_pack(x2: Tensor, rows: int, metric: metrics.Metric, compute_mode: str) -> bool:
    """For blocks of so many rows. bfloat16 results take a cheaper format, which is packed for each block."""
    is_product = x2.is_cuda and metric.p == 2 and arguments.allows_mm(compute_mode) and x2.dtype != torch.bfloat16
    return is_product and x2.dim() == 2 and rows >= _MIN_ROWS_TO_PACK


def can_reuse(x1: Tensor, x2: Tensor, metric: metrics.Metric, packs: bool) -> bool:
    """Whether x2 needs preparing, and the result can be kept without hiding a call of cdist from anything."""
    if not is_plain_eager() or has_torch_function_variadic(x1, x2) or fallback.is_needed(x2):
        return False
    if x2.layout != torch.strided or x2.numel() == 0:
        return False
    return packs or _needs_copy(x2) or metric.form == COSINE


class _KnownUnitRows(torch.autograd.Function):
    """unit_rows with known results. Backward frees what its node saved, so each block needs a node of its own."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, centres: bool, rows: Tensor, inverse: Tensor) -> tuple[Tensor, Tensor]:
        output = rows.detach(), inverse.detach()
        ctx.save_for_backward(*UnitRows.save(ctx, (x, centres), output))
        return output

    @staticmethod
    def backward(ctx: Any, of_rows: Tensor | None, of_inverse: Tensor | None) -> tuple[Tensor | None, ...]:
        return *UnitRows.backward(ctx, of_rows, of_inverse), None, None


def _in_kernel_layout(x: Tensor) -> Tensor:
    """The computing type, with adjacent features. What x repeats by a stride of 0 is copied once."""
    return (
        distinct_part(x).to(computing_type(x.dtype), memory_format=torch.contiguous_format, copy=True).expand(x.shape)
    )


class _KnownCopy(torch.autograd.Function):
    """_in_kernel_layout with a known result. Each repeat of a row keeps its own gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, copy: Tensor) -> Tensor:
        ctx.dtype = x.dtype
        return copy.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.to(ctx.dtype), None


class ReusedRows:
    def __init__(self, x2: Tensor, metric: metrics.Metric, compute_mode: str, packs: bool) -> None:
        self._x2, self._metric, self._allow_mm = x2, metric, arguments.allows_mm(compute_mode)
        self._packs = packs
        self._packed: Tensor | None = None
        self._version: int | None = None
        self._parts: tuple[Tensor, ...] = ()

    def _rows(self) -> Tensor:
        x2, is_cosine, centres = self._x2, self._metric.form == COSINE, self._metric.centres
        if not self._parts or self._version != version_of(x2):
            self._parts, self._packed, self._version = (), None, version_of(x2)
            # What is made in inference mode could not be used in a later block with gradients.
            with torch.inference_mode(False), torch.no_grad():
                if is_cosine:
                    self._parts = unit_rows(x2, centres)
                else:
                    self._parts = (_in_kernel_layout(x2) if _needs_copy(x2) else x2,)
                if self._packs:
                    packed = UNTRACED_OPS.prepare_distances(self._parts[0], self._metric.p)
                    self._packed = packed if len(packed) else None
        if self._parts[0] is x2 or not (x2.requires_grad and torch.is_grad_enabled()):
            return self._parts[0]
        return _KnownUnitRows.apply(x2, centres, *self._parts)[0] if is_cosine else _KnownCopy.apply(x2, *self._parts)

    def distances_from(self, x1: Tensor) -> Tensor:
        p, squared, form, _ = self._metric
        rows1, rows2 = widened(metrics.rows_for(self._metric, x1)), self._rows()
        block = ops.pairwise(rows1, rows2, p, self._allow_mm, squared, form, x1.dtype, self._packed)
        if block.grad_fn is not None and self._x2.requires_grad:
            block.grad_fn.register_prehook(self._forget)
        return block

    def _forget(self, _: object) -> None:
        """After a backward, a fused optimiser may change x2 but not its version."""
        self._parts = ()
