"""The Markdown table and the JSON file. Both grow row by row, so a run that is cut short keeps what it measured."""

import json
import platform
import re
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from torch_cdist_safe._native import C

from .measure import Result
from .peers import OURS, PEERS
from .workloads import Milliseconds, Speedup, TimesTorch, Within, Workload

_COLUMNS = ("Row", "B, M, N, D", "p", "Code", "ms", "Ratio to ours", "Peak MiB", "Error", "Target")
_NEIGHBOURHOOD_SLACK = 1.15

Pair = list[float | None]


def _times(result: Result | None) -> Pair:
    return [measurement.ms for measurement in result] if result else [None, None]


def _ratios(numerators: Pair, denominators: Pair) -> Pair:
    return [a / b if a and b else None for a, b in zip(numerators, denominators, strict=True)]


def _scaled(times: Pair, factor: float) -> Pair:
    return [time and time * factor for time in times]


def _pair(values: Iterable[float | None], style: str) -> str:
    return " / ".join("-" if value is None else format(value, style) for value in values)


def _milliseconds(ms: float | None) -> str:
    return "-" if ms is None else f"{ms:.0f}" if ms >= 100 else f"{ms:#.3g}"


def _errors(result: Result, workload: Workload) -> str:
    if workload.search and result.forward.error is not None:
        return f"{100 * result.forward.error:.2g}% wrong / {_pair([result.both.error], '.0e')}"
    return _pair((measurement.error for measurement in result), ".0e")


def _print_line(cells: Iterable[str]) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def _processor() -> str:
    facts = Path("/proc/cpuinfo")
    name = re.search(r"^model name\s*: (.*)", facts.read_text(), re.MULTILINE) if facts.exists() else None
    return name[1] if name else platform.machine()


def machine() -> dict[str, object]:
    return {
        "torch": torch.__version__,
        "GPU": torch.cuda.get_device_name() if torch.cuda.is_available() else "none",
        "CPU": _processor(),
        "CPU kernels": C.instruction_set(),
        "threads": torch.get_num_threads(),
    }


class Report:
    def __init__(self, json_path: Path | None) -> None:
        self._json_path = json_path
        self._machine = machine()
        self._records: list[dict[str, Any]] = []
        self._exact: dict[str, tuple[Pair, int]] = {}  # our times and the work, by row
        self._title = ""
        print(", ".join(f"{name}: {value}" for name, value in self._machine.items()))
        print("Each pair of figures is forward / forward plus backward. Errors are those of values / gradients.")

    def _target(self, workload: Workload, size: str, results: dict[str, Result]) -> tuple[str, Pair]:
        """The target in words, and as the most milliseconds allowed."""
        target = workload.target
        if size != "exact":
            times, work = self._exact[workload.name]
            even = _scaled(times, workload.work / work)
            per_unit = _pair(_ratios(_times(results[OURS.label]), even), ".2f")
            return f"{per_unit} of exact per unit of work", _scaled(even, _NEIGHBOURHOOD_SLACK)
        match target:
            case Milliseconds():
                return _pair(target, "g"), list(target)
            case Within(factor, row):
                return f"{factor} x {row}", _scaled(self._exact[row][0], factor)
            case Speedup(factor, peer):
                return f"ratio {factor:g}", _scaled(_times(results.get(PEERS[peer].label)), 1 / factor)
            case TimesTorch():
                theirs = _times(results.get(PEERS["torch"].label))
                allowed = [time and time * factor for time, factor in zip(theirs, target, strict=True)]
                return f"{_pair(target, 'g')} x torch", allowed

    def add(self, title: str, workload: Workload, size: str, results: dict[str, Result]) -> None:
        """`results` goes by label, and has ours first."""
        if title != self._title:
            self._title = title
            print(f"\n## {title}\n")
            _print_line(_COLUMNS)
            print("|---" * len(_COLUMNS) + "|")
        ours = _times(results[OURS.label])
        if size == "exact":
            self._exact[workload.name] = ours, workload.work
        words, allowed = self._target(workload, size, results)
        verdicts = ["-" if share is None else "met" if share <= 1 else "MISSED" for share in _ratios(ours, allowed)]
        dtype = str(workload.dtype).removeprefix("torch.")
        name = workload.name if size == "exact" else f"{workload.name}, {size}"
        shape = ", ".join(str(n or "self") for n in workload.shape) + ("" if dtype == "float32" else f", {dtype}")
        if workload.search:
            shape += ", both ways" if workload.search.both_ways else f", k={workload.search.k}"
        for label, result in results.items():
            is_ours = label == OURS.label
            _print_line(
                (
                    *((name, shape, f"{workload.p:g}") if is_ours else ("", "", "")),
                    label,
                    " / ".join(measurement.failure or _milliseconds(measurement.ms) for measurement in result),
                    "" if is_ours else _pair(_ratios(_times(result), ours), ".2f"),
                    _pair((measurement.peak_mib for measurement in result), ".0f"),
                    _errors(result, workload),
                    f"{words}: {' / '.join(verdicts)}" if is_ours else "",
                )
            )
        self._records.append(
            {
                "table": title,
                "row": workload.name,
                "size": size,
                "shape": workload.shape,
                "p": f"{workload.p:g}",
                "dtype": dtype,
                "data": workload.data,
                "search": workload.search and workload.search._asdict(),
                "allowed_ms": allowed,
                "results": {
                    label: {"forward": asdict(r.forward), "both": asdict(r.both)} for label, r in results.items()
                },
            }
        )
        if self._json_path:
            self._json_path.write_text(json.dumps({"machine": self._machine, "rows": self._records}, indent=1) + "\n")
