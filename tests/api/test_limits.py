"""limits() sets, keeps, restores and refuses."""

import math
import threading

import pytest
import torch

from support.checks import MIB
from torch_cdist_safe import _native, cdist, limits


def current():
    setting = limits()
    return setting.launch_ms, setting.workspace_bytes


def test_defaults():
    assert current() == (100, 256 * MIB)


def test_a_call_sets_for_every_thread_and_none_keeps():
    limits(launch_ms=7)
    thread = threading.Thread(target=limits, kwargs={"workspace_bytes": 3 * MIB})
    thread.start()
    thread.join()
    assert current() == (7, 3 * MIB)


def test_with_restores_even_after_an_error():
    with limits(launch_ms=7):
        with pytest.raises(KeyError), limits(launch_ms=2, workspace_bytes=MIB):
            assert current() == (2, MIB)
            raise KeyError
        assert current() == (7, 256 * MIB)
    assert current() == (100, 256 * MIB)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("launch_ms", 0.5, ValueError),
        ("launch_ms", math.nan, ValueError),
        ("launch_ms", "5", TypeError),
        ("workspace_bytes", MIB - 1, ValueError),
        ("workspace_bytes", -1, ValueError),
        ("workspace_bytes", True, TypeError),
    ],
)
def test_a_bad_value_is_named_and_changes_nothing(name, value, error):
    with pytest.raises(error, match=f"{name}.*{value}"):
        limits(**{"launch_ms": 9, "workspace_bytes": 9 * MIB, name: value})
    assert current() == (100, 256 * MIB)


def test_infinite_limits(device):
    with limits(launch_ms=math.inf, workspace_bytes=math.inf):
        x = torch.tensor([[3.0, 4.0]], device=device, requires_grad=True)
        cdist(x, torch.zeros_like(x)).backward()
    assert x.grad[0].tolist() == pytest.approx([0.6, 0.8])


def test_backward_obeys_the_limits_in_force_when_it_runs(device, monkeypatch):
    seen, native = [], _native.native_backward
    monkeypatch.setattr(_native, "native_backward", lambda *args: seen.append(args[-2:]) or native(*args))
    x = torch.randn(4, 3, device=device, requires_grad=True)
    with limits(launch_ms=50):
        result = cdist(x, x)
    with limits(launch_ms=3, workspace_bytes=2 * MIB):
        result.sum().backward()
    assert set(seen) == {(3, 2 * MIB)}
