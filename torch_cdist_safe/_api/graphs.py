"""knn_graph and radius_graph, with the arguments and the edge order of torch_cluster."""

from typing import SupportsFloat, SupportsIndex

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from .._ops.define import is_making_graph
from . import arguments
from .radius import radius
from .search import knn

_FLOWS = ("source_to_target", "target_to_source")


def _points(x: Tensor, flow: str) -> Tensor:
    arguments.check_tensor("x", x)
    if flow not in _FLOWS:
        raise ValueError(f"flow must be one of {', '.join(_FLOWS)}, but is {flow!r}")
    if x.dim() not in (1, 2):
        raise RuntimeError(f"x must have shape (N, D) or (N,), but has {tuple(x.shape)}")
    return x.detach() if x.dim() == 2 else x.detach().unsqueeze(-1)


def _check_batch_values(batch: Tensor, batch_size: int | None) -> None:
    falls = (batch[1:] < batch[:-1]).nonzero()
    if len(falls):
        row = int(falls[0])
        raise RuntimeError(f"batch must be sorted, but goes from {batch[row]} to {batch[row + 1]} at row {row + 1}")
    if batch_size is not None and len(batch) and batch[-1] >= batch_size:
        raise RuntimeError(f"batch holds cloud {batch[-1]}, but batch_size is {batch_size}")


def _offsets(x: Tensor, batch: Tensor | None, batch_size: SupportsIndex | None) -> Tensor | None:
    """Turns `batch` into offsets. Empty clouds pad them to one for each row, so that no size depends on the data."""
    size = None if batch_size is None else arguments.count("batch_size", batch_size)
    if batch is None:
        return None
    arguments.check_tensor("batch", batch)
    if batch.dtype not in (torch.int32, torch.int64):
        raise RuntimeError(f"batch must be int32 or int64, but is {batch.dtype}")
    if batch.shape != x.shape[:1] or batch.device != x.device:
        raise RuntimeError(
            f"batch must have shape ({x.shape[0]},) on {x.device}, but has {tuple(batch.shape)} on {batch.device}"
        )
    if not is_making_graph():
        _check_batch_values(batch, size)
    clouds = (batch != torch.cat((batch[:1], batch[:-1]))).long().cumsum(0)
    return clouds.new_zeros(x.shape[0] + 1).scatter_add(0, clouds + 1, torch.ones_like(clouds)).cumsum(0)


def _in_flow(centres: Tensor, neighbours: Tensor, flow: str) -> Tensor:
    return torch.stack((neighbours, centres) if flow == _FLOWS[0] else (centres, neighbours))


def knn_graph(
    x: Tensor,
    k: SupportsIndex,
    batch: Tensor | None = None,
    loop: bool = False,
    flow: str = "source_to_target",
    cosine: bool = False,
    *,
    batch_size: SupportsIndex | None = None,
) -> Tensor:
    """The edges from each point's k nearest neighbours to it, as (2, E) int64, grouped by that point, nearest first.

    Args:
        x: shape (N, D).
        k: the number of neighbours. A point in a cloud that is too small gets fewer edges.
        batch: the cloud of each point, sorted. Edges stay within a cloud.
        loop: whether a point may be its own neighbour.
        flow: "source_to_target" puts the neighbours in row 0, and "target_to_source" in row 1.
        cosine: use the cosine distance instead of the Euclidean one.
        batch_size: the number of clouds. It is only checked.
    """
    if stand_ins := arguments.stand_ins(x, k, batch, batch_size):
        return handle_torch_function(knn_graph, stand_ins, x, k, batch, loop, flow, cosine, batch_size=batch_size)
    x = _points(x, flow)
    ptr = _offsets(x, batch, batch_size)
    slots = k if is_making_graph() else min(arguments.count("k", k), x.shape[0])
    indices = knn(x, x, slots, exclude_self=not loop, ptr1=ptr, ptr2=ptr, metric="cosine" if cosine else None).indices
    centres, places = (indices >= 0).nonzero().unbind(1)
    return _in_flow(centres, indices[centres, places], flow)


def radius_graph(
    x: Tensor,
    r: SupportsFloat,
    batch: Tensor | None = None,
    loop: bool = False,
    max_num_neighbors: SupportsIndex | None = None,
    flow: str = "source_to_target",
    *,
    batch_size: SupportsIndex | None = None,
) -> Tensor:
    """The edges to each point from those at most r away, as (2, E) int64, grouped by that point.

    `max_num_neighbors` keeps each point's nearest, and by default all are kept. The other arguments are `knn_graph`'s.
    """
    if stand_ins := arguments.stand_ins(x, batch, max_num_neighbors, batch_size):
        args = x, r, batch, loop, max_num_neighbors, flow
        return handle_torch_function(radius_graph, stand_ins, *args, batch_size=batch_size)
    x = _points(x, flow)
    ptr = _offsets(x, batch, batch_size)
    cap = None if max_num_neighbors is None else arguments.count("max_num_neighbors", max_num_neighbors)
    centres, neighbours = radius(x, x, r, exclude_self=not loop, ptr1=ptr, ptr2=ptr, k=cap).edge_index.unbind(0)
    return _in_flow(centres, neighbours, flow)
