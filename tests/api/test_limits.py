"""limits() sets, keeps, restores and refuses."""

import math
import threading

import pytest
import torch

from support.allocations import recorded_allocations
from support.checks import MIB
from torch_cdist_safe import cdist, limits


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


def test_backward_obeys_the_limits_in_force_when_it_runs(device):
    def largest_allocation(in_forward, in_backward):
        x = torch.randn(1100, 3, device=device, dtype=torch.float16, requires_grad=True)
        with limits(workspace_bytes=in_forward):
            loss = cdist(x, x, 3).float().sum()
        with limits(workspace_bytes=in_backward), recorded_allocations() as made:
            loss.backward()
        return max(math.prod(sizes) * dtype.itemsize for sizes, dtype in made)

    assert largest_allocation(256 * MIB, MIB) <= MIB < largest_allocation(MIB, 256 * MIB)
