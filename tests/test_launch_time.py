"""No launch outlasts launch_ms, so a display's watchdog never fires."""

import pytest
import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from support import GIB, assert_sample, both_passes, points, require_gpu_memory
from torch_cdist_safe import limits

LAUNCH_MS = 5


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
    torch.cuda.synchronize()
    activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA]
    with limits(launch_ms=LAUNCH_MS), profile(activities=activities, acc_events=True) as profiler:
        found = both_passes(x1, x2, p)
        torch.cuda.synchronize()
    kernels = [(e.time_range.elapsed_us() / 1e3, e.name) for e in profiler.events() if e.device_type == DeviceType.CUDA]
    assert sum(ms for ms, _ in kernels) > 2 * LAUNCH_MS, "the job is too short to need the limit"
    longest, name = max(kernels)
    assert longest <= LAUNCH_MS, name
    assert_sample(x1, x2, p, *found)
