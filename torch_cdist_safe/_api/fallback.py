"""torch's own functions, for devices without kernels here and for ONNX export."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.jit import is_tracing  # type: ignore[attr-defined]

from .. import _checks
from .._native import limits_in_force, widened
from .._ops.define import NAMESPACE, is_exporting_onnx
from .arguments import NO_MM

# Bound now, since patch() rebinds the names in torch.
torch_cdist, torch_pdist = torch.cdist, torch.pdist

DEVICES_WITH_KERNELS = {"cpu", "cuda", "meta"}
_PAIR_BYTES = 64  # the most scratch that sorting one distance takes


def is_needed(x: Tensor) -> bool:
    device_type = "cuda" if x.is_cuda else "cpu" if x.is_cpu else x.device.type
    return device_type not in DEVICES_WITH_KERNELS or is_exporting_onnx()


def _in_callers_scope(function: Callable[..., Any], *args: Any) -> Any:
    """Calls a function from a frame that has the variables of this package's caller.

    jit.trace, and so the legacy ONNX exporter, names a value after the variable that holds it two frames above its
    first use. Without this, a model's inputs would be named after our own variables.
    """
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == NAMESPACE:
        frame = frame.f_back
    tensors = {name: x for name, x in frame.f_locals.items() if isinstance(x, Tensor)} if frame else {}
    return eval("__function(*__args)", {"__function": function, "__args": args}, tensors)


def _keep_names(*inputs: Tensor | None) -> None:
    if is_tracing():
        _in_callers_scope(lambda: [*map(Tensor.detach, (x for x in inputs if x is not None))])


def _has_autocast(x: Tensor) -> bool:
    return torch.amp.is_autocast_available(x.device.type) and torch.is_autocast_enabled(x.device.type)


def _direct(x1: Tensor, x2: Tensor, p: float, squared: bool) -> Tensor:
    if not is_exporting_onnx():
        return cdist(x1, x2, p, NO_MM, squared)
    # The exporters have no form of torch.cdist that is exact, or that takes every p.
    sizes = (x1.unsqueeze(-2) - x2.unsqueeze(-3)).abs()
    if p == math.inf:
        # ONNX's maximum may drop a NaN, which a sum keeps.
        return sizes.amax(-1).masked_fill(sizes.sum(-1).isnan(), math.nan)
    if p == 0:
        return sizes.sign().sum(-1)
    sums = sizes.pow(p).sum(-1)
    return sums if squared else sums.pow(1 / p)


def cdist(x1: Tensor, x2: Tensor, p: float, compute_mode: str, squared: bool) -> Tensor:
    _checks.check_metric(p, squared)
    args = x1, x2, p, compute_mode
    distances = _in_callers_scope(torch_cdist, *args) if is_tracing() else torch_cdist(*args)
    return distances.square() if squared else distances


def pdist(x: Tensor, p: float) -> Tensor:
    _checks.check_metric(p, squared=False)
    _keep_names(x)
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
    spare = (*matrix.shape[:-1], k)
    matrix = torch.cat((matrix, matrix.new_zeros(spare)), -1)
    classes = torch.cat((classes, classes.new_full(spare, 2)), -1)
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
    _keep_names(x1, x2, lengths1, lengths2)
    if _has_autocast(x1):
        x1, x2 = widened(x1), widened(x2)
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
    return distances if _has_autocast(distances) else distances.to(dtype)
