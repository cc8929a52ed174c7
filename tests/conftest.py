"""Devices, seeds, and poison in all memory that the package allocates."""

import math
import os
import sys

# The oracle runs many small ops, which crawl if idle threads spin on a busy machine. torch reads this as it loads.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch

import torch_cdist_safe
from support.ranks import Ranks
from torch_cdist_safe import _native, _replay
from torch_cdist_safe._extension import C

pytest.register_assert_rewrite("support.checks", "support.formula", "support.neighbours", "support.oracle")

_HAS_CUDA = bool(C.cuda_version) and torch.cuda.is_available()
_NO_INDEX = -123456789


def pytest_configure():
    if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
        torch.set_num_threads(max(2, torch.get_num_threads() // int(workers)))


def pytest_report_header():
    gpu = torch.cuda.get_device_name() if _HAS_CUDA else "none in use"
    return f"torch {torch.__version__}, CPU kernels: {C.instruction_set()}, GPU: {gpu}"


@pytest.fixture(params=["cpu", "cuda"] if _HAS_CUDA else ["cpu"])
def device(request):
    return request.param


@pytest.fixture(params=["cuda"])
def gpu(request):
    """For tests that mean nothing on a CPU."""
    if not _HAS_CUDA:
        pytest.skip("needs a GPU and a build with CUDA")
    return request.param


@pytest.fixture(scope="session")
def process_groups():
    """Two ranks with gloo, and one with NCCL. Each group starts when it is first used."""
    groups = {"cpu": Ranks("cpu", 2), "cuda": Ranks("cuda", 1)}
    yield groups
    for group in groups.values():
        group.stop()


@pytest.fixture
def ranks(process_groups, device):
    return process_groups[device]


@pytest.fixture(autouse=True)
def _same_start():
    torch.manual_seed(0)
    _replay.forget()
    with torch_cdist_safe.limits():
        yield


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    # The cache's key does not cover the Python rules of an op, so it would hide a change to them.
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


@pytest.fixture
def without_kernels(monkeypatch):
    """Makes the CPU pass for a device such as MPS."""
    monkeypatch.setattr("torch_cdist_safe._checks.DEVICES_WITH_KERNELS", ())


@pytest.fixture
def replace_allocate(monkeypatch):
    """Returns a function that wraps `allocate` in every module that has imported it by name."""

    def replace(wrap):
        original = _native.allocate
        wrapped = wrap(original)
        for name, module in list(sys.modules.items()):
            if name.startswith("torch_cdist_safe.") and getattr(module, "allocate", None) is original:
                monkeypatch.setattr(module, "allocate", wrapped)

    return replace


@pytest.fixture(autouse=True)
def _poison(replace_allocate):
    """An entry that is never written, or scratch that is read too early, then shows as NaN or as a bad index."""

    def poisoned(allocate):
        def allocate_poisoned(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            if tensor.dtype in (torch.int32, torch.int64):
                return tensor.fill_(_NO_INDEX)
            return tensor.fill_(math.nan if tensor.is_floating_point() else 0xFF)

        return allocate_poisoned

    replace_allocate(poisoned)
