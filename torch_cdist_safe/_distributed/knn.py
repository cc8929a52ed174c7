"""distributed.knn: each rank searches its own shard, and all of them merge the lists."""

import math
from typing import Any, SupportsFloat, SupportsIndex, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from .._api import arguments, fallback, metrics, search
from .._api.pairwise import matrix_of
from .._api.search import Neighbours
from .._higher_order.blocks import block_of, blocks
from .._native import COSINE, PRODUCT, allocate, limits_in_force, widened
from .._ops.search import knn_gradients

Group: TypeAlias = "dist.ProcessGroup | None"  # a torch without distributed support has no such type

_LAST_KEY = torch.iinfo(torch.int64).max


class _Shared(torch.autograd.Function):
    """A tensor that all ranks hold, and each uses separately. This and _Summed are each other's backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Summed.apply(gradient, ctx.group), None


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Shared.apply(gradient, ctx.group), None


class _OfEdges(torch.autograd.Function):
    """Makes known distances differentiable. A slot with index -1 passes nothing, not even 0 times a NaN row."""

    @staticmethod
    def forward(
        ctx: Any, x1: Tensor, x2: Tensor, distances: Tensor, indices: Tensor, metric: metrics.Metric, normalizes: bool
    ) -> Tensor:
        distances = distances.clone()
        ctx.metric, ctx.normalizes = metric, normalizes
        ctx.save_for_backward(x1, x2, distances, indices)
        return distances

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x1, x2, *lists = ctx.saved_tensors
        metric, needs = ctx.metric, ctx.needs_input_grad[:2]
        normalization2 = ctx.normalizes, metric.centres, None
        return (
            knn_gradients(x1, x2, (grad_output, *lists), metric[:2], needs, metric.form, normalization2) + (None,) * 4
        )


def _recomputed_distances(x1: Tensor, x2: Tensor, indices: Tensor, metric: metrics.Metric, normalizes: bool) -> Tensor:
    """The distances of the lists, from calls whose shapes all ranks share.

    The last bits of the search's own distances depend on the size of the shard, so equal rows would not tie.
    """
    distances = x1.new_empty(indices.shape) if fallback.is_needed(x1) else allocate(x1, indices.shape)
    k, features = indices.shape[-1], x1.shape[-1]
    # `normalizes` may differ between ranks, so it must not change the blocks.
    gathered_bytes = x1.element_size() + (x2.element_size() if metric.form == COSINE or x2.dtype != x1.dtype else 0)
    if x2.shape[-2] > 0:
        capacity = limits_in_force().workspace_bytes // (k * (features * gathered_bytes + 16))
        for *batch, rows in blocks(indices.shape[:-1], capacity):
            neighbours = indices[(*batch, rows)].clamp(min=0)
            source = block_of(x2, (*batch, slice(None), slice(None))).expand(*neighbours.shape[:-2], -1, -1)
            others = source.gather(-2, neighbours.flatten(-2).unsqueeze(-1).expand(*source.shape[:-2], -1, features))
            own = block_of(x1, (*batch, rows, slice(None))).unsqueeze(-2)
            others = others.view(*neighbours.shape, features)
            others = metrics.rows_for(metric, others) if normalizes else widened(others)
            if metric.form == PRODUCT:
                distances[(*batch, rows)] = (own * others).sum(-1)
            else:
                distances[(*batch, rows)] = matrix_of(own, others, metric, arguments.NO_MM, x1.dtype).squeeze(-2)
    return distances.masked_fill_(indices < 0, -math.inf if metric.form == PRODUCT else math.inf)


def _sort_keys(distances: Tensor, indices: Tensor) -> Tensor:
    """Integers that sort numbers first, then NaN, then empty slots."""
    bits = distances.double().abs().view(torch.int64)
    bits = torch.where(distances < 0, -bits, bits)
    return bits.masked_fill(distances.isnan(), _LAST_KEY - 1).masked_fill_(indices < 0, _LAST_KEY)


def _gathered(x: Tensor, group: Group) -> Tensor:
    """The x of every rank, concatenated along the last dimension."""
    parts = [torch.empty_like(x) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, x, group=group)
    return torch.cat(parts, -1)


def knn(
    x1: Tensor,
    x2_shard: Tensor,
    k: SupportsIndex = 1,
    p: SupportsFloat = 2.0,
    *,
    squared: bool = False,
    group: Group = None,
    metric: str | None = None,
) -> Neighbours:
    """`knn` against the shards of all ranks, as if they were joined in rank order. Every rank must call it.

    All ranks get the same result. If they all then run backward on the same loss, each gets the whole gradient of x1
    and that of its own shard.

    Args:
        x1: shape (..., M, D), the same on every rank.
        x2_shard: shape (..., N, D). Only N may differ between ranks, and it may be 0.
        k, p, squared, metric: as in `knn`, the same on every rank.
        group: the process group. None is the default one.

    Returns:
        A named tuple of `distances` and int64 `indices`, each of shape (..., M, k). Indices count through all shards.
    """
    rank = dist.get_rank(group)
    if rank < 0:
        raise RuntimeError(f"rank {dist.get_rank()} is not in the group that it gave to knn")
    arguments.check_tensors(x1, x2_shard)
    chosen, dtype = metrics.chosen(metric, p, squared, takes_products=True), x1.dtype
    x1, shard = metrics.search_rows_for(chosen, x1, x2_shard)
    found = search.nearest_rows(x1, shard, arguments.count("k", k), chosen, False, (None,) * 6, dtype)
    if found.indices.numel() == 0:
        return found
    k = found.indices.shape[-1]
    x1, x2_shard, normalizes = widened(x1), shard.rows, shard.needs_normalizing

    # Stable sorts of lists that start in order of index, and are joined in order of rank, give ties to the lowest.
    indices = found.indices.sort().values
    distances = _recomputed_distances(x1.detach(), x2_shard.detach(), indices, chosen, normalizes)
    keys, order = _sort_keys(-distances if chosen.form == PRODUCT else distances, indices).sort(stable=True)
    distances, indices = distances.gather(-1, order), indices.gather(-1, order)
    first_row = _gathered(indices.new_full((1,), x2_shard.shape[-2]), group)[:rank].sum()
    all_keys, all_indices = _gathered(torch.stack([keys, indices.where(indices < 0, indices + first_row)]), group)
    winners = all_keys.argsort(stable=True)[..., :k]

    # This rank's winners are the first few of its list. It alone supplies their distances, and takes their gradients.
    is_own = winners // k == rank
    has_lost = torch.arange(k, device=indices.device) >= is_own.sum(-1, keepdim=True)
    shared, lists = _Shared.apply(x1, group), (distances, indices.masked_fill(has_lost, -1))
    if fallback.is_needed(x1):
        own = fallback.differentiable_lists(shared, widened(x2_shard), *lists, *chosen[:3])
    else:
        own = _OfEdges.apply(shared, x2_shard, *lists, chosen, normalizes)
    merged = _Summed.apply(own.gather(-1, winners % k).where(is_own, 0), group)
    return Neighbours(merged.to(found.distances.dtype), all_indices.gather(-1, winners))
