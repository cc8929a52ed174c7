"""Fills torch.compile's disk cache from many processes at once: one row at a time would take minutes."""

import contextlib
import multiprocessing
import os
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

from . import passes
from .peers import PEERS
from .workloads import Workload

_MOST_PROCESSES = 16


def _compile(job: tuple[str, Workload, str]) -> None:
    peer, workload, device = job
    # The timed run meets the same failure, and reports it.
    with contextlib.suppress(Exception):
        function, inputs = PEERS[peer].make(workload), workload.inputs(device)
        passes.forward(function, inputs)()
        passes.both(function, inputs)()


def precompile(jobs: list[tuple[str, Workload, str]]) -> None:
    """Each job is the name of a peer, a workload and a device."""
    # A pool of compile workers in each process would cost more to start than it saves.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    processes = min(len(jobs), os.cpu_count() or 1, _MOST_PROCESSES)
    if processes < 2:
        return
    context = multiprocessing.get_context("spawn")
    with contextlib.suppress(BrokenExecutor), ProcessPoolExecutor(processes, context) as pool:
        list(pool.map(_compile, jobs))
