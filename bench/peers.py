"""Ours, and what it is compared with. To add a peer, put it in PEERS and name it in a table or with --peers."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

import torch_cdist_safe

from . import searches
from .passes import Cdist, Finder
from .workloads import NO_MM, Workload


class Peer(NamedTuple):
    label: str
    make: Callable[[Workload], Cdist | Finder]
    # Why a call must not be tried, given the workload, the device and whether it includes backward.
    obstacle: Callable[[Workload, str, bool], str | None] = lambda *_: None
    compiles: bool = False
    searches: bool = False  # it is for the rows that search, and for those alone


def _ours(workload: Workload) -> Cdist | Finder:
    if workload.search:
        return searches.ours(workload)
    p, mode = float(workload.p), workload.mode
    return lambda x1, x2: torch_cdist_safe.cdist(x1, x2, p, mode)


def _torch(workload: Workload) -> Cdist:
    p, mode = float(workload.p), workload.mode
    return lambda x1, x2: torch.cdist(x1, x2, p, mode)


def torch_uses_matmul(workload: Workload) -> bool:
    _, m, n, _ = workload.sizes
    return workload.p == 2 and workload.mode != NO_MM and max(m, n) > 25


def _torch_obstacle(workload: Workload, device: str, backward: bool) -> str | None:
    """The direct CUDA kernels of torch.cdist index in 32 bits, and an overflow can take the CUDA context with it."""
    b, m, n, _ = workload.sizes
    if device == "cpu" or torch_uses_matmul(workload):
        return None
    if b * m * n >= 2**31:
        return "would pass the grid limit"
    if backward and workload.work > 2**31:
        size = workload.work * workload.dtype.itemsize
        fits = size < torch.cuda.get_device_properties(device).total_memory
        return "would overflow its index" if fits else f"would need {size / 2**30:.0f} GiB"
    return None


def _compile(formula: Cdist) -> Cdist:
    torch.compiler.reset()  # or else the ninth shape would run uncompiled
    # Tuning that was done while other processes shared the GPU must not be reused.
    return torch.compile(formula, fullgraph=True, dynamic=False, options={"autotune_local_cache": False})


def _compiled_formula(workload: Workload) -> Cdist:
    p = float(workload.p)

    def formula(x1: Tensor, x2: Tensor) -> Tensor:
        return torch.linalg.vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, dim=-1)

    return _compile(formula)


def _product_formula(x1: Tensor, x2: Tensor) -> Tensor:
    squares = x1.square().sum(-1).unsqueeze(-1) + x2.square().sum(-1).unsqueeze(-2) - 2 * (x1 @ x2.mT)
    return squares.clamp(min=1e-30).sqrt()


def _scipy(workload: Workload) -> Cdist:
    from scipy.spatial.distance import cdist

    metric = {1: "cityblock", 2: "euclidean", math.inf: "chebyshev"}.get(workload.p, "minkowski")
    options = {"p": workload.p} if metric == "minkowski" else {}
    return lambda x1, x2: torch.from_numpy(cdist(x1.numpy(), x2.numpy(), metric, **options))


def _three_products(_: Workload) -> Cdist:
    from .three_products import cdist

    return cdist


def _three_products_obstacle(workload: Workload, device: str, backward: bool) -> str | None:
    if (device, workload.dtype, workload.p, workload.sizes[0]) != ("cuda", torch.float32, 2, 1):
        return "only float32, p=2"
    return "no backward" if backward else None


OURS = Peer("ours", _ours)
PEERS = {
    "torch": Peer("torch.cdist", _torch, _torch_obstacle),
    "torch-no-mm": Peer(
        "torch.cdist, no matmul",
        lambda workload: _torch(replace(workload, mode=NO_MM)),
        lambda workload, device, backward: _torch_obstacle(replace(workload, mode=NO_MM), device, backward),
    ),
    "compile": Peer("torch.compile", _compiled_formula, compiles=True),
    "compile-mm": Peer(
        "torch.compile, matmul",
        lambda _: _compile(_product_formula),
        lambda workload, *_: None if workload.p == 2 else "only p=2",
        compiles=True,
    ),
    "3xtf32": Peer("3xTF32", _three_products, _three_products_obstacle),
    "scipy": Peer("SciPy", _scipy, lambda _, __, backward: "no backward" if backward else None),
    "chunked": Peer("torch.cdist in chunks", searches.chunked, searches.obstacle, searches=True),
    "keops": Peer("KeOps", searches.keops, searches.keops_obstacle, searches=True),
    "flash-kmeans": Peer("flash-kmeans", searches.flash_kmeans, searches.flash_kmeans_obstacle, searches=True),
    "sklearn": Peer("scikit-learn, brute force", searches.sklearn, searches.sklearn_obstacle, searches=True),
}
