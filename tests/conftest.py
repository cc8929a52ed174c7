"""Devices, seeds, and poison in all memory that the package allocates."""

import os

# The oracle runs many small ops, which crawl if idle threads spin on a busy machine. torch reads this as it loads.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch

import torch_cdist_safe
from support.allocations import allocating_with, poisoned
from support.cards import CARDS
from support.devices import cpu_without_kernels
from support.packages import OPTIONAL_MODULES
from support.ranks import Ranks
from torch_cdist_safe._native import C

pytest.register_assert_rewrite("support.checks", "support.formula", "support.neighbours", "support.oracle")

_HAS_CUDA = bool(C.cuda_version) and torch.cuda.is_available()


def pytest_addoption(parser):
    parser.addoption("--card", choices=list(CARDS), help="plan as for a card of this compute capability")


def pytest_configure(config):
    if card := config.getoption("--card"):
        CARDS[card].pretend()
    if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
        torch.set_num_threads(max(2, torch.get_num_threads() // int(workers)))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except RuntimeError as error:
        if os.name == "nt" and "InvalidCxxCompiler" in str(error):
            pytest.skip("on Windows, Inductor needs MSVC on PATH")
        raise
    except ModuleNotFoundError as error:
        # The benchmark and the examples import these only as they run.
        if (module := str(error.name).split(".")[0]) in OPTIONAL_MODULES:
            pytest.importorskip(module)
        raise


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
    C.switch_planner()
    with torch_cdist_safe.limits(), allocating_with(poisoned):
        yield


@pytest.fixture(autouse=True)
def _no_cached_gigabytes(request):
    """The driver loads each kernel at its first launch, and cannot take the memory for that from torch's cache."""
    yield
    if request.node.get_closest_marker("huge"):
        torch.cuda.empty_cache()


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    # The cache's key does not cover the Python rules of an op, so it would hide a change to them.
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


@pytest.fixture
def without_kernels():
    with cpu_without_kernels():
        yield
