"""A gradient penalty: forward, backward with a graph, and backward through that."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

import torch_cdist_safe

from .timer import median_time

PENALTY_SHAPES = {"cuda": (8192, 8192, 512), "cpu": (1024, 1024, 128)}

Cdist = Callable[[Tensor, Tensor, float], Tensor]

# torch.cdist has second derivatives only through its matrix product.
_ROWS: tuple[tuple[str, Cdist, float], ...] = (
    ("torch.cdist", torch.cdist, 2),
    *(("ours", torch_cdist_safe.cdist, p) for p in (2, 1, 3)),
)


def _penalty_gradients(function: Cdist, x1: Tensor, x2: Tensor, p: float, weights: Tensor) -> tuple[Tensor, ...]:
    (slopes,) = torch.autograd.grad(function(x1, x2, p), x1, weights, create_graph=True)
    return torch.autograd.grad((slopes.norm(dim=-1) - 1).square().mean(), (x1, x2, weights))


def _peak(call: Callable[[], object], device: str, output_bytes: int) -> str:
    if device == "cpu":
        return "-"
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    peak = torch.cuda.max_memory_allocated() - before
    return f"{peak / 2**20:.0f} MiB, {peak / output_bytes:.1f} outputs"


def report_penalty(shape: tuple[int, int, int], device: str, budget_seconds: float) -> None:
    m, n, d = shape
    x1, x2 = (torch.randn(rows, d, device=device, requires_grad=True) for rows in (m, n))
    # Under any loss that is not linear in the distances, the grad_output gradient is in the graph too.
    weights = torch.randn(m, n, device=device, requires_grad=True)
    print(f"M, N, D = {m}, {n}, {d}, float32, {device}\n")
    print("| | p | Time | Peak memory |\n|---|---|---|---|")
    for name, function, p in _ROWS:
        call = functools.partial(_penalty_gradients, function, x1, x2, p, weights)
        call()
        milliseconds = median_time(call, device, budget_seconds)
        print(f"| {name} | {p} | {milliseconds:.1f} ms | {_peak(call, device, weights.nbytes)} |", flush=True)
