"""What the vmap rules share. Most make the mapped dimension the first batch dimension."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Dims = Sequence[int | None]  # where each argument has the mapped dimension


def mapped_first(tensor: Tensor, dim: int | None) -> Tensor:
    return tensor.unsqueeze(0) if dim is None else tensor.movedim(dim, 0)


def with_rank(tensor: Tensor, rank: int) -> Tensor:
    """Adds batch dimensions of size 1 after the mapped one."""
    return tensor[(slice(None), *(None,) * (rank - tensor.dim()))]


def repeated(size: int, dims: Dims, args: Sequence[Any]) -> list[Any]:
    """Every tensor, expanded rather than broadcast, so that each sample gets a gradient of its own."""

    def repeat(tensor: Tensor, dim: int | None) -> Tensor:
        tensor = mapped_first(tensor, dim)
        return tensor.expand(size, *tensor.shape[1:])

    return [repeat(arg, dim) if isinstance(arg, Tensor) else arg for arg, dim in zip(args, dims, strict=True)]


def aligned(sides: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Gives the tensors of x1 and x2 one rank, so that their mapped dimensions meet."""
    rank = max((side.dim() for side in sides if side is not None), default=0)
    return [None if side is None else with_rank(side, rank) for side in sides]


def mapped_gradients(
    gradients: Sequence[Tensor], points: Sequence[Tensor], needs: Sequence[bool]
) -> tuple[tuple[Tensor, ...], Dims]:
    sides = zip(gradients, points, needs, strict=True)
    dims = tuple(0 if need else None for need in needs)
    return tuple(gradient.view(x.shape) if need else gradient for gradient, x, need in sides), dims


def looped(op: Callable[..., Any], size: int, dims: Dims, *args: Any) -> tuple[Any, Any]:
    """The rule for an op that has no batch dimensions: a call for each sample."""

    def sample(arg: Any, dim: int | None, index: int) -> Any:
        # An empty batch still needs one call, for the shapes.
        return arg if dim is None else arg.select(dim, index) if size else arg.sum(dim, dtype=arg.dtype)

    results = [op(*(sample(*pair, index) for pair in zip(args, dims, strict=True))) for index in range(max(size, 1))]
    if isinstance(results[0], Tensor):
        return torch.stack(results)[:size], 0
    return tuple(torch.stack(parts)[:size] for parts in zip(*results, strict=True)), (0,) * len(results[0])
