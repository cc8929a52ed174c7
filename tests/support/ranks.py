"""A process group on loopback that outlives one test, since starting torch in each rank takes seconds."""

import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, as_completed
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

LOOPBACK = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo0" if sys.platform == "darwin" else "lo")
_PATIENCE = timedelta(seconds=90)


def _join(device, store, rank, count):
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(rank)
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store.as_uri(), _PATIENCE, world_size=count, rank=rank)


def _from_the_same_seed(case, *arguments):
    torch.manual_seed(0)
    try:
        case(*arguments)
    except pytest.fail.Exception as failure:  # which cannot be pickled
        raise AssertionError(str(failure)) from failure


class Ranks:
    def __init__(self, device, count):
        self.device, self.count = device, count
        self._workers = []

    def run(self, case, *arguments):
        """Calls case(device, *arguments) on every rank, and raises the first error.

        All ranks draw the same random numbers, so each knows the whole problem.
        """
        try:
            if not self._workers:
                self._start()
            self._wait(worker.submit(_from_the_same_seed, case, self.device, *arguments) for worker in self._workers)
        except BaseException:
            self.stop()  # the other ranks may be waiting in a collective
            raise

    def stop(self):
        for worker in self._workers:
            for process in worker._processes.values():
                process.kill()
            worker.shutdown()
        self._workers = []

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        store, context = Path(self._folder.name, "store"), multiprocessing.get_context("spawn")
        self._workers = [ProcessPoolExecutor(1, context) for _ in range(self.count)]
        self._wait(worker.submit(_join, self.device, store, r, self.count) for r, worker in enumerate(self._workers))

    @staticmethod
    def _wait(futures):
        for future in as_completed(list(futures), _PATIENCE.total_seconds()):
            future.result()
