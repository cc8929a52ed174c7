"""Our neighbour search, and the usual ways to get the same result. Optional packages are imported on first use."""

import os
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

import torch_cdist_safe

from .passes import Finder
from .workloads import Search, Workload

_CHUNK_BYTES = 2**30
_WIDEST_FOR_KEOPS = 256
_LONGEST_KEOPS_WALK = 2**28


def _search(workload: Workload) -> Search:
    assert workload.search
    return workload.search


def ours(workload: Workload) -> Finder:
    (k, both_ways), p = _search(workload), float(workload.p)
    if both_ways:
        return lambda x1, x2: torch_cdist_safe.nearest_both(x1, x2, p)
    return lambda x1, x2: torch_cdist_safe.knn(x1, x2, k, p)


def obstacle(workload: Workload, device: str, backward: bool) -> str | None:
    """A peer's backward is timed only both ways, where the matrix is small. Elsewhere it would keep every chunk."""
    return "-" if backward and not _search(workload).both_ways else None


def chunked(workload: Workload) -> Finder:
    (k, both_ways), (b, _, n, _) = _search(workload), workload.sizes
    rows = max(1, _CHUNK_BYTES // (b * n * workload.dtype.itemsize))

    def nearest(matrix: Tensor) -> Any:
        return matrix.min(-1, keepdim=True) if k == 1 else matrix.topk(k, largest=False)

    def find(x1: Tensor, x2: Tensor) -> list[Tensor]:
        if both_ways:
            matrix = torch.cdist(x1, x2, workload.p)
            return [*matrix.min(-1), *matrix.min(-2)]
        parts = [nearest(torch.cdist(chunk, x2, workload.p)) for chunk in x1.split(rows, -2)]
        return [torch.cat(side, -2) for side in zip(*parts, strict=True)]

    return find


def keops(workload: Workload) -> Finder:
    for variable in ("KEOPS_VERBOSE", "PYKEOPS_VERBOSE"):
        os.environ.setdefault(variable, "0")
    lazy = import_module("pykeops.torch").LazyTensor
    k, both_ways = _search(workload)

    def chosen(x: Tensor, y: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
        # KeOps cannot differentiate a minimum.
        return (x - y.gather(-2, indices.expand_as(x))).norm(dim=-1), indices

    def find(x1: Tensor, x2: Tensor) -> tuple[Tensor, ...]:
        if x1.is_cuda and not import_module("pykeops.config").gpu_available:
            raise RuntimeError("KeOps found no CUDA toolkit")
        squares = lazy(x1.detach().unsqueeze(-2)).sqdist(lazy(x2.detach().unsqueeze(-3)))
        across = x1.dim() - 1
        if both_ways:
            return *chosen(x1, x2, squares.argmin(across)), *chosen(x2, x1, squares.argmin(across - 1))
        values, indices = squares.min_argmin(across) if k == 1 else squares.Kmin_argKmin(k, across)
        return values.sqrt(), indices

    return find


def keops_obstacle(workload: Workload, device: str, backward: bool) -> str | None:
    """One of its threads keeps a query in registers and walks all of x2."""
    *_, n, d = workload.sizes
    too_slow = d > _WIDEST_FOR_KEOPS or n * d > _LONGEST_KEOPS_WALK
    return obstacle(workload, device, backward) or ("not tried" if too_slow else None)


def flash_kmeans(_: Workload) -> Finder:
    assign = import_module("flash_kmeans.assign_euclid_triton").euclid_assign_triton
    return lambda x1, x2: (None, assign(x1[None], x2[None], x1[None].square().sum(-1)))


def flash_kmeans_obstacle(workload: Workload, device: str, backward: bool) -> str | None:
    applies = _search(workload) == Search(1) and workload.sizes[-1] >= 16
    return obstacle(workload, device, backward) or (None if applies else "-" if backward else "only k=1, D>=16")


def sklearn(workload: Workload) -> Finder:
    model = import_module("sklearn.neighbors").NearestNeighbors(n_neighbors=_search(workload).k, algorithm="brute")
    return lambda x1, x2: [torch.from_numpy(found) for found in model.fit(x2.numpy()).kneighbors(x1.numpy())]


def sklearn_obstacle(workload: Workload, device: str, backward: bool) -> str | None:
    applies = device == "cpu" and workload.sizes[0] == 1 and not _search(workload).both_ways
    return "no backward" if backward else None if applies else "only one CPU matrix"
