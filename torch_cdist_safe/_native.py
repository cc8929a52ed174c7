"""Calls of the native ops, with the layouts and the workspace that they need."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._extension import native_backward, native_forward, native_search, native_search_backward
from ._limits import Limits

HALF_TYPES = (torch.float16, torch.bfloat16)

_MOST_REMEMBERED = 1024
_workspace_sizes: dict[tuple[Any, ...], int] = {}


class Options(NamedTuple):
    p: float
    allow_mm: bool
    squared: bool
    condensed: bool = False


class SearchOptions(NamedTuple):
    p: float
    allow_mm: bool
    squared: bool
    exclude_self: bool


Lengths = tuple[Tensor | None, Tensor | None]  # of x1 and x2, each contiguous in the shape of the whole batch


def allocate(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """All results and scratch come from here."""
    try:
        return like.new_empty(*shape) if dtype is None else like.new_empty(*shape, dtype=dtype)
    except RuntimeError as error:
        if "DefaultCPUAllocator" not in str(error):
            raise
        raise torch.OutOfMemoryError(f"out of memory for a tensor of shape {tuple(shape)}: {error}") from None


def computing_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALF_TYPES else dtype


def widened(x: Tensor) -> Tensor:
    """x in the computing type, differentiably."""
    return x.float() if x.dtype in HALF_TYPES else x


def kernel_layout(x: Tensor) -> Tensor:
    """x in the computing type, with adjacent features. A copy does not repeat what x only repeats by stride 0."""
    is_half = x.dtype in HALF_TYPES
    if not is_half and (x.stride(-1) == 1 or x.shape[-1] <= 1):
        return x
    distinct = x[tuple(slice(None) if stride else slice(1) for stride in x.stride()[:-1])]
    return allocate(x, distinct.shape, torch.float32 if is_half else x.dtype).copy_(distinct).expand(x.shape)


def convert_both(convert: Callable[[Tensor], Tensor], x1: Tensor, x2: Tensor) -> tuple[Tensor, Tensor]:
    """Converts one tensor once, so that the kernels still see that the result is symmetric."""
    converted = convert(x1)
    if converted is not x1 and (x2 is x1 or same_view(x1, x2)):
        return converted, converted
    return converted, convert(x2)


def same_view(x1: Tensor, x2: Tensor) -> bool:
    return x1.dtype == x2.dtype and x1.device == x2.device and x1.is_set_to(x2)


def _run(native: Any, tensors: tuple[Any, ...], options: tuple[Any, ...], limits: Limits, k: int = 0) -> None:
    # A native op that lacks workspace only says how much it needs. Remembering that saves the next call from asking.
    x1 = tensors[0]
    call = native, x1.shape, tensors[1].shape, x1.is_cuda, options, limits, k
    needed = _workspace_sizes.get(call)
    while needed := native(*tensors, needed and allocate(x1, (needed,), torch.uint8), *options, *limits):
        if len(_workspace_sizes) >= _MOST_REMEMBERED:
            _workspace_sizes.clear()
        _workspace_sizes[call] = needed


def forward(x1: Tensor, x2: Tensor, out: Tensor, options: Options, limits: Limits) -> None:
    _run(native_forward, (x1, x2, out), options, limits)


def backward(
    x1: Tensor,
    x2: Tensor,
    upstream: Tensor,
    distances: Tensor | None,
    gradients: tuple[Tensor | None, Tensor | None],
    options: Options,
    limits: Limits,
) -> None:
    _run(native_backward, (x1, x2, upstream, distances, *gradients), options, limits)


def search(
    x1: Tensor, x2: Tensor, lengths: Lengths, distances: Tensor, indices: Tensor, options: SearchOptions, limits: Limits
) -> None:
    _run(native_search, (x1, x2, *lengths, distances, indices), options, limits, indices.shape[-1])


def search_backward(
    x1: Tensor,
    x2: Tensor,
    lists: tuple[Tensor, Tensor | None, Tensor],
    sorting: tuple[Tensor, Tensor] | tuple[None, None],
    gradients: Sequence[Tensor | None],
    metric: tuple[float, bool],
    limits: Limits,
    adds_to_grad1: bool = False,
) -> None:
    """For CUDA tensors with equal batches. `lists` has the upstream gradient, the distances and the indices."""
    upstream, distances, indices = lists
    tensors = x1, x2, upstream, distances, indices.contiguous(), *sorting, *gradients
    _run(native_search_backward, tensors, (*metric, adds_to_grad1), limits, indices.shape[-1])
