"""Rules for torch.vmap, and so for jacrev and jacfwd: the mapped dimension becomes the first batch dimension.

Each takes the op, the size of the mapped dimension, its place in each argument, and the arguments.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from . import _checks

Dims = Sequence[int | None]
Op = Callable[..., Any]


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


def _mapped_gradients(
    gradients: Sequence[Tensor], points: Sequence[Tensor], needs: Sequence[bool]
) -> tuple[tuple[Tensor, ...], Dims]:
    sides = zip(gradients, points, needs, strict=True)
    return tuple(grad.view(x.shape) if need else grad for grad, x, need in sides), tuple(
        0 if n else None for n in needs
    )


def cdist(op: Op, size: int, dims: Dims, x1: Tensor, x2: Tensor, *options: Any) -> tuple[Tensor, int]:
    x1, x2 = mapped_first(x1, dims[0]), mapped_first(x2, dims[1])
    _checks.check_ranks(x1.shape[1:], x2.shape[1:])
    return op(*aligned((x1, x2)), *options), 0


def pdist(op: Op, size: int, dims: Dims, x: Tensor, p: float) -> tuple[Tensor, int]:
    x = mapped_first(x, dims[0])
    _checks.check_rank(x.shape[1:])
    return op(x, p), 0


def push(op: Op, size: int, dims: Dims, *args: Any) -> tuple[Tensor, int]:
    x1, x2, distances, along1, along2, *options = repeated(size, dims, args)
    return op(*aligned((x1, x2)), distances, *aligned((along1, along2)), *options), 0


def pull(op: Op, size: int, dims: Dims, *args: Any) -> tuple[tuple[Tensor, ...], Dims]:
    weights, x1, x2, distances, p, allow_mm, squared, need1, need2, *along = repeated(size, dims, args)
    gradients = op(weights, *aligned((x1, x2)), distances, p, allow_mm, squared, need1, need2, *aligned(along))
    return _mapped_gradients(gradients, (x1, x2), (need1, need2))


def search(
    op: Op, size: int, dims: Dims, x1: Tensor, x2: Tensor, *rest: Any
) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
    x1, x2 = mapped_first(x1, dims[0]), mapped_first(x2, dims[1])
    _checks.check_ranks(x1.shape[1:], x2.shape[1:])
    if dims[0] is None and dims[1] is None:
        x1 = x1.expand(size, *x1.shape[1:])  # lengths cannot enlarge the batch
    batch_rank = max(x1.dim(), x2.dim()) - 2
    lengths = [
        None if side is None else with_rank(mapped_first(side, dim), batch_rank)
        for side, dim in zip(rest[:2], dims[2:4], strict=True)
    ]
    found = op(*aligned((x1, x2)), *lengths, *rest[2:])
    return found, (0,) * len(found)


def chosen_pull(op: Op, size: int, dims: Dims, *args: Any) -> tuple[tuple[Tensor, ...], Dims]:
    x1, x2, along1, along2, *rest, need1, need2 = repeated(size, dims, args)
    gradients = op(*aligned((x1, x2)), *aligned((along1, along2)), *rest, need1, need2)
    return _mapped_gradients(gradients, (x1, x2), (need1, need2))
