"""Where the device time of a row goes, from torch's profiler."""

import re
from collections import defaultdict

import torch
from torch.autograd import DeviceType  # type: ignore[attr-defined]
from torch.profiler import ProfilerActivity, profile

from . import passes
from .peers import OURS
from .workloads import Workload

_CALLS = 5


def _short_name(signature: str) -> str:
    name = re.sub(r"^void |(\(anonymous namespace\)|<unnamed>|\w+)::", "", signature)
    return (name.rpartition("(")[0] or name).replace(" ", "")[:90]


def kernel_times(workload: Workload) -> list[str]:
    """One line for each kernel of forward plus backward, in the order of their first launches."""
    call = passes.both(OURS.make(workload), workload.inputs("cuda"))
    call()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA], acc_events=True) as profiler:
        for _ in range(_CALLS):
            call()
        torch.cuda.synchronize()
    microseconds = defaultdict(list)
    for event in sorted(profiler.events(), key=lambda event: event.time_range.start):
        if event.device_type == DeviceType.CUDA:
            microseconds[_short_name(event.name)].append(event.time_range.elapsed_us())
    return [
        f"{sum(times) / _CALLS:8.1f} us in {len(times) / _CALLS:g} x {name}" for name, times in microseconds.items()
    ]
