"""Checks of shapes for the code that is written in Python. csrc/ops/checks.cpp has the same messages."""

import itertools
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


def check_labels(name: str, labels: Tensor, wanted: Sequence[int], device: torch.device) -> None:
    if labels.is_floating_point() or labels.is_complex():
        raise RuntimeError(f"{name} must be integers, but are {labels.dtype}")
    if labels.device != device:
        raise RuntimeError(f"x1 and {name} must be on the same device, but are on {device} and {labels.device}")
    shape = labels.shape
    batch = zip(reversed(shape[:-1]), reversed(wanted[:-1]), strict=False)
    if not 1 <= len(shape) <= len(wanted) or shape[-1] != wanted[-1] or any(a != 1 and a != b for a, b in batch):
        raise RuntimeError(
            f"{name} must have shape {tuple(wanted)}, or a batch that broadcasts to it, but has {tuple(shape)}"
        )


def _check_offsets(x1: Tensor, x2: Tensor, ptr1: Tensor | None, ptr2: Tensor | None) -> None:
    if ptr1 is None or ptr2 is None:
        raise ValueError(f"ptr1 and ptr2 come together, but {'ptr1' if ptr1 is None else 'ptr2'} is None")
    if x1.dim() != 2 or x2.dim() != 2:
        raise RuntimeError(
            f"ptr1 and ptr2 need 2-D inputs, but these have shapes {tuple(x1.shape)} and {tuple(x2.shape)}"
        )
    for name, ptr in (("ptr1", ptr1), ("ptr2", ptr2)):
        check_lengths(name, ptr, ptr.shape, x1.device)
    if ptr1.dim() != 1 or ptr1.shape[0] == 0 or ptr1.shape != ptr2.shape:
        raise RuntimeError(
            f"ptr1 and ptr2 must both have shape (B + 1,), but have {tuple(ptr1.shape)} and {tuple(ptr2.shape)}"
        )


def check_offset_values(offsets: Sequence[int], rows: int) -> None:
    if offsets[0] != 0 or offsets[-1] != rows or any(b < a for a, b in itertools.pairwise(offsets)):
        raise RuntimeError(f"ptr1 and ptr2 must rise from 0 to the number of rows, {rows}, but one is {offsets}")


def search_shape(
    x1: Tensor,
    x2: Tensor,
    lengths1: Tensor | None = None,
    lengths2: Tensor | None = None,
    ptr1: Tensor | None = None,
    ptr2: Tensor | None = None,
    labels1: Tensor | None = None,
    labels2: Tensor | None = None,
) -> tuple[int, ...]:
    """The shape of cdist(x1, x2), once the other tensors too are known to go with them."""
    shape = distance_shape(x1, x2)
    if lengths1 is not None:
        check_lengths("lengths1", lengths1, shape[:-2], x1.device)
    if lengths2 is not None:
        check_lengths("lengths2", lengths2, shape[:-2], x1.device)
    if ptr1 is not None or ptr2 is not None:
        if lengths1 is not None or lengths2 is not None:
            raise ValueError("a batch has either lengths or offsets, but this one has both")
        _check_offsets(x1, x2, ptr1, ptr2)
    if labels1 is not None and labels2 is not None:
        check_labels("labels1", labels1, shape[:-1], x1.device)
        check_labels("labels2", labels2, (*shape[:-2], shape[-1]), x1.device)
    elif labels1 is not labels2:
        raise ValueError(
            f"labels1 and labels2 come together, but {'labels1' if labels1 is None else 'labels2'} is None"
        )
    return shape


def check_radius(
    x1: Tensor,
    x2: Tensor,
    cell: Tensor | None,
    ptr1: Tensor | None,
    ptr2: Tensor | None,
    pbc: Tensor | None,
    r: float,
    p: float,
    squared: bool,
) -> None:
    check_metric(p, squared)
    if len(distance_shape(x1, x2)) != 2:
        shapes = f"{tuple(x1.shape)} and {tuple(x2.shape)}"
        raise RuntimeError(f"radius needs 2-D inputs, but they have shapes {shapes}. Give a batch by ptr1 and ptr2.")
    if not r >= 0:
        raise ValueError(f"r must not be negative or NaN, but is {r}")
    search_shape(x1, x2, ptr1=ptr1, ptr2=ptr2)
    if cell is None:
        return
    clouds, width = 1 if ptr1 is None else ptr1.shape[0] - 1, x1.shape[1]
    if p != 2:
        raise ValueError(f"a cell needs p=2, but p is {p}")
    if squared:
        raise ValueError("a cell needs the Euclidean distance, but squared is True")
    if not 1 <= width <= 3:
        raise ValueError(f"a cell needs points of 1 to 3 dimensions, but they have {width}")
    if cell.device != x1.device:
        raise RuntimeError(f"x1 and cell must be on the same device, but are on {x1.device} and {cell.device}")
    for name, tensor, one in (("cell", cell, (width, width)), ("pbc", pbc, (width,))):
        if tensor is not None and tensor.shape != (one if tensor.dim() == len(one) else (clouds, *one)):
            raise RuntimeError(f"{name} must have shape {one} or {(clouds, *one)}, but has {tuple(tensor.shape)}")
