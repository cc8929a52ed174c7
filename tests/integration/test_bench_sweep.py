"""The sweep draws cases that are safe for torch.cdist, and reports the losses. No test depends on a real time."""

import json

import pytest
import torch

from bench import __main__ as command
from bench import sweep
from bench.datasets import DATASETS
from bench.peers import PEERS
from bench.sweep import Timing
from bench.sweep_cases import random_cases
from bench.workloads import NO_LOSS, Workload


def test_cases_follow_the_seed_and_vary():
    cases = random_cases(200, 5, "cuda")
    assert cases[:20] == random_cases(20, 5, "cuda") != random_cases(20, 6, "cuda")
    assert {case.data for case in cases} == set(DATASETS)
    assert len({case.dtype for case in cases}) == 4 and len({case.p for case in cases}) >= 5
    assert len({(case.shape[0] > 1, case.shape[2] is None) for case in cases}) == 4


def test_no_case_is_empty_or_overflows_torch():
    for case in random_cases(3000, 0, "cuda"):
        assert case.work > 0 and PEERS["torch"].obstacle(case, "cuda", True) is None


@pytest.fixture
def run(monkeypatch, tmp_path, device):
    def run(*cases):
        monkeypatch.setattr(command, "random_cases", lambda *_: list(cases))
        command.main(["--sweep", f"--device={device}", "--budget=0.001", f"--json={tmp_path / 'sweep.json'}"])
        return json.loads((tmp_path / "sweep.json").read_text())["cases"]

    return run


def test_torch_gets_a_cast_only_where_it_refuses_the_dtype(run):
    half, single = run(
        Workload("half", (2, 9, None, 3), 1, NO_LOSS, torch.bfloat16, data="low rank"),
        Workload("single", (1, 30, 7, 3), 2, NO_LOSS),
    )
    assert [case[which]["cast"] for case in (half, single) for which in ("forward", "both")] == [True] * 2 + [False] * 2


def test_torch_is_not_called_past_an_obstacle(run, monkeypatch):
    monkeypatch.setitem(PEERS, "torch", PEERS["torch"]._replace(make=None, obstacle=lambda *_: "too large"))
    (case,) = run(Workload("0", (1, 5, 7, 3), 1, NO_LOSS))
    assert case["forward"]["verdict"] == case["both"]["verdict"] == "not compared"


def test_losses_come_worst_first_and_the_host_target_excuses_some(run, monkeypatch, capsys):
    timings = {"won": Timing(1, 2, 0.1), "close": Timing(1.05, 1, 0.1), "lost": Timing(3, 1, 0.1)}
    timings["host"] = Timing(2.2, 1, 1)
    monkeypatch.setattr(sweep, "_time_pass", lambda workload, *_: timings[workload.name])
    run(*(Workload(name, (1, 5, None, 3), 2, NO_LOSS, data="offset") for name in timings))
    output = capsys.readouterr().out
    names = [line.split()[1] for line in output.splitlines() if "| offset |" in line]
    assert names == ["lost", "lost", "host", "host", "close", "close"]
    assert "| lost | 1, 5, self, 3 | 2 | float32 | offset | forward | 3 | 1 | 3.00 | 30.0 | MISSED |" in output
    assert "| forward | 4 | 1.62 | 3.00 | 3 | 2 | 1 |" in output
    assert "| with backward | 4 | 1.62 | 3.00 | 3 | 2 | 2 |" in output


def test_a_failure_names_its_case_and_keeps_the_earlier_ones(run, tmp_path, capsys):
    with pytest.raises(KeyError):
        run(Workload("good", (1, 5, 7, 3), 2, NO_LOSS), Workload("bad", (1, 5, 7, 3), 2, NO_LOSS, data="unknown"))
    assert "Stopped in {'case': 'bad'" in capsys.readouterr().out
    assert [case["case"] for case in json.loads((tmp_path / "sweep.json").read_text())["cases"]] == ["good"]
