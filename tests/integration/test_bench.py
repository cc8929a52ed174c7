"""The benchmark reports what it should, on workloads too small to time."""

import json
import re

import pytest
import torch

from bench import __main__ as command
from bench import retrieval, spatial
from bench.peers import PEERS, Peer
from bench.reductions import Row
from bench.workloads import TABLES, Milliseconds, Search, Speedup, Table, TimesTorch, Within, Workload


@pytest.fixture
def small_table(monkeypatch, device):
    rows = (
        Workload("first", (2, 30, None, 3), 2, Milliseconds(1e-9, 1e9)),
        Workload("second", (1, 70, 20, 17), 1, Within(1e9, "first")),
        Workload("lists", (1, 70, 90, 5), 2, Speedup(1e-9, "chunked"), search=Search(4)),
        Workload("both-ways", (3, 40, 40, 3), 2, Milliseconds(both=1e-9), search=Search(1, both_ways=True)),
    )
    monkeypatch.setitem(TABLES, "small", Table("Small", device, ("torch",), rows))


def test_table_and_json(small_table, monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(PEERS, "broken", Peer("broken", lambda _: lambda x1, x2: 1 / 0))
    monkeypatch.setitem(PEERS, "wrong", Peer("wrong", lambda w: lambda *x: 2 * PEERS["torch"].make(w)(*x)))
    path = tmp_path / "bench.json"
    command.main(["--rows=second", "--peers=broken,wrong", "--sizes=odd", "--budget=0.001", f"--json={path}"])
    output = capsys.readouterr().out
    assert "MISSED / met" in output
    assert "ZeroDivisionError" in output
    rows = json.loads(path.read_text())["rows"]
    assert [row["shape"] for row in rows] == [[2, 30, None, 3], [2, 31, None, 3], [1, 70, 20, 17], [1, 67, 21, 18]]
    for row in rows:
        assert all(found["ms"] > 0 and found["error"] < 1e-5 for found in row["results"]["ours"].values())
        assert all(found["error"] > 1e-2 for found in row["results"]["wrong"].values())


def test_searches_report_their_wrong_neighbours(small_table, monkeypatch, tmp_path, capsys):
    def mirrored(workload):
        return lambda x1, x2: PEERS["chunked"].make(workload)(-x1, x2)

    monkeypatch.setitem(PEERS, "wrong", Peer("wrong", mirrored, searches=True))
    path = tmp_path / "bench.json"
    command.main(["--rows=lists,both-ways", "--peers=torch,chunked,wrong", "--budget=0.001", f"--json={path}"])
    output = capsys.readouterr().out
    assert all(words in output for words in ("k=4", "| 0% wrong", "met / -", "- / MISSED"))
    for row in json.loads(path.read_text())["rows"]:
        ours, chunked, wrong = row["results"].values()
        assert ours["forward"]["error"] == chunked["forward"]["error"] == 0
        assert ours["both"]["error"] < 1e-5
        assert wrong["forward"]["error"] > 0.5 and wrong["both"]["error"] > 0.1


def test_chunks_report(monkeypatch, capsys):
    monkeypatch.setattr(command, "WALKS", {device: [(50, 20, 3)] for device in ("cpu", "cuda")})
    command.main(["--chunks", "--budget=0.001"])
    assert capsys.readouterr().out.count("% |") == 1


def test_kernel_times(small_table, device, capsys):
    if device == "cpu":
        with pytest.raises(SystemExit):
            command.main(["--rows=first", "--kernels"])
    else:
        command.main(["--rows=first", "--kernels"])
        assert " us in 1 x " in capsys.readouterr().out


def test_launch_limit_report(device, capsys):
    command.report_launch_limit(command.SIGNALS.resized(lambda size: min(size, 9)), device)
    assert capsys.readouterr().out.count("% |") == 2


def test_overhead_report(capsys):
    command.main(["--overhead", "--budget=0.001"])
    output = capsys.readouterr().out
    assert re.search(r"\| cpu \| the floor \| [\d. /]+ \| 1.00 / 1.00 \|", output)
    assert re.search(r"\| cpu \| knn, bfloat16 \|.*\| (met|MISSED) / (met|MISSED) \|", output)


def test_penalty_report(monkeypatch, capsys):
    monkeypatch.setattr(command, "PENALTY_SHAPES", dict.fromkeys(("cpu", "cuda"), (30, 31, 5)))
    command.main(["--penalty", "--budget=0.001"])
    assert capsys.readouterr().out.count(" ms |") == 4


def test_reductions_report(monkeypatch, capsys):
    rows = [Row("matern52", 40, 3, columns=2), Row("logsumexp", 40, 20), Row("rbf", 40, 3, data="offset")]
    monkeypatch.setattr(command, "REDUCTIONS", dict.fromkeys(("cpu", "cuda"), rows))
    command.main(["--reductions", "--peers=torch", "--budget=0.001"])
    errors = [float(error) for error in re.findall(r"\| (\de-\d+) / ", capsys.readouterr().out)]
    assert len(errors) == 6 and max(errors[:5]) < 1e-5 and errors[5] > 1e-4


@pytest.mark.parametrize("one_thread", [False, True])
def test_one_thread_holds_for_other_measurements(monkeypatch, one_thread):
    seen = []
    monkeypatch.setattr(command, "report_overhead", lambda *_: seen.append(torch._C._is_multithreading_enabled()))
    command.main(["--overhead"] + ["--one-thread"] * one_thread)
    assert seen == [not one_thread]


def test_rows_have_names_of_their_own():
    names = [row.name for table in TABLES.values() for row in table.rows]
    assert len(names) == len(set(names))


def test_targets_relative_to_torch(monkeypatch, device, tmp_path, capsys):
    row = Workload("relative", (1, 30, 20, 5), 2, TimesTorch(1e-9, 1e9), torch.float64, data="low rank")
    monkeypatch.setitem(TABLES, "small", Table("Small", device, ("torch",), (row,)))
    command.main(["--tables=small", "--budget=0.001", f"--json={tmp_path / 'bench.json'}"])
    assert "x torch: MISSED / met" in capsys.readouterr().out
    (found,) = json.loads((tmp_path / "bench.json").read_text())["rows"]
    theirs = found["results"]["torch.cdist"]
    assert found["allowed_ms"] == [1e-9 * theirs["forward"]["ms"], 1e9 * theirs["both"]["ms"]]
    assert found["data"] == "low rank"


def test_spatial_report(device, capsys):
    spatial.main([f"--device={device}", "--sizes=300", "--budget=0.001"])
    output = capsys.readouterr().out
    assert (output.count("| query"), output.count("| vesin ")) == (13, 1)


def test_retrieval_report(device, capsys, monkeypatch):
    contenders = retrieval._contenders
    monkeypatch.setattr(
        retrieval,
        "_contenders",
        lambda case, x1, x2: {**contenders(case, x1, x2), "mirrored": contenders(case, -x1, x2)["knn"]},
    )
    retrieval.main([f"--device={device}", "--sizes", "5", "1200", "--budget=0.001", "--no-tokens"])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if "k=" in line]
    assert len(rows) == 19
    assert all("wrong" not in row[1] + row[2] and "wrong" in row[-1] for row in rows)
