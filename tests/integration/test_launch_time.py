"""No launch outlasts launch_ms, so a display's watchdog never fires."""

import pytest
import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from support import reductions
from support.checks import GIB, assert_sample, both_passes, points, require_gpu_memory
from support.formula import assert_matches, in_float64
from support.neighbours import assert_sampled_neighbours
from support.spatial import offsets, tree
from torch_cdist_safe import knn, limits, radius

LAUNCH_MS = 5


def in_short_launches(call):
    torch.cuda.synchronize()
    with limits(launch_ms=LAUNCH_MS), profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        found = call()
        torch.cuda.synchronize()
    # profiler.events() would spend many seconds on making a tree of these.
    events = profiler.profiler.kineto_results.events()
    kernels = [(event.duration_ns() / 1e6, event.name()) for event in events if event.device_type() == DeviceType.CUDA]
    assert sum(ms for ms, _ in kernels) > 2 * LAUNCH_MS, "the job is too short to need the limit"
    longest, name = max(kernels)
    assert longest <= LAUNCH_MS, name
    return found


@pytest.mark.huge
@pytest.mark.parametrize(
    ("shape", "p", "dtype", "scale"),
    [
        pytest.param((8192, 8192, 10000), 3, torch.float32, 1, id="signals"),
        pytest.param((2048, 2048, 3000), 1.5, torch.float64, 1, id="float64"),
        pytest.param((4096, 4096, 1500), 2, torch.float32, 1e-25, id="every-pair-rescaled"),
        pytest.param((2048, 2048, 3000), 3, torch.float32, 1e20, id="every-power-rescaled"),
        pytest.param((40, 40, 4_000_000), 3, torch.float32, 1e-25, id="long-rows-rescaled"),
    ],
)
def test_profiler_sees_no_long_kernel(gpu, shape, p, dtype, scale):
    require_gpu_memory(16 * GIB)
    x1, x2 = (x.mul_(scale) for x in points(gpu, *shape, dtype))
    assert_sample(x1, x2, p, *in_short_launches(lambda: both_passes(x1, x2, p)))


@pytest.mark.huge
@pytest.mark.parametrize("share", [0.055, 1])
def test_profiler_sees_no_long_kernel_when_pairs_fail_the_guard(gpu, share):
    """Just under the share at which tiles fall back, and all of them. Each such pair must be rescaled too."""
    require_gpu_memory(16 * GIB)
    x1, x2 = points(gpu, 8192, 16000, 1024)
    x2[torch.rand(len(x2), device=gpu) < share] *= 1e25
    assert_sample(x1, x2, 2, *in_short_launches(lambda: both_passes(x1, x2)))


@pytest.mark.huge
@pytest.mark.parametrize(
    ("shape", "k", "p", "ever_nearer"),
    [
        pytest.param((600_000, 10**6, 3), 16, 2, False, id="cloud"),
        pytest.param((20_000, 100_000, 3), 128, 2, True, id="every-row-is-nearer"),
        pytest.param((20_000, 500_000, 128), 10, 2, False, id="wide"),
        pytest.param((4096, 8192, 3000), 4, 3, False, id="signals"),
        pytest.param((8000, 100_000, 3), 1000, 2, False, id="long-lists"),
        pytest.param((16_000, 200_000, 128), 200, 2, False, id="long-lists-of-wide-rows"),
        pytest.param((8000, 200_000, 128), 200, 2, True, id="every-wide-row-is-nearer"),
    ],
)
def test_profiler_sees_no_long_kernel_in_a_search(gpu, shape, k, p, ever_nearer):
    require_gpu_memory(8 * GIB)
    x1, x2 = points(gpu, *shape)
    if ever_nearer:
        x1, x2 = 1e-6 * x1, x2[x2.norm(dim=1).argsort(descending=True)]

    def search_and_backward():
        leaves = x1.detach().requires_grad_(), x2.detach().requires_grad_()
        found = knn(*leaves, k, p)
        found.distances.sum().backward()
        return found

    with tree(False):
        assert_sampled_neighbours(in_short_launches(search_and_backward), x1, x2, k, p)


@pytest.mark.huge
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("shape", "columns"), [((200_000, 200_000, 3), 1), ((60_000, 60_000, 16), 16), ((20_000, 20_000, 200), 40)]
)
def test_profiler_sees_no_long_kernel_in_a_reduction(gpu, shape, columns, dtype):
    x1, x2 = points(gpu, *shape, dtype)
    inputs = x1, x2, x2.new_ones(len(x2), columns), torch.full_like(x1[0], shape[2] ** 0.5)
    result = in_short_launches(lambda: reductions.both_passes(reductions.kernel_call, inputs))[0]
    expected = reductions.kernel_formula(*in_float64((x1[-3:], *inputs[1:])))
    assert_matches(result[-3:], expected, dtype)


@pytest.mark.huge
@pytest.mark.parametrize(("rows", "features"), [(600_000, 3), (40_000, 64)])
def test_profiler_sees_no_long_kernel_in_a_walk(gpu, rows, features):
    """No node can be pruned from the centre of a sphere, so only the clock ends these launches."""
    x1, x2 = points(gpu, rows, 200_000, features)
    x1, x2 = 1e-7 * x1, torch.nn.functional.normalize(x2, dim=-1)
    whole = {"ptr1": offsets([len(x1)], gpu), "ptr2": offsets([len(x2)], gpu)}
    with tree(True):
        found, pairs = in_short_launches(lambda: (knn(x1, x2, 8, **whole), radius(x1, x2, 0.9999)))
    assert_sampled_neighbours(found, x1, x2, 8, 2)
    assert pairs.offsets[-1] == 0
