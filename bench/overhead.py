"""The time of a call too small to do any real work, which is all spent on the host."""

import functools
import time
from collections.abc import Callable

import torch

import torch_cdist_safe

from . import passes
from .workloads import Inputs

_SHAPE = (4, 5, 3)
_CALLS = 50
_MOST_EXTRA_MICROSECONDS = {"forward": 40, "forward plus backward": 100}  # on a CPU


def _microseconds(call: Callable[[], object], device: str) -> float:
    began = time.perf_counter()
    for _ in range(_CALLS):
        call()
    if device == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - began) * 1e6 / _CALLS


def report_overhead(devices: list[str], budget_seconds: float) -> None:
    m, n, d = _SHAPE
    print(f"M, N, D = {m}, {n}, {d}, p = 2; the best mean of {_CALLS} calls\n")
    print("| Device | Pass | ours | torch.cdist | Extra | Target |\n|---|---|---|---|---|---|")
    for device in devices:
        inputs = Inputs(*map(functools.partial(torch.randn, device=device), ((m, d), (n, d), (m, n))))
        for (name, most), make_call in zip(
            _MOST_EXTRA_MICROSECONDS.items(), (passes.forward, passes.both), strict=True
        ):
            calls = [make_call(function, inputs) for function in (torch_cdist_safe.cdist, torch.cdist)]
            # The two take turns, so that a busy machine slows both.
            rounds: list[list[float]] = []
            deadline = time.perf_counter() + budget_seconds
            while len(rounds) < 3 or time.perf_counter() < deadline:
                rounds.append([_microseconds(call, device) for call in calls])
            ours, theirs = map(min, zip(*rounds, strict=True))
            target = f"{most} us: {'met' if ours - theirs <= most else 'MISSED'}" if device == "cpu" else ""
            print(f"| {device} | {name} | {ours:.1f} us | {theirs:.1f} us | {ours - theirs:+.1f} us | {target} |")
