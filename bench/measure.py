"""Time, memory and error of one implementation on one workload."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from . import passes
from .accuracy import Reference, SearchReference
from .peers import OURS, Peer
from .timer import time_and_peak
from .workloads import Inputs, Workload


@dataclass(frozen=True)
class Measurement:
    ms: float | None = None
    peak_mib: float | None = None  # beyond inputs and grad_output gradient, with output and gradients; on a GPU only
    error: float | None = None  # for the forward pass of a search, the share of wrong neighbours
    failure: str | None = None


class Result(NamedTuple):
    forward: Measurement
    both: Measurement


def _measure(call: Callable[[], Any], error_of: Callable[[Any], float], device: str, budget: float) -> Measurement:
    error = error_of(call())
    return Measurement(*time_and_peak(call, device, budget), error)


def measure(
    peer: Peer, workload: Workload, inputs: Inputs, reference: Reference | SearchReference, budget: float
) -> Result:
    device = inputs.x1.device.type

    def attempt(backward: bool) -> Measurement:
        if obstacle := peer.obstacle(workload, device, backward):
            return Measurement(failure=obstacle)
        try:
            function = peer.make(workload)
            if backward:
                return _measure(passes.both(function, inputs), reference.gradient_error, device, budget)
            return _measure(passes.forward(function, inputs), reference.value_error, device, budget)
        except Exception as error:
            if peer is OURS:
                raise
            if isinstance(error, torch.OutOfMemoryError):
                return Measurement(failure="out of memory")
            return Measurement(failure=" ".join(f"{type(error).__name__}: {error}".replace("|", " ").split())[:60])

    return Result(attempt(backward=False), attempt(backward=True))
