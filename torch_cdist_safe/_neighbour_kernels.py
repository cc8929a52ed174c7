"""What the ops of the neighbour search do on real tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _checks, _chosen_kernel, _chosen_sums, _kernels, _limits, _long_lists, _native, _term_sums
from ._chosen_kernel import Chosen
from ._native import Lengths, SearchOptions, allocate, convert_both, kernel_layout
from ._replay import replayed

_MOST_NATIVE_NEIGHBOURS = 128


def _for_each_matrix(lengths: Tensor | None, batch: Sequence[int]) -> Tensor | None:
    return None if lengths is None else lengths.expand(batch).contiguous()


def _lists(x1: Tensor, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    return allocate(x1, shape), allocate(x1, shape, torch.int64)


@replayed(4)
def knn(
    x1: Tensor,
    x2: Tensor,
    lengths1: Tensor | None,
    lengths2: Tensor | None,
    k: int,
    p: float,
    squared: bool,
    exclude_self: bool,
) -> tuple[Tensor, Tensor]:
    *batch, m, _ = _checks.search_shape(x1, x2, lengths1, lengths2)
    x1, x2 = convert_both(kernel_layout, x1, x2)
    distances, indices = _lists(x1, (*batch, m, k))
    if indices.numel():
        lengths = _for_each_matrix(lengths1, batch), _for_each_matrix(lengths2, batch)
        search = _native.search if k <= _MOST_NATIVE_NEIGHBOURS else _long_lists.search
        search(x1, x2, lengths, distances, indices, SearchOptions(p, True, squared, exclude_self), _limits.in_force())
    return distances, indices


def _nearest(
    x1: Tensor, x2: Tensor, lengths: Lengths, batch: Sequence[int], options: SearchOptions
) -> Sequence[Tensor]:
    distances, indices = _lists(x1, (*batch, x1.shape[-2]))
    _native.search(x1, x2, lengths, distances.unsqueeze(-1), indices.unsqueeze(-1), options, _limits.in_force())
    return distances, indices


@replayed(4)
def nearest_both(
    x1: Tensor, x2: Tensor, lengths1: Tensor | None, lengths2: Tensor | None, p: float, squared: bool
) -> tuple[Tensor, ...]:
    batch = _checks.search_shape(x1, x2, lengths1, lengths2)[:-2]
    x1, x2 = convert_both(kernel_layout, x1, x2)
    lengths1, lengths2 = _for_each_matrix(lengths1, batch), _for_each_matrix(lengths2, batch)
    options = SearchOptions(p, True, squared, False)
    of_x1 = _nearest(x1, x2, (lengths1, lengths2), batch, options)
    return *of_x1, *_nearest(x2, x1, (lengths2, lengths1), batch, options)


def push(
    x1: Tensor, x2: Tensor, distances: Tensor | None, along1: Tensor, along2: Tensor, indices: Tensor, *metric: Any
) -> Tensor:
    p, squared = metric
    terms = _kernels.checked_terms(x1, x2, distances, along1, along2, p, False, squared, indices)
    out = allocate(x1, indices.shape)
    if p == 0 or out.numel() == 0 or x2.numel() == 0:
        return out.zero_()
    _term_sums.push(terms, out)
    return out


def _fill_by_terms(
    points: Sequence[Tensor],
    along: Sequence[Tensor | None],
    lists: Sequence[Chosen | None],
    p: float,
    squared: bool,
    gradients: Sequence[Tensor | None],
) -> None:
    """Each sequence has one entry for x1 and one for x2."""
    jobs = []
    for own, other in ((0, 1), (1, 0)):
        chosen, gradient = lists[own], gradients[own]
        if chosen is None or p == 0 or chosen.indices.numel() == 0 or points[other].numel() == 0:
            if gradient is not None:
                gradient.zero_()
            continue
        tensors = points[own], points[other], chosen.distances, along[own], along[other]
        terms = _kernels.checked_terms(*tensors, p, False, squared, chosen.indices)
        _term_sums.pull(terms, chosen.weights, (gradient, None))
        jobs.append((terms, chosen.weights, gradients[other]))
    for terms, weights, gradient in jobs:
        if gradient is not None:
            _chosen_sums.subtract(terms, weights, gradient)


def backward(
    x1: Tensor,
    x2: Tensor,
    lists: tuple[Chosen, Chosen | None],
    p: float,
    squared: bool,
    gradients: tuple[Tensor | None, Tensor | None],
) -> None:
    """Fills the first-order gradients, contiguous and perhaps of a half type. The points have kernel_layout."""
    if (
        x1.is_cuda
        and x1.shape[:-2] == x2.shape[:-2]
        and _chosen_kernel.serves(lists[0], x2, gradients[1])
        and _chosen_kernel.serves(lists[1], x1, gradients[0])
    ):
        _chosen_kernel.backward(x1, x2, lists, (p, squared), gradients)
    else:
        _fill_by_terms((x1, x2), (None, None), lists, p, squared, gradients)


def _pull(x1: Tensor, x2: Tensor, along1: Tensor | None, along2: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    p, squared, need1, need2 = rest[6:]
    lists = Chosen(*rest[:3]), None if rest[3] is None else Chosen(*rest[3:6])
    # The two directions reach a gradient in turn. In float16 the first could overflow where their sum does not.
    dtype = x1.dtype
    stored = torch.float32 if dtype == torch.float16 and lists[1] is not None else dtype
    grad1, grad2 = allocate(x1, x1.shape if need1 else (0,), stored), allocate(x2, x2.shape if need2 else (0,), stored)
    wanted = grad1 if need1 else None, grad2 if need2 else None
    x1, x2 = convert_both(kernel_layout, x1, x2)
    if along1 is None:
        backward(x1, x2, lists, p, squared, wanted)
    else:
        _fill_by_terms((x1, x2), (along1, along2), lists, p, squared, wanted)
    return (grad1, grad2) if stored == dtype else (grad1.to(dtype), grad2.to(dtype))


pull = replayed(10)(_pull)


@replayed(8)
def nearest_both_backward(x1: Tensor, x2: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """A pull from the weights, distances and indices of both directions, in the shapes that nearest_both has."""
    return _pull(x1, x2, None, None, *as_lists(*rest[:6]), *rest[6:])


def as_lists(*nearest: Tensor | None) -> list[Tensor | None]:
    return [None if tensor is None else tensor.unsqueeze(-1) for tensor in nearest]
