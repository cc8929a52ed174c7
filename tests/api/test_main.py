"""python -m torch_cdist_safe"""

import re
from types import SimpleNamespace

import pytest
import torch

from torch_cdist_safe import __main__ as command


@pytest.fixture
def run(monkeypatch, capsys):
    monkeypatch.setitem(command._ROWS, "cpu", 400)
    monkeypatch.setattr(command, "_SECONDS_PER_TIMING", 0)

    def output():
        command.main()
        return capsys.readouterr().out

    return output


def errors_by_family(output):
    """Ours and torch's, each of values and of gradients."""
    lines = (line for line in output.splitlines() if re.search(r"\de[-+]\d", line))
    return {line.split("  ")[0]: [float(error) for error in re.findall(r"\de[-+]\d+", line)] for line in lines}


def test_shows_a_line_for_each_family_and_our_errors_are_small(run, device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    errors = errors_by_family(run())
    assert list(errors) == ["cdist", "knn, k=10", "knn by cosine, k=10", "radius, r=0.2", "kernel_matmul", "logsumexp"]
    assert all(len(found) == 4 and max(found[:2]) < 1e-4 for found in errors.values())


def test_a_wrong_result_shows_and_torch_may_run_out_of_memory(run, monkeypatch):
    def out_of_memory(x1, x2):
        raise torch.OutOfMemoryError

    wrong = command._FAMILIES[0]._replace(ours=lambda x1, x2: 2 * command.cdist(x1, x2))
    monkeypatch.setattr(command, "_FAMILIES", [wrong])
    monkeypatch.setattr(torch, "cdist", out_of_memory)
    output = run()
    assert errors_by_family(output) == {"cdist": [1, 1]} and "out of memory" in output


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
