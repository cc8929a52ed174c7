"""Times searches of embeddings beside matmul with topk and, on a CPU, Faiss: python -m bench.retrieval."""

import argparse
import functools
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from torch_cdist_safe import Index, knn

from . import embeddings
from .datasets import DATASETS, Dataset, clusters, pair
from .timer import mebibytes, milliseconds, time_and_peak

_CHECKED_QUERIES = 32
_CHUNK_BYTES = 2**30


class Case(NamedTuple):
    queries: int
    rows: int
    features: int
    k: int
    metric: str
    data: str = "normal"
    dtype: torch.dtype = torch.float32

    def name(self) -> str:
        notes = [self.metric.replace("_", " "), *[self.data] * (self.data != "normal")]
        notes += [str(self.dtype).removeprefix("torch.")] * (self.dtype != torch.float32)
        return f"{self.queries} x {self.rows:,} x {self.features}, k={self.k}, {', '.join(notes)}"


def _cases(queries: int, rows: int, half_type: torch.dtype, with_tokens: bool) -> list[Case]:
    tokens = Case(
        queries, min(rows, embeddings.TOKENS - queries), embeddings.FEATURES, 10, "cosine", "token embeddings"
    )
    return [
        *(
            Case(queries, rows, 128, k, metric)
            for k in (10, 1000)
            for metric in ("euclidean", "cosine", "inner_product")
        ),
        *(Case(max(queries // 4, 1), rows, 128, k, "euclidean") for k in (100, 129)),
        Case(max(queries // 4, 1), rows, 768, 1000, "cosine"),
        Case(queries, rows, 128, 10, "inner_product", "uneven lengths"),
        Case(queries, rows // 5, 128, 10, "euclidean", "100 tight clusters"),
        Case(queries, rows, 256, 10, "cosine", "classifier features"),
        Case(queries, rows, 192, 10, "cosine", "photo patches"),
        *[tokens] * with_tokens,
        Case(1, rows, 768, 1000, "euclidean"),
        *(
            Case(1, rows, 768, 10, metric, dtype=dtype)
            for dtype in (torch.float32, half_type)
            for metric in ("euclidean", "cosine")
        ),
        Case(1, rows // 10, 4096, 10, "euclidean", dtype=half_type),
    ]


def _inputs(case: Case, device: str, tokens: Dataset) -> tuple[Tensor, Tensor]:
    datasets = {**DATASETS, "100 tight clusters": clusters(100, 0.005), "token embeddings": tokens}
    x1, x2 = pair(datasets.get(case.data, DATASETS["normal"]), case.queries, case.rows, case.features, device)
    if case.data == "uneven lengths":
        x2 = x2 * torch.logspace(-2, 2, case.rows, device=device)[torch.randperm(case.rows), None]
    return x1.to(case.dtype), x2.to(case.dtype)


def _contenders(case: Case, x1: Tensor, x2: Tensor) -> dict[str, Callable[[], Tensor]]:
    """Each gives the indices. The peers, like the Index, prepare the rows before they are timed."""
    k, index = min(case.k, case.rows), Index(x2, metric=case.metric)
    prepare = functools.partial(torch.nn.functional.normalize, dim=-1) if case.metric == "cosine" else torch.clone
    rows, step = prepare(x2), max(1, _CHUNK_BYTES // (case.rows * x2.element_size()))
    # The nearest row has the largest a.b - |b|^2 / 2.
    bias = rows.square().sum(-1) / -2 if case.metric == "euclidean" else None
    found: dict[str, Callable[[], Tensor]] = {
        "knn": lambda: knn(x1, x2, k, metric=case.metric).indices,
        "Index": lambda: index.knn(x1, k).indices,
        "matmul and topk": lambda: torch.cat(
            [linear(part, rows, bias).topk(k).indices for part in prepare(x1).split(step)]
        ),
    }
    if x1.is_cpu:
        flat = getattr(import_module("faiss"), "IndexFlatIP" if bias is None else "IndexFlatL2")(case.features)
        flat.add(rows.float().numpy())
        found["Faiss"] = lambda: torch.from_numpy(flat.search(prepare(x1).float().numpy(), k)[1])
    return found


def _share_wrong(case: Case, x1: Tensor, x2: Tensor, indices: Tensor) -> float:
    """Of the neighbours that are worse than the true k-th by more than twice the error bound of their values."""
    a, b = x1[:_CHECKED_QUERIES].double(), x2.double()
    if case.metric == "cosine":
        a, b = (torch.nn.functional.normalize(x, dim=-1) for x in (a, b))
        distances = (1 - a @ b.T).clamp(min=0)
        allowed = 2e-5 * distances + 4e-7 * distances.sqrt() + 1e-13
    elif case.metric == "euclidean":
        distances = torch.cdist(a, b)
        allowed = 1e-5 * distances
    else:
        distances, allowed = -a @ b.T, 1e-5 * a.abs() @ b.abs().T
    last = distances.kthvalue(indices.shape[1], keepdim=True).values
    return ((distances - 2 * allowed).gather(1, indices[:_CHECKED_QUERIES]) > last).double().mean().item()


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--sizes", type=int, nargs=2, metavar=("QUERIES", "ROWS"))
    parser.add_argument("--budget", type=float, default=1.0, help="seconds for each timing")
    tokens = parser.add_mutually_exclusive_group().add_argument
    tokens("--tokens", type=Path, metavar="FILE", help="from python -m bench.embeddings (default: download the model)")
    tokens("--no-tokens", action="store_true", help="leave out the trained token embeddings")
    options = parser.parse_args(arguments)
    sizes = options.sizes or ((1024, 10**5) if options.device == "cpu" else (4096, 10**6))
    print(f"On {options.device}, in ms, with a GPU's peak memory, and the share of any wrong neighbours.\n")
    half_type = torch.bfloat16 if options.device == "cpu" else torch.float16
    for number, case in enumerate(_cases(sizes[0], sizes[1], half_type, not options.no_tokens)):
        x1, x2 = _inputs(case, options.device, embeddings.token_embeddings(options.tokens))
        contenders, cells = _contenders(case, x1, x2), []
        if number == 0:
            print(f"| Queries x rows x D | {' | '.join(contenders)} |\n{'|---' * (len(contenders) + 1)}|")
        for call in contenders.values():
            wrong, (ms, peak) = _share_wrong(case, x1, x2, call()), time_and_peak(call, options.device, options.budget)
            notes = [f"{mebibytes(peak)} MiB"] * (peak is not None) + [f"{100 * wrong:.2g}% wrong"] * (wrong > 0)
            cells.append(", ".join((milliseconds(ms), *notes)))
        print(f"| {case.name()} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
