"""kernel_matmul and logsumexp beside torch in chunks, torch.compile and KeOps, with each one's error."""

import functools
import math
import os
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

import torch_cdist_safe

from .datasets import DATASETS, pair
from .timer import mebibytes, time_and_peak

Reduce = Callable[[Tensor, Tensor, Tensor], Tensor]  # of x1, x2, and v or the bias as a column

_CHUNK_PAIRS = {"cpu": 2**20, "cuda": 2**28}
_WIDEST_TO_BROADCAST = 16
_SAMPLED_ROWS = 6
_KERNELS: dict[str, Callable[[Any], Any]] = {
    "rbf": lambda squares: (squares * -0.5).exp(),
    "matern52": lambda squares: (1 + (5 * squares).sqrt() + 5 / 3 * squares) * (-(5 * squares).sqrt()).exp(),
}


class Row(NamedTuple):
    function: str  # a kernel, or "logsumexp"
    points: int  # on each side
    features: int
    columns: int = 1
    data: str = "normal"
    has_peers: bool = True


def _rows(narrow: int, middle: int, wide: int) -> list[Row]:
    sizes = (narrow, 3), (middle, 64), (wide, 512)
    return [
        *(Row(function, *size) for size in sizes for function in ("rbf", "logsumexp")),
        Row("matern52", narrow, 3),
        Row("rbf", narrow, 3, columns=16),
        Row("rbf", narrow, 3, data="offset"),
        Row("logsumexp", middle, 64, data="10 tight clusters"),
        Row("rbf", wide, 192, data="photo patches"),
    ]


REDUCTIONS = {
    "cpu": _rows(8192, 4096, 2048),
    "cuda": [*_rows(100_000, 32768, 16384), Row("rbf", 1_000_000, 3, has_peers=False)],
}


def _reduced(row: Row, squares: Tensor, v: Tensor) -> Tensor:
    """From the squares of distance over lengthscale."""
    if row.function == "logsumexp":
        return (v.mT - squares / 2).logsumexp(-1, keepdim=True)
    kernel = _KERNELS[row.function](squares)
    return (kernel * v.mT).sum(-1, keepdim=True) if row.columns == 1 else kernel @ v


def _ours(row: Row, lengthscale: float) -> Reduce:
    if row.function == "logsumexp":
        return lambda x1, x2, v: torch_cdist_safe.logsumexp(x1, x2, v[:, 0], scale=0.5 / lengthscale**2)[:, None]
    return lambda x1, x2, v: torch_cdist_safe.kernel_matmul(x1, x2, v, row.function, lengthscale=lengthscale)


def _broadcast(row: Row, lengthscale: float) -> Reduce:
    return lambda x1, x2, v: _reduced(row, (x1[:, None] - x2).square().sum(-1) / lengthscale**2, v)


def _torch(row: Row, lengthscale: float) -> Reduce:
    return lambda x1, x2, v: _reduced(row, (torch.cdist(x1, x2) / lengthscale).square(), v)


def _compiled(row: Row, lengthscale: float) -> Reduce:
    def product(x1: Tensor, x2: Tensor, v: Tensor) -> Tensor:
        squares = x1.square().sum(-1)[:, None] + x2.square().sum(-1) - 2 * x1 @ x2.T
        return _reduced(row, squares.clamp(min=0) / lengthscale**2, v)

    torch.compiler.reset()
    return torch.compile(
        _broadcast(row, lengthscale) if row.features <= _WIDEST_TO_BROADCAST else product, dynamic=False
    )


def _keops(row: Row, lengthscale: float) -> Reduce:
    for variable in ("KEOPS_VERBOSE", "PYKEOPS_VERBOSE"):
        os.environ.setdefault(variable, "0")
    lazy = import_module("pykeops.torch").LazyTensor

    def reduce(x1: Tensor, x2: Tensor, v: Tensor) -> Tensor:
        if x1.is_cuda and not import_module("pykeops.config").gpu_available:
            raise RuntimeError("KeOps found no CUDA toolkit")
        squares = lazy(x1[:, None]).sqdist(lazy(x2[None])) / lengthscale**2
        if row.function == "logsumexp":
            return (lazy(v[None]) - squares / 2).logsumexp(1)
        return (_KERNELS[row.function](squares) * lazy(v[None])).sum(1)

    return reduce


class Peer(NamedTuple):
    label: str
    make: Callable[[Row, float], Reduce]
    in_chunks: bool = False
    widest_backward: float = math.inf


_OURS = Peer("ours", _ours)
_PEERS = {
    "torch": Peer("torch.cdist, in chunks", _torch, in_chunks=True),
    "compile": Peer("torch.compile, in chunks", _compiled, in_chunks=True),
    "keops": Peer("KeOps", _keops, widest_backward=64),  # wider rows can take a minute
}


def _passes(function: Reduce, inputs: Sequence[Tensor], step: int, backward: bool) -> tuple[Tensor, ...]:
    """The result, and with backward the gradient of x1. Each chunk runs both passes, so none is kept."""
    x1, x2, v, grad_output = inputs
    if not backward:
        return (function(x1, x2, v) if step >= len(x1) else torch.cat([function(x, x2, v) for x in x1.split(step)]),)
    x2, results, gradients = x2.detach().requires_grad_(), [], []
    for chunk, weights in zip(x1.split(step), grad_output.split(step), strict=True):
        chunk = chunk.detach().requires_grad_()
        result = function(chunk, x2, v)
        result.backward(weights)
        assert chunk.grad is not None
        results.append(result.detach())
        gradients.append(chunk.grad)
    return torch.cat(results), torch.cat(gradients)


def _figures(peer: Peer, row: Row, inputs: Sequence[Tensor], lengthscale: float, budget: float) -> str:
    """The errors are those of a few rows of the result and of x1's gradient, relative to the largest true entry."""
    x1, x2, v, grad_output = inputs
    device = x1.device.type
    sample = torch.linspace(0, len(x1) - 1, _SAMPLED_ROWS).long()
    exact = [x.double() for x in (x1[sample], x2, v, grad_output[sample])]
    expected = _passes(_broadcast(row, lengthscale), exact, 1, backward=True)
    function, step = peer.make(row, lengthscale), max(1, _CHUNK_PAIRS[device] // len(x2)) if peer.in_chunks else len(x1)
    times, errors, peaks = [], [], []
    for backward, true in zip((False, True), expected, strict=True):
        if backward and row.features > peer.widest_backward:
            break
        call = functools.partial(_passes, function, inputs, step, backward)
        errors.append(f"{(call()[-1][sample] - true).abs().max() / true.abs().max():.0e}")
        ms, peak = time_and_peak(call, device, budget)
        times.append(f"{ms:.2f}")
        peaks.append(mebibytes(peak))
    return " | ".join(" / ".join(figures) for figures in (times, errors, peaks))


def report_reductions(rows: Sequence[Row], peers: Sequence[str] | None, device: str, budget_seconds: float) -> None:
    names = [name for name in peers or _PEERS if name in _PEERS and (name != "keops" or find_spec("pykeops"))]
    print(f"float32, {device}. Forward / forward plus backward for x1 and x2.\n")
    print("| Function | M = N | D | Columns | Data | By | ms | Error | Peak MiB |\n" + "|---" * 9 + "|")
    for row in rows:
        x1, x2 = pair(DATASETS[row.data], row.points, row.points, row.features, device)
        torch.manual_seed(0)
        inputs = x1, x2, *torch.randn(2, row.points, row.columns, device=device)
        # A twentieth of the pairs are within one lengthscale.
        lengthscale = torch_cdist_safe.cdist(x1[:256], x2[:256]).quantile(0.05).item()
        for peer in (_OURS, *(_PEERS[name] for name in names if row.has_peers)):
            try:
                figures = _figures(peer, row, inputs, lengthscale, budget_seconds)
            except Exception as error:
                if peer is _OURS:
                    raise
                figures = f"{type(error).__name__} | - | -"
            print(f"| {' | '.join(map(str, row[:5]))} | {peer.label} | {figures} |", flush=True)
