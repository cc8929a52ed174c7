"""The process-wide limits on launch time and workspace."""

import numbers
from typing import NamedTuple

import torch

from ._extension import C


class Limits(NamedTuple):
    launch_ms: float
    workspace_bytes: int


_in_force = Limits(launch_ms=100.0, workspace_bytes=256 * 2**20)
_LEAST_BYTES = 2 * C.min_workspace_bytes  # work done in blocks leaves half of the workspace to the kernels
_MOST_BYTES = 2**62
_SURE_LANES = 16  # a quarter of the narrowest multiprocessor, since torch's kernels need not reach the peak


def in_force() -> Limits:
    return _in_force


def float64_operations(gpu: torch.device) -> float:
    """How many of them one of torch's own kernels may be given, to end within launch_ms."""
    facts = C.device_properties(gpu.index)
    lanes = torch.cuda.get_device_properties(gpu).multi_processor_count * _SURE_LANES
    return _in_force.launch_ms * 1e6 * facts.clock_ghz * lanes / facts.float64_slowdown


class _Setting:
    """The limits that a call of `limits` left in force. Leaving its `with` block puts back the earlier ones."""

    def __init__(self, new: Limits) -> None:
        global _in_force
        self._earlier, _in_force = _in_force, new
        self.launch_ms, self.workspace_bytes = new

    def __enter__(self) -> "_Setting":
        return self

    def __exit__(self, *exception: object) -> None:
        global _in_force
        _in_force = self._earlier

    def __repr__(self) -> str:
        return f"limits(launch_ms={self.launch_ms}, workspace_bytes={self.workspace_bytes})"


def _checked(name: str, value: float, least: float) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, but is {value!r}")
    if not value >= least:
        raise ValueError(f"{name} must be at least {least}, but is {value}")
    return value


def limits(*, launch_ms: float | None = None, workspace_bytes: int | None = None) -> _Setting:
    """Sets the limits for the whole process, at once. In a `with`, the earlier ones return on exit.

    Backward obeys the limits in force when it runs. The result has both values as attributes.

    Args:
        launch_ms: the longest that one GPU kernel may run. At least 1, and 100 to begin with. None keeps it.
        workspace_bytes: the most scratch memory that one call may take. At least 1 MiB, and 256 MiB to begin with.
            None keeps it.
    """
    new = _in_force
    if launch_ms is not None:
        new = new._replace(launch_ms=float(_checked("launch_ms", launch_ms, C.min_launch_ms)))
    if workspace_bytes is not None:
        wanted = _checked("workspace_bytes", workspace_bytes, _LEAST_BYTES)
        new = new._replace(workspace_bytes=int(min(wanted, _MOST_BYTES)))
    return _Setting(new)
