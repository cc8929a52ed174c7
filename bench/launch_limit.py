"""What it costs to cut a long job into launches of the default length."""

import math

import torch_cdist_safe

from . import passes
from .peers import OURS
from .timer import time_once
from .workloads import Milliseconds, Workload

SIGNALS = Workload("signals", (1, 8192, 8192, 10000), 3, Milliseconds(math.inf, math.inf))


def report_launch_limit(workload: Workload, device: str) -> None:
    function, inputs = OURS.make(workload), workload.inputs(device)
    default = torch_cdist_safe.limits().launch_ms
    print(f"B, M, N, D = {workload.sizes}, p = {workload.p}\n")
    print(f"| Pass | launch_ms={default:g} | launch_ms=inf | Cost |\n|---|---|---|---|")
    for name, make_call in (("forward", passes.forward), ("forward plus backward", passes.both)):
        call = make_call(function, inputs)
        best = {default: math.inf, math.inf: math.inf}
        # In this order neither the warm-up nor a drifting clock favours one side.
        for launch_ms in (default, math.inf, math.inf, default):
            with torch_cdist_safe.limits(launch_ms=launch_ms):
                best[launch_ms] = min(best[launch_ms], time_once(call, device))
        limited, unlimited = best.values()
        print(f"| {name} | {limited:.1f} ms | {unlimited:.1f} ms | {limited / unlimited - 1:+.1%} |", flush=True)
