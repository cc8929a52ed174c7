"""The time of a call too small to do any real work, which is all spent on the host."""

import itertools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import torch_cdist_safe

from . import passes
from .workloads import Inputs

_M, _N, _D, _K = 30, 40, 8, 3
_CALLS = 50
_TARGETS = (2.5, 2.0)  # times the floor, forward and with backward


class _Floor(torch.autograd.Function):
    """Only allocates its results."""

    @staticmethod
    def forward(ctx: Any, x1: Tensor, x2: Tensor) -> Tensor:
        ctx.save_for_backward(x1, x2)
        return x1.new_empty(x1.shape[0], x2.shape[0])

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, Tensor]:
        x1, x2 = ctx.saved_tensors
        return torch.empty_like(x1), torch.empty_like(x2)


class _Row(NamedTuple):
    label: str
    function: passes.Cdist
    dtype: torch.dtype = torch.float32
    is_ours: bool = True
    k: int | None = None
    changes_shape: bool = False


def _knn(x1: Tensor, x2: Tensor) -> Tensor:
    return torch_cdist_safe.knn(x1, x2, _K).distances


_ROWS = (
    _Row("the floor", _Floor.apply, is_ours=False),
    _Row("torch.cdist, p=1", lambda x1, x2: torch.cdist(x1, x2, 1.0), is_ours=False),
    _Row("cdist, float32", torch_cdist_safe.cdist),
    _Row("cdist, bfloat16", torch_cdist_safe.cdist, torch.bfloat16),
    _Row("cdist, float16", torch_cdist_safe.cdist, torch.float16),
    _Row("cdist, float64", torch_cdist_safe.cdist, torch.float64),
    _Row("cdist, a new shape each call", torch_cdist_safe.cdist, changes_shape=True),
    _Row("knn, float32", _knn, k=_K),
    _Row("knn, bfloat16", _knn, torch.bfloat16, k=_K),
)


def _inputs(row: _Row, device: str) -> list[Inputs]:
    """One for each call of a round."""
    nearby = itertools.product(range(_M - 3, _M + 4), range(_N - 4, _N + 5))
    sizes = itertools.islice(nearby, _CALLS) if row.changes_shape else [(_M, _N)]
    inputs = [
        Inputs(*(torch.randn(shape, dtype=row.dtype, device=device) for shape in ((m, _D), (n, _D), (m, row.k or n))))
        for m, n in sizes
    ]
    return inputs * (_CALLS // len(inputs))


def _microseconds(calls: list[Callable[[], object]], device: str) -> float:
    began = time.perf_counter()
    for call in calls:
        call()
    if device == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - began) * 1e6 / len(calls)


def _best_times(make_call: Callable[..., Callable[[], object]], device: str, budget_seconds: float) -> list[float]:
    """The rows take turns, so that a busy machine slows them all."""
    calls = [[make_call(row.function, inputs) for inputs in _inputs(row, device)] for row in _ROWS]
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + budget_seconds
    while len(rounds) < 3 or time.perf_counter() < deadline:
        rounds.append([_microseconds(of_row, device) for of_row in calls])
    return list(map(min, zip(*rounds, strict=True)))


def report_overhead(devices: list[str], budget_seconds: float) -> None:
    print(f"M, N, D = {_M}, {_N}, {_D}; the best mean of {_CALLS} calls, forward / with backward\n")
    print("| Device | Call | Microseconds | Times the floor | Target |\n|---|---|---|---|---|")
    for device in devices:
        times = [_best_times(make_call, device, budget_seconds) for make_call in (passes.forward, passes.both)]
        for row, forward, both in zip(_ROWS, *times, strict=True):
            ratios = forward / times[0][0], both / times[1][0]
            verdicts = ("met" if ratio <= most else "MISSED" for ratio, most in zip(ratios, _TARGETS, strict=True))
            cells = device, row.label, f"{forward:.1f} / {both:.1f}", "{:.2f} / {:.2f}".format(*ratios)
            print(f"| {' | '.join(cells)} | {' / '.join(verdicts) if row.is_ours else ''} |")
