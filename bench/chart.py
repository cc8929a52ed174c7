"""Draws the cdist rows of files from `python -m bench --json`: time and worst error, beside the peers."""

import argparse
import json
import math
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

Row = dict[str, Any]

_PANELS = (
    ("Forward, ms", "forward", "ms"),
    ("Forward plus backward, ms", "both", "ms"),
    ("Worst relative error of a distance", "forward", "error"),
)
_OURS = {"label": "torch_cdist_safe", "color": "#0072b2", "marker": "o", "s": 46, "zorder": 3}
_PEER_STYLES = (("#d55e00", "X"), ("#009e73", "^"), ("#e69f00", "v"), ("#cc79a7", "D"), ("#666666", "s"))
_LEAST_ERROR, _MOST_ERROR = 1e-16, 1.0


def _name(row: Row) -> str:
    batch, *sizes = row["shape"]
    shape = " x ".join(str(size or "self") for size in ([batch] * (batch > 1) + sizes))
    notes = [f"p={row['p']}"] * (row["p"] != "2") + [row["dtype"]] * (row["dtype"] != "float32")
    return f"{row['row']}: {', '.join([shape, *notes])}"


def _position(value: float, quantity: str) -> float:
    """Errors that a logarithmic axis cannot show go to its ends."""
    if quantity == "ms":
        return value
    return _MOST_ERROR if math.isnan(value) else min(max(value, _LEAST_ERROR), _MOST_ERROR)


def _draw_panel(axes: Axes, rows: list[Row], styles: dict[str, Any], passes: str, quantity: str) -> None:
    for label, style in styles.items():
        found = {y: row["results"][label][passes][quantity] for y, row in enumerate(rows) if label in row["results"]}
        points = {y: _position(value, quantity) for y, value in found.items() if value is not None}
        axes.scatter(list(points.values()), list(points), linewidths=0, **style)
    for y in range(0, len(rows), 2):
        axes.axhspan(y - 0.5, y + 0.5, color="#f2f2f2", zorder=0)
    axes.set_xscale("log")
    axes.xaxis.set_minor_formatter(NullFormatter())
    if quantity == "ms":
        axes.xaxis.set_major_formatter(FuncFormatter(lambda ms, _: f"{ms:g}"))
    axes.grid(axis="x", color="#dddddd")
    axes.set_axisbelow(True)
    axes.tick_params(which="both", length=0)
    axes.spines[:].set_visible(False)


def draw(*runs: dict[str, Any]) -> Figure:
    rows = [row for run in runs for row in run["rows"] if row["size"] == "exact" and not row.get("search")]
    ours, *peers = dict.fromkeys(label for row in rows for label in row["results"])
    styles = {ours: _OURS}
    for index, label in enumerate(peers):
        color, marker = _PEER_STYLES[index % len(_PEER_STYLES)]
        styles[label] = {"label": label, "color": color, "marker": marker, "s": 36, "zorder": 2}

    figure = Figure(figsize=(12, 1.3 + 0.23 * len(rows)), dpi=130, layout="constrained")
    panels = figure.subplots(1, len(_PANELS), sharey=True)
    for axes, (title, passes, quantity) in zip(panels, _PANELS, strict=True):
        _draw_panel(axes, rows, styles, passes, quantity)
        axes.set_title(title, fontsize=11)
    panels[0].set_yticks(range(len(rows)), map(_name, rows), fontsize=9)
    panels[0].set_ylim(len(rows) - 0.5, -0.5)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=len(styles), frameon=False)
    machines = (", ".join(f"{name}: {value}" for name, value in run["machine"].items()) for run in runs)
    machine = ";\n".join(dict.fromkeys(machines))
    figure.supxlabel(f"Left is better. A missing peer was not run on that row, or failed. {machine}.", fontsize=9)
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.chart", description=__doc__)
    parser.add_argument("results", type=Path, nargs="+", help="the JSON files")
    parser.add_argument("picture", type=Path, help="the file to write, such as docs/benchmarks.png")
    options = parser.parse_args(argv)
    draw(*(json.loads(path.read_text()) for path in options.results)).savefig(options.picture)


if __name__ == "__main__":
    main()
