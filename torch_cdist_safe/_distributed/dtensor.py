"""cdist of DTensors. Each rank computes its own block of the matrix: inputs may be sent, but the matrix never is."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .. import _checks

Placements = tuple[Placement, ...]
# For each dimension of the mesh, the dimension of the matrix that it cuts, counted from the end.
Cuts = Sequence[int | None]

_ROWS, _COLUMNS = -2, -1


class _Layout(NamedTuple):
    """How one of the three tensors of a call is spread over the ranks."""

    mesh: DeviceMesh
    shape: tuple[int, ...]
    outside: Placements  # as the caller sees it
    read: Placements  # what a block of the matrix needs of it
    written: Placements  # what a block yields for it: only a part of a sum, where several blocks read the same rows


def _layout_if_unedited(ctx: Any) -> _Layout:
    """Editing a DTensor in place leaves the version of its local tensor as it was, so the local op cannot tell."""
    _ = ctx.saved_tensors
    return ctx.layout


class _ToLocal(torch.autograd.Function):
    """This and _FromLocal are each other's backward. DTensor's own pair does not promise second derivatives."""

    @staticmethod
    def forward(ctx: Any, x: DTensor, layout: _Layout) -> Tensor:
        ctx.layout = layout
        ctx.save_for_backward(x)
        return x.redistribute(layout.mesh, layout.read).to_local().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[DTensor, None]:
        return _FromLocal.apply(gradient, _layout_if_unedited(ctx)), None


class _FromLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, layout: _Layout) -> DTensor:
        ctx.layout = layout
        like = torch.empty(layout.shape, device="meta")
        local = local.detach().contiguous()
        x = DTensor.from_local(local, layout.mesh, layout.written, shape=like.shape, stride=like.stride())
        if layout.written != layout.outside:
            x = x.redistribute(layout.mesh, layout.outside)
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx: Any, gradient: DTensor) -> tuple[Tensor, None]:
        return _ToLocal.apply(gradient, _layout_if_unedited(ctx)), None


def _dims_in_matrix(x: DTensor, rows: int, shape: Sequence[int]) -> dict[int, int]:
    """The dimension of the matrix along which each of x runs. The features and broadcast batches have none."""
    batch = {x.dim() + dim: dim for dim in range(-x.dim(), _ROWS) if x.shape[dim] == shape[dim]}
    return {**batch, x.dim() - 2: rows}


def _cuts(x: DTensor, dims: dict[int, int]) -> Cuts:
    # Subclasses of Shard lay their rows out in other ways.
    return [dims.get(placement.dim % x.dim()) if type(placement) is Shard else None for placement in x.placements]


def _input_layout(x: DTensor, dims: dict[int, int], cuts: Cuts) -> _Layout:
    shards: dict[int | None, Placement] = {in_matrix: Shard(dim) for dim, in_matrix in dims.items()}
    return _Layout(
        x.device_mesh,
        x.shape,
        outside=tuple(Replicate() if placement.is_partial() else placement for placement in x.placements),
        read=tuple(shards.get(cut, Replicate()) for cut in cuts),
        written=tuple(shards.get(cut, Replicate() if cut is None else Partial()) for cut in cuts),
    )


def cdist(local_cdist: Callable[[Tensor, Tensor], Tensor], x1: Tensor, x2: Tensor) -> Tensor:
    if not (isinstance(x1, DTensor) and isinstance(x2, DTensor)):
        raise RuntimeError(
            f"x1 and x2 must both be DTensors or neither, but are {type(x1).__name__} and {type(x2).__name__}. "
            "DTensor.from_local(x, mesh) wraps a tensor that every rank holds."
        )
    if x1.device_mesh != x2.device_mesh:
        raise RuntimeError(f"x1 and x2 must be on the same mesh, but are on {x1.device_mesh} and {x2.device_mesh}")
    _checks.check_ranks(x1.shape, x2.shape)
    shape = (*_checks.broadcast_batch(x1, x2), x1.shape[-2], x2.shape[-2])
    dims1, dims2 = _dims_in_matrix(x1, _ROWS, shape), _dims_in_matrix(x2, _COLUMNS, shape)
    cuts = [cut1 or cut2 for cut1, cut2 in zip(_cuts(x1, dims1), _cuts(x2, dims2), strict=True)]

    block = local_cdist(
        _ToLocal.apply(x1, _input_layout(x1, dims1, cuts)), _ToLocal.apply(x2, _input_layout(x2, dims2, cuts))
    )
    placements = tuple(Replicate() if cut is None else Shard(len(shape) + cut) for cut in cuts)
    return _FromLocal.apply(block, _Layout(x1.device_mesh, shape, placements, placements, placements))
