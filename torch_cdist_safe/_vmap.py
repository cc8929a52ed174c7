"""Rules for torch.vmap, and so for jacrev: the mapped dimension becomes the first batch dimension."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from . import _checks

Dims = Sequence[int | None]


def _mapped_first(tensor: Tensor, dim: int | None) -> Tensor:
    return tensor.unsqueeze(0) if dim is None else tensor.movedim(dim, 0)


def _with_rank(tensor: Tensor, rank: int) -> Tensor:
    """Adds batch dimensions of size 1 after the mapped one."""
    return tensor[(slice(None), *(None,) * (rank - tensor.dim()))]


def forward(op: Callable[..., Tensor], dims: Dims, x1: Tensor, x2: Tensor, *options: Any) -> tuple[Tensor, int]:
    x1, x2 = _mapped_first(x1, dims[0]), _mapped_first(x2, dims[1])
    _checks.check_ranks(x1.shape[1:], x2.shape[1:])
    rank = max(x1.dim(), x2.dim())
    return op(_with_rank(x1, rank), _with_rank(x2, rank), *options), 0


def backward(op: Callable[..., Any], size: int, dims: Dims, *args: Any) -> tuple[tuple[Tensor, ...], Dims]:
    def repeated(tensor: Tensor, dim: int | None) -> Tensor:
        # Expanded rather than broadcast, so that each sample gets a gradient of its own.
        tensor = _mapped_first(tensor, dim)
        return tensor.expand(size, *tensor.shape[1:])

    upstream, x1, x2 = map(repeated, args[:3], dims)
    distances = None if args[3] is None else repeated(args[3], dims[3])
    grad1, grad2 = op(upstream, _with_rank(x1, upstream.dim()), _with_rank(x2, upstream.dim()), distances, *args[4:])
    need1, need2 = args[-2:]
    gradients = grad1.view(x1.shape) if need1 else grad1, grad2.view(x2.shape) if need2 else grad2
    return gradients, (0 if need1 else None, 0 if need2 else None)
