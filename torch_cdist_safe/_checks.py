"""Checks of shapes for the code that is written in Python. csrc/ops/checks.cpp has the same messages."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def check_dense(arguments: Iterable[object]) -> None:
    for tensor in arguments:
        if isinstance(tensor, Tensor) and tensor.is_nested:
            raise RuntimeError(
                "the inputs must be dense, but one is a nested tensor. Pad it with to_padded_tensor. For a search, "
                "give the real row counts as lengths1 and lengths2."
            )
        if isinstance(tensor, Tensor) and tensor.layout != torch.strided:
            raise RuntimeError(f"the inputs must be dense, but one is {tensor.layout}")


def check_metric(p: float, squared: bool) -> None:
    if not p >= 0:
        raise RuntimeError(f"p must not be negative or NaN, but is {p}")
    if squared and p != 2:
        raise ValueError(f"squared=True needs p=2, but p is {p}")


def check_ranks(shape1: Sequence[int], shape2: Sequence[int]) -> None:
    if len(shape1) < 2 or len(shape2) < 2:
        raise RuntimeError(f"x1 and x2 need at least 2 dimensions, but have shapes {tuple(shape1)} and {tuple(shape2)}")


def check_rank(shape: Sequence[int]) -> None:
    if len(shape) < 2:
        raise RuntimeError(f"the input needs at least 2 dimensions, but has shape {tuple(shape)}")


def broadcast_batch(x1: Tensor, x2: Tensor) -> Sequence[int]:
    batch1, batch2 = x1.shape[:-2], x2.shape[:-2]
    if not batch1 or not batch2:
        return batch1 or batch2
    longer, shorter = (batch1, batch2) if len(batch1) >= len(batch2) else (batch2, batch1)
    batch = list(longer)
    for dim in range(-len(shorter), 0):
        if batch[dim] == 1:
            batch[dim] = shorter[dim]
        elif shorter[dim] != 1 and shorter[dim] != batch[dim]:
            raise RuntimeError(f"the batches of x1 {tuple(x1.shape)} and x2 {tuple(x2.shape)} do not broadcast")
    return batch


def distance_shape(x1: Tensor, x2: Tensor) -> tuple[int, ...]:
    """The shape of cdist(x1, x2), once the two are known to go together."""
    shape1, shape2 = x1.shape, x2.shape
    are_matrices = len(shape1) == len(shape2) == 2
    if not are_matrices:
        check_ranks(shape1, shape2)
    if shape1[-1] != shape2[-1]:
        raise RuntimeError(f"x1 and x2 must have the same number of columns, but have {shape1[-1]} and {shape2[-1]}")
    dtype = x1.dtype
    if dtype != x2.dtype:
        raise RuntimeError(f"x1 and x2 must have the same dtype, but are {dtype} and {x2.dtype}")
    if dtype not in _DTYPES:
        raise RuntimeError(f"the inputs must be float16, bfloat16, float32 or float64, but are {dtype}")
    if x1.device != x2.device:
        raise RuntimeError(f"x1 and x2 must be on the same device, but are on {x1.device} and {x2.device}")
    if are_matrices:
        return shape1[0], shape2[0]
    return *broadcast_batch(x1, x2), shape1[-2], shape2[-2]


def condensed_shape(x: Tensor) -> tuple[int, ...]:
    """The shape of pdist(x), once x is known to be fit for it."""
    check_rank(x.shape)
    *batch, rows, _ = distance_shape(x, x)
    return *batch, rows * (rows - 1) // 2


def pair_shape(x1: Tensor, x2: Tensor | None) -> tuple[int, ...]:
    return condensed_shape(x1) if x2 is None else distance_shape(x1, x2)


def reduction_pairs(x1: Tensor, x2: Tensor, scale: Tensor, v: Tensor, is_kernel: bool) -> tuple[int, ...]:
    """The shape (..., M, N) of a reduction's pairs. The scale is (..., 1, 1 or D), and v or the bias (..., N, E)."""
    *batch, m, n = distance_shape(x1, x2)
    scale_name, v_name = ("lengthscale", "v") if is_kernel else ("scale", "bias")
    if v.dim() < 2 or not (is_kernel or v.shape[-1] == 1):
        raise RuntimeError(f"{v_name} must not have shape {tuple(v.shape)}")
    if v.shape[-2] != n:
        raise RuntimeError(f"{v_name} must have an entry for each of the {n} rows of x2, but has {v.shape[-2]}")
    if v.dtype != x1.dtype:
        raise RuntimeError(f"x1 and {v_name} must have the same dtype, but are {x1.dtype} and {v.dtype}")
    if scale.shape[-2:] != (1, 1) and not (is_kernel and scale.shape[-2:] == (1, x1.shape[-1])):
        raise RuntimeError(f"{scale_name} must not have shape {tuple(scale.shape)}")
    for name, tensor in ((v_name, v), (scale_name, scale)):
        if tensor.device != x1.device:
            raise RuntimeError(f"x1 and {name} must be on the same device, but are on {x1.device} and {tensor.device}")
        own = tuple(tensor.shape[:-2])
        if any(a != 1 and b != 1 and a != b for a, b in zip(reversed(own), reversed(batch), strict=False)):
            raise RuntimeError(f"the batch of {name}, {own}, does not broadcast with {tuple(batch)}")
        batch = list(torch.broadcast_shapes(own, tuple(batch)) if own else batch)
    return *batch, m, n


def check_lengths(name: str, lengths: Tensor, batch: Sequence[int], device: torch.device) -> None:
    if lengths.dtype not in (torch.int32, torch.int64):
        raise RuntimeError(f"{name} must be int32 or int64, but is {lengths.dtype}")
    if lengths.device != device:
        raise RuntimeError(f"x1 and {name} must be on the same device, but are on {device} and {lengths.device}")
    shape = lengths.shape
    aligned = zip(reversed(shape), reversed(batch), strict=False)
    if len(shape) > len(batch) or any(size != 1 and size != whole for size, whole in aligned):
        raise RuntimeError(f"{name} must broadcast to the batch {tuple(batch)}, but has shape {tuple(shape)}")


def search_shape(x1: Tensor, x2: Tensor, lengths1: Tensor | None, lengths2: Tensor | None) -> tuple[int, ...]:
    """The shape of cdist(x1, x2), once the lengths too are known to go with them."""
    shape = distance_shape(x1, x2)
    if lengths1 is not None:
        check_lengths("lengths1", lengths1, shape[:-2], x1.device)
    if lengths2 is not None:
        check_lengths("lengths2", lengths2, shape[:-2], x1.device)
    return shape
