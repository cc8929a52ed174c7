"""python -m torch_cdist_safe"""

from types import SimpleNamespace

import pytest
import torch

from torch_cdist_safe import __main__ as command


@pytest.fixture
def run(monkeypatch, capsys):
    monkeypatch.setitem(command._CASES, "cpu", (command.Case(30, 40, 5, 2), command.Case(30, 40, 5, 3)))
    monkeypatch.setattr(command, "_SECONDS_PER_TIMING", 0)

    def output():
        command.main()
        return capsys.readouterr().out

    return output


def test_shows_both_contenders_and_our_errors_are_small(run, device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    lines = run().splitlines()
    ours = [line.split() for line in lines if " torch_cdist_safe " in line]
    assert len(ours) == sum(" torch.cdist " in line for line in lines) == len(command._CASES[device])
    assert all(float(error) < 1e-4 for cells in ours for error in cells[-2:])


def test_gpu_beside_a_build_without_cuda(run, monkeypatch):
    gpu = SimpleNamespace(name="Some GPU", major=8, minor=6, total_memory=2**33)
    cuda = SimpleNamespace(is_available=lambda: True, current_device=lambda: 0, get_device_properties=lambda _: gpu)
    monkeypatch.setattr(command.C, "cuda_version", "")
    with monkeypatch.context() as patch:
        patch.setattr(torch, "cuda", cuda)
        assert command._describe_machine() == "cpu"
    output = run()
    assert "built without CUDA" in output
    assert "To rebuild" in output
