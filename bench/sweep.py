"""Times many workloads briefly beside torch.cdist, and lists those that we lose."""

import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import passes
from .overhead import _D, _M, _N, _TARGETS, _Floor
from .peers import OURS, PEERS
from .report import machine
from .timer import time_once
from .workloads import NO_LOSS, Inputs, Workload

_PASSES = {"forward": "forward", "both": "with backward"}
_LEAST_ROUNDS = 3


class Timing(NamedTuple):
    """One pass of one case, in milliseconds."""

    ours: float
    torch: float | None  # None if it must not be tried
    floor: float  # an empty autograd.Function, by the same timer
    cast: bool = False  # torch refused the dtype, so its time includes casts to float32 and back


Case = tuple[Workload, dict[str, Timing]]


def verdict(timing: Timing, which: str) -> str:
    index = list(_PASSES).index(which)
    if timing.torch is None:
        return "not compared"
    if timing.ours <= NO_LOSS[index] * timing.torch:
        return "met"
    return "within the host target" if timing.ours <= _TARGETS[index] * timing.floor else "MISSED"


def _in_float32(function: Callable[..., Any]) -> passes.Cdist:
    def cast(x1: Tensor, x2: Tensor) -> Tensor:
        wide = x1.float()
        return function(wide, wide if x2 is x1 else x2.float()).to(x1.dtype)

    return cast


def _median_times(calls: list[Callable[[], object]], device: str, budget_seconds: float) -> list[float]:
    """The calls take turns, so that a busy machine slows them all. The first round is a warm-up."""
    for call in calls:
        time_once(call, device)
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + budget_seconds
    while len(rounds) < _LEAST_ROUNDS or time.perf_counter() < deadline:
        rounds.append([time_once(call, device) for call in calls])
    return list(map(statistics.median, zip(*rounds, strict=True)))


def _time_pass(workload: Workload, inputs: Inputs, which: str, budget_seconds: float) -> Timing:
    device, peer = inputs.x1.device.type, PEERS["torch"]
    make_call = passes.both if which == "both" else passes.forward
    tiny = Inputs(*(torch.zeros(shape, device=device) for shape in ((_M, _D), (_N, _D), (_M, _N))))
    ours, floor = make_call(OURS.make(workload), inputs), make_call(_Floor.apply, tiny)
    if peer.obstacle(workload, device, which == "both"):
        our_ms, floor_ms = _median_times([ours, floor], device, budget_seconds)
        return Timing(our_ms, None, floor_ms)
    theirs, cast = make_call(peer.make(workload), inputs), False
    if workload.dtype.itemsize == 2:
        try:
            theirs()
        except RuntimeError as error:
            if "not implemented" not in str(error):
                raise
            theirs, cast = make_call(_in_float32(peer.make(workload)), inputs), True
    our_ms, their_ms, floor_ms = _median_times([ours, theirs, floor], device, budget_seconds)
    return Timing(our_ms, their_ms, floor_ms, cast)


def _facts(workload: Workload) -> dict[str, Any]:
    dtype = str(workload.dtype).removeprefix("torch.")
    return {
        "case": workload.name,
        "shape": workload.shape,
        "p": f"{workload.p:g}",
        "dtype": dtype,
        "data": workload.data,
    }


def _print_losses(cases: list[Case]) -> None:
    losses = [
        (timing.ours / timing.torch, workload, which, timing)
        for workload, timings in cases
        for which, timing in timings.items()
        if timing.torch and timing.ours > timing.torch
    ]
    print(
        "| Case | B, M, N, D | p | dtype | Data | Pass | Our ms | torch's ms | Times torch | Times the floor | Target |"
    )
    print("|---" * 11 + "|")
    for ratio, workload, which, timing in sorted(losses, key=lambda loss: -loss[0]):
        facts = _facts(workload) | {"shape": ", ".join(str(size or "self") for size in workload.shape)}
        times = f"{timing.ours:.3g}", f"{timing.torch:.3g}" + ", cast" * timing.cast
        ratios = f"{ratio:.2f}", f"{timing.ours / timing.floor:.1f}"
        print("| " + " | ".join((*facts.values(), _PASSES[which], *times, *ratios, verdict(timing, which))) + " |")


def _print_summary(cases: list[Case]) -> None:
    print("\n| Pass | Compared | Median times torch | Worst | Slower | Over 1.1 | And over host target | Floor, us |")
    print("|---" * 8 + "|")
    for which, words in _PASSES.items():
        timings = [of_case[which] for _, of_case in cases]
        ratios = [timing.ours / timing.torch for timing in timings if timing.torch]
        verdicts = [verdict(timing, which) for timing in timings]
        missed = verdicts.count("MISSED")
        spread = (f"{statistics.median(ratios):.2f}", f"{max(ratios):.2f}") if ratios else ("-", "-")
        counts = sum(ratio > 1 for ratio in ratios), missed + verdicts.count("within the host target"), missed
        floor = f"{1e3 * statistics.median(timing.floor for timing in timings):.0f}"
        print("| " + " | ".join(map(str, (words, len(ratios), *spread, *counts, floor))) + " |")


def _record(workload: Workload, timings: dict[str, Timing]) -> dict[str, Any]:
    found = {which: timing._asdict() | {"verdict": verdict(timing, which)} for which, timing in timings.items()}
    return _facts(workload) | found


def report_sweep(
    workloads: list[Workload], seed: int, device: str, budget_seconds: float, json_path: Path | None
) -> None:
    """A run that fails or is interrupted still reports the cases that it finished."""
    print(", ".join(f"{name}: {value}" for name, value in machine().items()))
    print(f"{len(workloads)} cases on {device}, seed {seed}. The calls that are slower than torch.cdist:\n", flush=True)
    header = {"machine": machine(), "device": device, "seed": seed}
    cases: list[Case] = []
    try:
        for workload in workloads:
            inputs = workload.inputs(device, seed)
            cases.append((workload, {which: _time_pass(workload, inputs, which, budget_seconds) for which in _PASSES}))
    finally:
        if cases:
            _print_losses(cases)
            _print_summary(cases)
        if len(cases) < len(workloads):
            print(f"\nStopped in {_facts(workloads[len(cases)])}")
        if json_path:
            run = header | {"cases": [_record(*case) for case in cases]}
            json_path.write_text(json.dumps(run, indent=1) + "\n")
