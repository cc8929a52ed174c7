"""The chart and the tables show what a run of the benchmark measured."""

import importlib
import json
import re
from pathlib import Path

import pytest

from bench import __main__ as command
from bench import tables
from bench.workloads import TABLES, Milliseconds, Table, Workload

pytest.importorskip("scipy")
pytest.importorskip("matplotlib")
chart = importlib.import_module("bench.chart")


@pytest.fixture
def results(monkeypatch, tmp_path):
    """A real run, with its times set so that SciPy wins the second row alone."""
    rows = tuple(Workload(name, (1, 30, 20, 3), 1, Milliseconds(1, 1)) for name in ("won", "lost"))
    monkeypatch.setitem(TABLES, "small", Table("Small", "cpu", ("scipy",), rows))
    path = tmp_path / "results.json"
    command.main(["--tables=small", "--budget=0.001", f"--json={path}"])
    run = json.loads(path.read_text())
    for row, theirs in zip(run["rows"], (7, 0.5), strict=True):
        ours = row["results"]["ours"]
        ours["forward"]["ms"], ours["both"]["ms"], row["results"]["SciPy"]["forward"]["ms"] = 2, 300, theirs
    path.write_text(json.dumps(run))
    return path


def test_tables_replace_the_results_and_list_the_losses(results, tmp_path):
    page = tmp_path / "page.md"
    page.write_text("The method.\n\n## Results\n\n### Stale figures\n\n## Later\n\nMore.\n")
    tables.main([str(results), str(page)])
    text = page.read_text()
    assert text.startswith("The method.") and "Stale" not in text and text.endswith(" |\n\n## Later\n\nMore.\n")
    assert "| won | 1, 30, 20, 3, p=1 | 2.00 / 300 | 7.00 / no backward |" in text
    assert "| lost | forward | 2.00 |" in text and "| won | forward" not in text


def test_chart_has_a_point_for_each_measurement(results, tmp_path):
    forward, both, _ = chart.draw(json.loads(results.read_text())).axes
    assert [dots.get_offsets().tolist() for dots in forward.collections] == [[[2, 0], [2, 1]], [[7, 0], [0.5, 1]]]
    assert [len(dots.get_offsets()) for dots in both.collections] == [2, 0]
    chart.main([str(results), str(tmp_path / "chart.png")])
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_ordinary_rows_of_another_run_stand_beside_the_rest(results):
    first, second = (json.loads(results.read_text()) for _ in range(2))
    second["rows"][0].update(row="photo-patches-768", data="photo patches", p="2")
    second["rows"][0]["results"]["torch.cdist"] = second["rows"][0]["results"].pop("SciPy")
    assert "| photo-patches-768 | 1, 30, 20, 3 |" in tables.markdown([first, second])
    (line,) = tables.summary([first, second]).splitlines()[2:]
    assert line.startswith("| 30 x 20 x 3 | photo patches | 2.00 / 300 | 7.00 / no backward |")
    assert len(chart.draw(first, second).axes[0].get_yticks()) == 4


def test_the_page_has_each_row_of_the_benchmark_once():
    page = (Path(__file__).parents[2] / "docs" / "benchmarks.md").read_text(encoding="utf-8")
    names = re.findall(r"^\| ([\w-]+) \| \d+, \d+, ", page, re.MULTILINE)
    assert names == [row.name for table in TABLES.values() for row in table.rows]
