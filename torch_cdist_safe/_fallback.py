"""torch's own functions, for devices without kernels here and for ONNX export."""

import torch
from torch import Tensor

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
