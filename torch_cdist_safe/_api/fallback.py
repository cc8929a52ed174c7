"""torch's own functions, for devices without kernels here and for ONNX export."""

import math

import torch
from torch import Tensor

from .. import _checks
from .._native import limits_in_force, widened
from .._ops.define import is_exporting_onnx
from .arguments import NO_MM

# Bound now, since patch() rebinds the names in torch.
torch_cdist, torch_pdist = torch.cdist, torch.pdist

DEVICES_WITH_KERNELS = {"cpu", "cuda", "meta"}
_PAIR_BYTES = 64  # the most scratch that sorting one distance takes


def is_needed(x: Tensor) -> bool:
    device_type = "cuda" if x.is_cuda else "cpu" if x.is_cpu else x.device.type
    return device_type not in DEVICES_WITH_KERNELS or is_exporting_onnx()


def _direct(x1: Tensor, x2: Tensor, p: float, squared: bool) -> Tensor:
    if not is_exporting_onnx():
        return cdist(x1, x2, p, NO_MM, squared)
    # The exporters have no form of torch.cdist that is exact, or that takes every p.
    sizes = (x1.unsqueeze(-2) - x2.unsqueeze(-3)).abs()
    if p == math.inf:
        return sizes.amax(-1)
    if p == 0:
        return sizes.sign().sum(-1)
    sums = sizes.pow(p).sum(-1)
    return sums if squared else sums.pow(1 / p)


def cdist(x1: Tensor, x2: Tensor, p: float, compute_mode: str, squared: bool) -> Tensor:
    _checks.check_metric(p, squared)
    distances = torch_cdist(x1, x2, p, compute_mode)
    return distances.square() if squared else distances


def pdist(x: Tensor, p: float) -> Tensor:
    _checks.check_metric(p, squared=False)
    _checks.check_rank(x.shape)
    if x.dim() == 2 and not is_exporting_onnx():
        return torch_pdist(x, p)
    rows = torch.arange(x.shape[-2], device=x.device)
    return _direct(x, x, p, squared=False).flatten(-2)[..., (rows[:, None] < rows).flatten().nonzero()[:, 0]]


def _ordered(keys: Tensor) -> Tensor:
    # ONNX has only a stable sort, which the exporters know by the other name.
    return keys.sort(dim=-1)[1] if is_exporting_onnx() else keys.sort(dim=-1, stable=True)[1]


def _nearest(matrix: Tensor, absent: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Numbers come first, then NaN, then the pairs that are absent."""
    is_nan = matrix.isnan()
    classes = torch.where(absent, 2.0, is_nan.float())
    matrix, classes = torch.nn.functional.pad(matrix, (0, k)), torch.nn.functional.pad(classes, (0, k), value=2.0)
    by_distance = _ordered(matrix.detach().masked_fill(classes > 0, 0))
    indices = by_distance.gather(-1, _ordered(classes.gather(-1, by_distance))[..., :k])
    empty = classes.gather(-1, indices) == 2
    return matrix.gather(-1, indices).masked_fill(empty, math.inf), indices.masked_fill(empty, -1)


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
    """Sorts the matrix, in chunks of rows unless a graph for ONNX is being made."""
    _checks.check_metric(p, squared)
    chunks = [slice(None)]
    if not is_exporting_onnx():
        *batch, m, n = _checks.search_shape(x1, x2, lengths1, lengths2)
        step = max(1, limits_in_force().workspace_bytes // max(1, _PAIR_BYTES * math.prod(batch) * (n + k)))
        chunks = [slice(start, start + step) for start in range(0, max(m, 1), step)]

    i, j = (torch.arange(x.shape[-2], device=x.device)[:, None] for x in (x1, x2))
    real1, real2 = (rows >= 0 if n is None else rows < n[..., None, None] for rows, n in ((i, lengths1), (j, lengths2)))
    x1, x2 = widened(x1).where(real1, 0.0), widened(x2).where(real2, 0.0)
    found = []
    for rows in chunks:
        absent = ~(real1[..., rows, :] & real2.transpose(-1, -2))
        if exclude_self:
            absent = absent | (i[rows] == j[:, 0])
        found.append(_nearest(_direct(x1[..., rows, :], x2, p, squared), absent, k))
    distances, indices = (torch.cat(parts, -2) for parts in zip(*found, strict=True))
    return distances, indices


def nearest_both(
    x1: Tensor, x2: Tensor, lengths1: Tensor | None, lengths2: Tensor | None, p: float, squared: bool
) -> tuple[Tensor, ...]:
    of_x1 = knn(x1, x2, lengths1, lengths2, 1, p, squared, exclude_self=False)
    of_x2 = knn(x2, x1, lengths2, lengths1, 1, p, squared, exclude_self=False)
    return tuple(found[..., 0] for found in (*of_x1, *of_x2))


def rounded(distances: Tensor, dtype: torch.dtype) -> Tensor:
    device_type = distances.device.type
    has_autocast = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    return distances if has_autocast else distances.to(dtype)
