"""What is measured, and the speed that each row should reach."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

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


class Search(NamedTuple):
    """The row is one of knn, or of nearest_both, and not of cdist."""

    k: int
    both_ways: bool = False  # needs k = 1 and M = N


def _offset(x: Tensor) -> Tensor:
    return x + 100


def _clustered(x: Tensor) -> Tensor:
    centres = torch.randn(10, x.shape[-1], generator=torch.Generator().manual_seed(1)).to(x)
    return centres[torch.randint(10, x.shape[:-1], device=x.device)] + 0.01 * x


def _padded(x: Tensor) -> Tensor:
    x[..., x.shape[-2] // 2 :, :] = 0
    return x


class Inputs(NamedTuple):
    x1: Tensor
    x2: Tensor
    grad_output: Tensor  # for a search, one for each direction, stacked


@dataclass(frozen=True)
class Workload:
    name: str
    shape: tuple[int, int, int | None, int]  # B, M, N, D; an N of None means that x2 is x1
    p: float
    target: Milliseconds | Within | Speedup
    dtype: torch.dtype = torch.float32
    mode: str = DEFAULT_MODE
    distort: Callable[[Tensor], Tensor] | None = None  # applied to normal random points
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

    def inputs(self, device: str) -> Inputs:
        torch.manual_seed(0)
        b, m, n, d = self.sizes
        batch = (b,) if b > 1 else ()

        def points(rows: int) -> Tensor:
            x = torch.randn(*batch, rows, d, device=device, dtype=self.dtype)
            return self.distort(x) if self.distort else x

        x1 = points(m)
        x2 = x1 if self.shape[2] is None else points(n)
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

TABLES = {
    "direct": Table(
        "Direct kernels",
        "cuda",
        ("torch", "compile"),
        (
            Workload("cloud", (1, 16384, 16384, 3), 2, Milliseconds(0.39, 0.95)),
            Workload("protein", (4, 4608, None, 3), 2, Milliseconds(0.16, 0.45)),
            Workload("nine", (1, 16384, 16384, 9), 2, Milliseconds(0.50, 1.6)),
            Workload("many-small", (70000, 20, 20, 2), 2, Milliseconds(0.10, 0.45)),
            Workload("boxes", (1, 2400, 60, 4), 1, Milliseconds(0.05, 0.30)),
            Workload("pr51569", (4, 512, 512, 32), 1, Milliseconds(0.05, 0.30)),
            Workload("transe", (1, 512, 14541, 200), 1, Milliseconds(0.20, 0.90)),
            Workload("adder", (1, 16, 262144, 144), 1, Milliseconds(0.14, 0.65)),
            Workload("chebyshev", (1, 4096, 4096, 128), math.inf, Milliseconds(0.27, 1.4)),
            Workload("cubic", (1, 4096, 4096, 128), 3, Milliseconds(1.5, 5.0)),
            Workload("metric", (1, 256, None, 512), 2, Milliseconds(0.07, 0.35)),
            Workload("one-query", (1, 1, 100000, 1536), 2, Milliseconds(0.25, 0.95)),
            Workload("long-rows", (1, 16, None, 1000000), 2, Milliseconds(0.12, 0.50)),
            Workload("gp", (1, 8192, None, 16), 2, Milliseconds(0.45, 1.6), torch.float64),
            Workload("descriptors-no-mm", _DESCRIPTORS, 2, Milliseconds(3.5, 12), mode=NO_MM),
        ),
    ),
    "product": Table(
        "Guarded matrix product",
        "cuda",
        ("torch", "compile-mm", "3xtf32"),
        (
            Workload("descriptors", _DESCRIPTORS, 2, Milliseconds(1.0, 3.1)),
            Workload("embeddings", _EMBEDDINGS, 2, Milliseconds(4.0, 13.5)),
            Workload("embeddings-bf16", _EMBEDDINGS, 2, Milliseconds(1.5, 5.0), torch.bfloat16),
            Workload("wide-f64", (1, 8192, 8192, 256), 2, Milliseconds(1.5, 4.4), torch.float64),
            Workload("offset", _DESCRIPTORS, 2, Within(1.15, "descriptors"), distort=_offset),
            Workload("clustered", _DESCRIPTORS, 2, Within(1.35, "descriptors-no-mm"), distort=_clustered),
            Workload("padded", _DESCRIPTORS, 2, Within(1.35, "descriptors-no-mm"), distort=_padded),
        ),
    ),
    "neighbours": Table(
        "Neighbours",
        "cuda",
        ("chunked", "keops", "flash-kmeans"),
        (
            Workload("nearest", (1, 102400, 102400, 3), 2, Milliseconds(3.3), search=Search(1)),
            Workload("graph", (1, 102400, 102400, 3), 2, Milliseconds(7), search=Search(16)),
            Workload("search", (1, 10000, 1000000, 128), 2, Milliseconds(45), search=Search(10)),
            Workload("codebook", (1, 65536, 8192, 256), 2, Milliseconds(3.3), search=Search(1)),
            Workload("bank", (1, 25088, 20000, 1536), 2, Milliseconds(16), search=Search(9)),
            Workload("chamfer", (16, 2048, 2048, 3), 2, Milliseconds(both=0.6), search=Search(1, both_ways=True)),
            Workload("lone-point", (1, 1, 10000000, 3), 2, Milliseconds(), search=Search(16)),
            Workload("lone-vector", (1, 1, 10000000, 32), 2, Milliseconds(), search=Search(10)),
        ),
    ),
    "cpu": Table(
        "CPU",
        "cpu",
        ("torch", "torch-no-mm", "scipy"),
        (
            Workload("cpu-cloud", (1, 4096, 4096, 3), 2, Speedup(1.5)),
            Workload("cpu-nine", (1, 4096, 4096, 9), 2, Speedup(1.5)),
            Workload("cpu-descriptors", (1, 2048, 2048, 128), 2, Speedup(1.0)),
            Workload("cpu-embeddings", (1, 2048, 2048, 768), 2, Speedup(1.0)),
            Workload("cpu-transe", (1, 512, 4096, 200), 1, Speedup(8)),
            Workload("cpu-chebyshev", (1, 1024, 1024, 128), math.inf, Speedup(4)),
            Workload("cpu-cubic", (1, 512, 512, 128), 3, Speedup(4)),
            Workload("cpu-one-query", (1, 1, 20000, 1536), 2, Speedup(5)),
        ),
    ),
    "cpu-neighbours": Table(
        "Neighbours on the CPU",
        "cpu",
        ("sklearn",),
        (
            Workload("cpu-graph", (1, 10000, 100000, 3), 2, Speedup(1.0, "sklearn"), search=Search(10)),
            Workload("cpu-search", (1, 10000, 100000, 128), 2, Speedup(1.0, "sklearn"), search=Search(10)),
        ),
    ),
}
