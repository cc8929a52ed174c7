"""The registered ops and their derivative rules. Saved torch.export programs store these schemas: never change one."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from . import _checks, _kernels, _registration, _vmap
from ._native import HALF_TYPES


def widen_both(x1: Tensor, x2: Tensor) -> tuple[Tensor, Tensor]:
    """What autocast does to the inputs. Two views of one tensor each need a cast of their own in the graph."""
    wide1 = x1.float() if x1.dtype in HALF_TYPES else x1
    if x2 is x1:
        return wide1, wide1
    return wide1, x2.float() if x2.dtype in HALF_TYPES else x2


def _unsupported(what: str) -> Any:
    def refuse(*args: Any) -> NoReturn:
        raise NotImplementedError(f"torch_cdist_safe.cdist does not support {what}")

    return staticmethod(refuse)


def _fake_cdist(x1: Tensor, x2: Tensor, p: float, allow_mm: bool, squared: bool) -> Tensor:
    _checks.check_metric(p, squared)
    return x1.new_empty(_checks.distance_shape(x1, x2))


class _CdistRules:
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x1, x2, p, _, squared = inputs
        ctx.options = inputs[2:]
        ctx.save_for_backward(x1, x2, output if _kernels.reuses_distances(output.dtype, p, squared) else None)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        need1, need2 = ctx.needs_input_grad[:2]
        grad1, grad2 = cdist_backward(upstream, *ctx.saved_tensors, *ctx.options, need1, need2)
        return grad1 if need1 else None, grad2 if need2 else None, None, None, None

    jvp = _unsupported("forward-mode derivatives")

    @staticmethod
    def vmap(info: Any, dims: _vmap.Dims, *args: Any) -> tuple[Tensor, int]:
        return _vmap.forward(cdist, dims, *args)


def _fake_cdist_backward(upstream: Tensor, x1: Tensor, x2: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    need1, need2 = rest[-2:]
    return x1.new_empty(x1.shape if need1 else 0), x2.new_empty(x2.shape if need2 else 0)


class _BackwardRules:
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        pass

    backward = jvp = _unsupported("second derivatives")

    @staticmethod
    def vmap(info: Any, dims: _vmap.Dims, *args: Any) -> tuple[tuple[Tensor, ...], _vmap.Dims]:
        return _vmap.backward(cdist_backward, info.batch_size, dims, *args)


cdist = _registration.define(
    "cdist",
    "(Tensor x1, Tensor x2, float p=2.0, bool allow_mm=True, bool squared=False) -> Tensor",
    _kernels.cdist,
    _fake_cdist,
    _CdistRules,
)

# A gradient that is not needed comes back empty.
cdist_backward = _registration.define(
    "_cdist_backward",
    "(Tensor upstream, Tensor x1, Tensor x2, Tensor? distances, float p, bool allow_mm, bool squared, bool need1, "
    "bool need2) -> (Tensor, Tensor)",
    _kernels.cdist_backward,
    _fake_cdist_backward,
    _BackwardRules,
)


def _cdist_under_autocast(x1: Tensor, x2: Tensor, *options: Any) -> Tensor:
    with torch.autocast(x1.device.type, enabled=False):
        return cdist(*widen_both(x1, x2), *options)


for _key in ("AutocastCPU", "AutocastCUDA"):
    _registration.library.impl("cdist", _cdist_under_autocast, _key)
