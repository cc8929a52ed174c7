"""The planner's own choice beside the direct kernels, at every width: there must be no cliff."""

from dataclasses import replace

from . import passes
from .peers import OURS
from .timer import median_time
from .workloads import NO_MM, Milliseconds, Workload

_WIDTHS = (1, 2, 3, 4, 8, 12, 16, 17, 20, 24, 32, 33, 48, 64, 65, 96, 128, 129, 192, 256, 384, 512, 768, 1024, 2048)
_ROWS = (1024, 8192)
_ALLOWED = 1.1


def _times(workload: Workload, device: str, budget: float) -> list[tuple[float, float]]:
    """Automatic and direct, for forward and then with backward. The two alternate, as the host's speed drifts."""
    inputs = workload.inputs(device)
    functions = [OURS.make(choice) for choice in (workload, replace(workload, mode=NO_MM))]
    times = []
    for make_call in (passes.forward, passes.both):
        calls = [make_call(function, inputs) for function in functions]
        rounds = [[median_time(call, device, budget / 10) for call in calls] for _ in range(5)]
        automatic, direct = map(min, zip(*rounds, strict=True))
        times.append((automatic, direct))
    return times


def report_widths(device: str, budget: float, all_rows: tuple[int, ...] = _ROWS) -> None:
    print("| M = N | D | Automatic, ms | Direct, ms | Ratio | |\n|---|---|---|---|---|---|")
    for rows in all_rows:
        for width in _WIDTHS:
            times = _times(Workload("width", (1, rows, rows, width), 2, Milliseconds(0, 0)), device, budget)
            ratios = [automatic / direct for automatic, direct in times]
            cells = [" / ".join(f"{value:.3g}" for value in pair) for pair in (*zip(*times, strict=True), ratios)]
            print(f"| {rows} | {width} | {' | '.join(cells)} | {'met' if max(ratios) <= _ALLOWED else 'MISSED'} |")
