"""The one timer. A GPU is idle when the clock starts, so the host's share of a call counts."""

import statistics
import time
from collections.abc import Callable

import torch

_MOST_REPETITIONS = 200


def milliseconds(ms: float) -> str:
    return f"{ms:.0f}" if ms >= 100 else f"{ms:#.3g}"


def time_once(call: Callable[[], object], device: str) -> float:
    """Milliseconds."""
    if device == "cpu":
        began = time.perf_counter()
        call()
        return (time.perf_counter() - began) * 1e3
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    stream = torch.cuda.current_stream()
    end.record(stream)  # an event is only created when it is first recorded
    torch.cuda.synchronize()
    start.record(stream)
    call()
    end.record(stream)
    end.synchronize()
    return start.elapsed_time(end)


def median_time(call: Callable[[], object], device: str, budget_seconds: float) -> float:
    """Milliseconds, for a call that has run before. The slower it is, the fewer the repetitions, down to one."""
    first = time_once(call, device)
    if first > 2e3 * budget_seconds:
        return first
    deadline = time.perf_counter() + budget_seconds
    times = [first]
    while len(times) < 3 or (len(times) < _MOST_REPETITIONS and time.perf_counter() < deadline):
        times.append(time_once(call, device))
    return statistics.median(times)


def time_and_peak(call: Callable[[], object], device: str, budget_seconds: float) -> tuple[float, float | None]:
    """median_time, and on a GPU the peak of the MiB that the call allocates."""
    if device == "cpu":
        return median_time(call, device, budget_seconds), None
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    return median_time(call, device, budget_seconds), (torch.cuda.max_memory_allocated() - before) / 2**20


def mebibytes(peak: float | None) -> str:
    return "-" if peak is None else f"{peak:.0f}"
