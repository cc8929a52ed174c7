"""explain() describes a call without running it."""

import pytest
import torch

from torch_cdist_safe import explain, limits


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def test_names_both_passes_and_the_output(device):
    text = str(explain(torch.zeros(3, 5, 4, device=device), torch.zeros(7, 4, device=device), p=1))
    assert all(part in text for part in ("forward:", "backward", "(3, 5, 7)", "p=1"))
    assert ("the CPU" in text) == (torch.device(device).type == "cpu")


def test_meta_tensors_plan_what_no_machine_holds():
    text = str(explain(meta(10**7, 3), meta(10**7, 3), p=1))
    assert "distance_tiles over (1, 10000000, 10000000)" in text
    assert "launches" in text


def test_follows_the_limits_in_force():
    x = meta(8192, 10000)
    with limits(launch_ms=5):
        tight = str(explain(x, x, p=3))
    assert "limits: 5 ms" in tight
    assert tight.splitlines()[3:] != str(explain(x, x, p=3)).splitlines()[3:]


def test_mentions_copies_and_recomputation():
    text = str(explain(meta(9, 4, dtype=torch.float16), meta(9, 4, dtype=torch.float16), p=3))
    assert "x1 is first copied to torch.float32" in text
    assert "computed again" in text
    assert "copied" not in str(explain(meta(9, 4), meta(9, 4)))


def test_empty_call_launches_nothing():
    assert "nothing to launch" in str(explain(meta(0, 3), meta(5, 3)))


@pytest.mark.parametrize(
    ("arguments", "error", "named"),
    [
        ((meta(2, 3), meta(2, 4)), RuntimeError, "3 and 4"),
        ((meta(2, 3), [1.0]), TypeError, "list"),
        ((meta(2, 3), meta(2, 3), -1), RuntimeError, "-1"),
        ((meta(2, 3), meta(2, 3), 2, "quick"), ValueError, "quick"),
    ],
)
def test_refuses_what_cdist_refuses(arguments, error, named):
    with pytest.raises(error, match=named):
        explain(*arguments)


def test_the_fused_backward_needs_no_distances_first():
    def text_for(features):
        x1, x2 = (torch.empty(rows, features, dtype=torch.float16, device="meta") for rows in (4000, 5000))
        return str(explain(x1, x2))

    assert "gradient_low_dim" in text_for(3) and "computed again" not in text_for(3)
    assert "computed again" in text_for(40)
