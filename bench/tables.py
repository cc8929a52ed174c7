"""Writes files from `python -m bench --json` into a Markdown page, in place of its section "## Results"."""

import argparse
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from .timer import mebibytes, milliseconds

Row = dict[str, Any]

_HEADING = "\n## Results\n"
_PASSES = {"forward": "forward", "both": "forward plus backward"}
_SUMMARY_ROWS = (
    "point-cloud",
    "embeddings",
    "photo-patches-768",
    "classifier-features",
    "unscaled-table",
    "30-clusters",
    "photo-patches-768-f64",
    "knowledge-graph-l1",
)


def _table(header: Iterable[str], lines: Iterable[Iterable[str]]) -> str:
    header = list(header)
    return "\n".join("| " + " | ".join(cells) + " |" for cells in (header, ["---"] * len(header), *lines))


def _name(row: Row) -> str:
    return row["row"] if row["size"] == "exact" else f"{row['row']}, {row['size']}"


def _problem(row: Row) -> str:
    parts = [str(size or "self") for size in row["shape"]]
    parts += [f"p={row['p']}"] * (row["p"] != "2") + [row["dtype"]] * (row["dtype"] != "float32")
    if search := row.get("search"):
        parts.append("both ways" if search["both_ways"] else f"k={search['k']}")
    return ", ".join(parts)


def _time(row: Row, passes: str, found: dict[str, Any]) -> str:
    return found["failure"] or ("-" if found["ms"] is None else milliseconds(found["ms"]))


def _error(row: Row, passes: str, found: dict[str, Any]) -> str:
    if found["error"] is None:
        return "-"
    return (
        f"{100 * found['error']:.2g}% wrong" if row.get("search") and passes == "forward" else f"{found['error']:.0e}"
    )


def _memory(row: Row, passes: str, found: dict[str, Any]) -> str:
    return mebibytes(found["peak_mib"])


def _cells(row: Row, labels: Iterable[str], figure: Callable[..., str]) -> Iterator[str]:
    for label in labels:
        result = row["results"].get(label)
        pair = [figure(row, passes, result[passes]) for passes in _PASSES] if result else ["-", "-"]
        did_not_run = result is None or all(result[passes]["ms"] is None for passes in _PASSES)
        yield " / ".join(dict.fromkeys(pair) if did_not_run else pair)


def _section(rows: list[Row]) -> str:
    """One table. It has everyone's time, and the error and memory of ours and of the first peer."""
    labels = list(dict.fromkeys(label for row in rows for label in row["results"]))
    columns = [("ms", labels, _time), ("error", labels[:2], _error)]
    if rows[0]["results"][labels[0]]["forward"]["peak_mib"] is not None:
        columns.append(("MiB", labels[:2], _memory))
    header = (f"{label}: {unit}" for unit, shown, _ in columns for label in shown)
    lines = (
        (_name(row), _problem(row), *(cell for _, shown, figure in columns for cell in _cells(row, shown, figure)))
        for row in rows
    )
    return _table(("Row", "B, M, N, D", *header), lines)


def _losses(run: dict[str, Any]) -> Iterator[tuple[str, ...]]:
    for row, (passes, words) in itertools.product(run["rows"], _PASSES.items()):
        (_, ours), *peers = ((label, result[passes]) for label, result in row["results"].items())
        faster = [(found["ms"], label, found) for label, found in peers if found["ms"] and found["ms"] < ours["ms"]]
        if faster:
            ms, label, found = min(faster)
            errors = _error(row, passes, ours), _error(row, passes, found)
            device = run["machine"]["CPU" if ours["peak_mib"] is None else "GPU"]
            yield _name(row), words, milliseconds(ours["ms"]), errors[0], label, milliseconds(ms), errors[1], device


def markdown(runs: list[dict[str, Any]]) -> str:
    parts = []
    for run in runs:
        machine = ", ".join(f"{name}: {value}" for name, value in run["machine"].items())
        for place, (title, rows) in enumerate(itertools.groupby(run["rows"], lambda row: row["table"])):
            parts += [f"### {title}", *[f"{machine}."] * (place == 0), _section(list(rows))]
    losses = [loss for run in runs for loss in _losses(run)]
    header = "Row", "Pass", "Our ms", "Our error", "Fastest peer", "Its ms", "Its error", "On"
    return "\n\n".join(["### Rows that a peer wins", _table(header, losses) if losses else "None.", *parts])


def summary(runs: list[dict[str, Any]]) -> str:
    """The README's table: ours beside torch.cdist, on those of its rows that the runs have."""
    rows = {_name(row): row for run in runs for row in run["rows"]}
    labels = "ours", "torch.cdist"
    lines = (
        (
            _problem(row).removeprefix("1, ").replace(", ", " x ", 2),
            row["data"],
            *_cells(row, labels, _time),
            *(_error(row, "forward", row["results"][label]["forward"]) for label in labels),
        )
        for name in _SUMMARY_ROWS
        if (row := rows.get(name))
    )
    return _table(("M x N x D", "Data", "Here, ms", "torch.cdist, ms", "Error here", "Error of torch.cdist"), lines)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.tables", description=__doc__)
    parser.add_argument("results", type=Path, nargs="+", help="the JSON files")
    parser.add_argument("page", type=Path, help="the page to update, such as docs/benchmarks.md")
    parser.add_argument("--summary", action="store_true", help="also print the short table for the README")
    options = parser.parse_args(argv)
    method, heading, rest = options.page.read_text(encoding="utf-8").partition(_HEADING)
    if not heading:
        parser.error(f"{options.page} has no heading {_HEADING.strip()!r}")
    runs = [json.loads(path.read_text()) for path in options.results]
    later_sections = "".join(rest.partition("\n## ")[1:])
    options.page.write_text(f"{method}{heading}\n{markdown(runs)}\n{later_sections}", encoding="utf-8")
    if options.summary:
        print(summary(runs))


if __name__ == "__main__":
    main()
