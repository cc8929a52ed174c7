"""What is measured, and the speed that each row should reach."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from .datasets import DATASETS, pair

DEFAULT_MODE = "use_mm_for_euclid_dist_if_necessary"
NO_MM = "donot_use_mm_for_euclid_dist"


class Milliseconds(NamedTuple):
    """At most so long on an H100. None sets no target."""

    forward: float | None = None
    both: float | None = None


class Within(NamedTuple):
    """At most `factor` times our own time on another row."""

    factor: float
    row: str


class Speedup(NamedTuple):
    """At least `factor` times as fast as a peer in the same run."""

    factor: float
    peer: str = "torch"


class TimesTorch(NamedTuple):
    """At most so many times as long as torch.cdist in the same run."""

    forward: float
    both: float


NO_LOSS = TimesTorch(1.1, 1.1)


class Search(NamedTuple):
    """The row is one of knn, or of nearest_both, and not of cdist."""

    k: int
    both_ways: bool = False  # needs k = 1 and M = N


class Inputs(NamedTuple):
    x1: Tensor
    x2: Tensor
    grad_output: Tensor  # for a search, one for each direction, stacked


@dataclass(frozen=True)
class Workload:
    name: str
    shape: tuple[int, int, int | None, int]  # B, M, N, D; an N of None means that x2 is x1
    p: float
    target: Milliseconds | Within | Speedup | TimesTorch
    dtype: torch.dtype = torch.float32
    mode: str = DEFAULT_MODE
    data: str = "normal"  # a key of DATASETS
    search: Search | None = None

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        b, m, n, d = self.shape
        return b, m, n or m, d

    @property
    def work(self) -> int:
        return math.prod(self.sizes)

    def resized(self, resize: Callable[[int], int]) -> "Workload":
        b, m, n, d = self.shape
        return replace(self, shape=(resize(b), resize(m), n and resize(n), resize(d)))

    def inputs(self, device: str, seed: int = 0) -> Inputs:
        torch.manual_seed(seed)
        b, m, n, d = self.sizes
        batch = (b,) if b > 1 else ()
        is_self = self.shape[2] is None
        if self.data == "normal":  # drawn in the row's dtype, so that float64 uses all its bits
            x1 = torch.randn(*batch, m, d, device=device, dtype=self.dtype)
            x2 = x1 if is_self else torch.randn(*batch, n, d, device=device, dtype=self.dtype)
        else:
            first, second = pair(DATASETS[self.data], m, 0 if is_self else n, d, device, seed, batch)
            x1 = first.to(self.dtype)
            x2 = x1 if is_self else second.to(self.dtype)
        shape = (*batch, m, n)
        if self.search:
            shape = (2, *batch, m) if self.search.both_ways else (1, *batch, m, self.search.k)
        return Inputs(x1, x2, torch.randn(shape, device=device, dtype=self.dtype))


# Sizes below 16, such as the 3 of a point cloud, define a workload and so stay as they are.
SIZES: dict[str, Callable[[int], int]] = {
    "exact": lambda size: size,
    "odd": lambda size: size if size < 16 else size + 1 if size < 64 else size - 3,
    "larger": lambda size: size if size < 16 else size * 4 // 3,
}


class Table(NamedTuple):
    title: str
    device: str
    peers: tuple[str, ...]
    rows: tuple[Workload, ...]


_DESCRIPTORS = (1, 16384, 16384, 128)
_EMBEDDINGS = (1, 16384, 16384, 768)
_ORDINARY = (
    Workload("photo-patches-192", (1, 16381, 16381, 192), 2, Milliseconds(2.1, 8), data="photo patches"),
    Workload("photo-patches-768", (1, 16381, 16381, 768), 2, Milliseconds(4.5, 20), data="photo patches"),
    Workload("unscaled-table", (1, 16381, 16381, 30), 2, Milliseconds(1.2, 4.5), data="unscaled table"),
    Workload("classifier-features", (1, 16381, 16381, 256), 2, Milliseconds(2.3, 8.5), data="classifier features"),
    Workload("30-clusters", (1, 16381, 16381, 384), 2, Milliseconds(2.9, 11.5), data="30 clusters"),
    Workload("200-clusters", (1, 16381, 16381, 768), 2, Milliseconds(4.5, 20), data="200 clusters"),
    Workload("low-rank", (1, 16381, 16381, 128), 2, NO_LOSS, data="low rank"),
    Workload("near-duplicates", (1, 16381, 16381, 128), 2, NO_LOSS, data="near-duplicates"),
)

TABLES = {
    "direct": Table(
        "Direct kernels",
        "cuda",
        ("torch", "compile"),
        (
            Workload("point-cloud", (1, 16384, 16384, 3), 2, Milliseconds(0.39, 0.95)),
            Workload("protein-atoms", (4, 4608, None, 3), 2, Milliseconds(0.16, 0.45)),
            Workload("nine-features", (1, 16384, 16384, 9), 2, Milliseconds(0.50, 1.6)),
            Workload("tiny-matrices", (70000, 20, 20, 2), 2, Milliseconds(0.10, 0.45)),
            Workload("box-matching", (1, 2400, 60, 4), 1, Milliseconds(0.05, 0.30)),
            Workload("small-batch-l1", (4, 512, 512, 32), 1, Milliseconds(0.05, 0.30)),
            Workload("knowledge-graph-l1", (1, 512, 14541, 200), 1, Milliseconds(0.20, 0.90)),
            Workload("few-rows-l1", (1, 16, 262144, 144), 1, Milliseconds(0.14, 0.65)),
            Workload("chebyshev", (1, 4096, 4096, 128), math.inf, Milliseconds(0.27, 1.4)),
            Workload("minkowski-3", (1, 4096, 4096, 128), 3, Milliseconds(1.5, 5.0)),
            Workload("metric-learning", (1, 256, None, 512), 2, Milliseconds(0.07, 0.35)),
            Workload("one-query", (1, 1, 100000, 1536), 2, Milliseconds(0.25, 0.95)),
            Workload("long-rows", (1, 16, None, 1000000), 2, Milliseconds(0.12, 0.50)),
            Workload("gaussian-process", (1, 8192, None, 16), 2, Milliseconds(0.45, 1.6), torch.float64),
            Workload("descriptors-no-matmul", _DESCRIPTORS, 2, Milliseconds(3.5, 12), mode=NO_MM),
        ),
    ),
    "product": Table(
        "Guarded matrix product",
        "cuda",
        ("torch", "compile-mm", "3xtf32"),
        (
            Workload("descriptors", _DESCRIPTORS, 2, Milliseconds(0.75, 2.6)),
            Workload("embeddings", _EMBEDDINGS, 2, Milliseconds(2.4, 9.5)),
            Workload("embeddings-bf16", _EMBEDDINGS, 2, Milliseconds(1.0, 4.1), torch.bfloat16),
            Workload("wide-rows-f64", (1, 8192, 8192, 256), 2, Milliseconds(1.5, 4.4), torch.float64),
            Workload("offset-data", _DESCRIPTORS, 2, Within(1.15, "descriptors"), data="offset"),
            Workload(
                "10-tight-clusters", _DESCRIPTORS, 2, Within(1.35, "descriptors-no-matmul"), data="10 tight clusters"
            ),
            Workload("zero-padded", _DESCRIPTORS, 2, Within(1.35, "descriptors-no-matmul"), data="padded"),
        ),
    ),
    "ordinary": Table("Ordinary data", "cuda", ("torch",), _ORDINARY),
    "ordinary-f64": Table(
        "Ordinary data",
        "cuda",
        ("torch",),
        tuple(
            replace(row, name=f"{row.name}-f64", target=TimesTorch(1.0, 1.15), dtype=torch.float64)
            for row in _ORDINARY[:5]
        ),
    ),
    "neighbours": Table(
        "Neighbours",
        "cuda",
        ("chunked", "keops", "flash-kmeans"),
        (
            Workload("nearest-point", (1, 102400, 102400, 3), 2, Milliseconds(3.3), search=Search(1)),
            Workload("knn-graph", (1, 102400, 102400, 3), 2, Milliseconds(7), search=Search(16)),
            Workload("vector-search", (1, 10000, 1000000, 128), 2, Milliseconds(45), search=Search(10)),
            Workload("codebook-lookup", (1, 65536, 8192, 256), 2, Milliseconds(3.3), search=Search(1)),
            Workload("memory-bank", (1, 25088, 20000, 1536), 2, Milliseconds(16), search=Search(9)),
            Workload("chamfer", (16, 2048, 2048, 3), 2, Milliseconds(both=0.6), search=Search(1, both_ways=True)),
            Workload("one-point-query", (1, 1, 10000000, 3), 2, Milliseconds(), search=Search(16)),
            Workload("one-vector-query", (1, 1, 10000000, 32), 2, Milliseconds(), search=Search(10)),
        ),
    ),
    "cpu": Table(
        "Distances on the CPU",
        "cpu",
        ("torch", "torch-no-mm", "scipy"),
        (
            Workload("cpu-point-cloud", (1, 4096, 4096, 3), 2, Speedup(1.5)),
            Workload("cpu-nine-features", (1, 4096, 4096, 9), 2, Speedup(1.5)),
            Workload("cpu-descriptors", (1, 2048, 2048, 128), 2, Speedup(1.0)),
            Workload("cpu-embeddings", (1, 2048, 2048, 768), 2, Speedup(1.0)),
            Workload("cpu-knowledge-graph-l1", (1, 512, 4096, 200), 1, Speedup(8)),
            Workload("cpu-chebyshev", (1, 1024, 1024, 128), math.inf, Speedup(4)),
            Workload("cpu-minkowski-3", (1, 512, 512, 128), 3, Speedup(4)),
            Workload("cpu-one-query", (1, 1, 20000, 1536), 2, Speedup(5)),
        ),
    ),
    "cpu-neighbours": Table(
        "Neighbours on the CPU",
        "cpu",
        ("sklearn",),
        (
            Workload("cpu-knn-graph", (1, 10000, 100000, 3), 2, Speedup(1.0, "sklearn"), search=Search(10)),
            Workload("cpu-vector-search", (1, 10000, 100000, 128), 2, Speedup(1.0, "sklearn"), search=Search(10)),
        ),
    ),
}
