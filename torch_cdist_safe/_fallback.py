"""torch's own functions, for devices without kernels here and for ONNX export."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

# Bound now, since patch() rebinds the names in torch.
_torch_cdist, _torch_pdist = torch.cdist, torch.pdist


def cdist(x1: Tensor, x2: Tensor, p: float, compute_mode: str, squared: bool) -> Tensor:
    distances = _torch_cdist(x1, x2, p, compute_mode)
    return distances.square() if squared else distances


def pdist(x: Tensor, p: float) -> Tensor:
    if x.dim() == 2:
        return _torch_pdist(x, p)
    rows = torch.arange(x.shape[-2], device=x.device)
    return _torch_cdist(x, x, p)[..., rows[:, None] < rows]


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
    """Sorts the whole matrix."""
    i, j = (torch.arange(x.shape[-2], device=x.device)[:, None] for x in (x1, x2))
    real1, real2 = (rows >= 0 if n is None else rows < n[..., None, None] for rows, n in ((i, lengths1), (j, lengths2)))
    matrix = cdist(x1.where(real1, 0), x2.where(real2, 0), p, "donot_use_mm_for_euclid_dist", squared)
    absent = ~(real1 & real2.mT) | (i == j.mT) & exclude_self
    missing = (0, max(0, k - x2.shape[-2]))
    matrix, absent = pad(matrix, missing), pad(absent.expand(matrix.shape).int(), missing, value=1)
    by_distance = matrix.argsort(dim=-1, stable=True)
    empty, order = absent.gather(-1, by_distance).sort(dim=-1, stable=True)
    indices, empty = by_distance.gather(-1, order[..., :k]), empty[..., :k].bool()
    return matrix.gather(-1, indices).masked_fill(empty, math.inf), indices.masked_fill(empty, -1)


def nearest_both(
    x1: Tensor, x2: Tensor, lengths1: Tensor | None, lengths2: Tensor | None, p: float, squared: bool
) -> tuple[Tensor, ...]:
    of_x1 = knn(x1, x2, lengths1, lengths2, 1, p, squared, exclude_self=False)
    of_x2 = knn(x2, x1, lengths2, lengths1, 1, p, squared, exclude_self=False)
    return tuple(found.squeeze(-1) for found in (*of_x1, *of_x2))
