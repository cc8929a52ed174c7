"""Calls from several threads at once, on a GPU each on its own stream, give the bits of the same calls in turn."""

import contextlib
import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support.allocations import allocating_with
from support.cards import has_gemm
from support.checks import HALF_TYPES, kernels_of, points, switch_planner, tiny_limits
from support.regimes import FAMILIES, regime_points
from torch_cdist_safe import cdist, knn, limits

THREADS = 4


def nearest_three(x1, x2, p):
    return knn(x1, x2, 3, p).distances


def passes(function, x1, x2, p):
    leaves = x1.detach().requires_grad_(), x2.detach().requires_grad_()
    result = function(*leaves, p).nan_to_num(posinf=0)
    return result.detach(), *torch.autograd.grad(result, leaves, result.detach().cos())


@pytest.mark.parametrize("setting", [limits, tiny_limits], ids=["default", "tiny"])
@pytest.mark.parametrize("function", [cdist, nearest_three])
def test_threads_and_streams_at_once(device, function, setting):
    inputs = [regime_points(regime, device) for regime in FAMILIES]
    wide = (3000, 3100, 200) if device == "cuda" else (300, 310, 200)  # for the matrix product, or torch's own threads
    inputs += [points(device, *wide, dtype) for dtype in (torch.float32, torch.bfloat16)]
    calls = [functools.partial(passes, function, x1, x2, p) for x1, x2 in inputs for p in (1, 2)]
    start = threading.Barrier(THREADS)

    def call_all(thread):
        with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else contextlib.nullcontext():
            start.wait(60)
            order = [(index + 3 * thread) % len(calls) for index in range(len(calls))]
            found = {index: calls[index]() for index in order}
            return [index for index in order if not all(map(torch.equal, found[index], expected[index]))]

    with setting():
        expected = [call() for call in calls]
        if device == "cuda":
            torch.cuda.synchronize()
        with ThreadPoolExecutor(THREADS) as pool:
            assert list(pool.map(call_all, range(THREADS))) == [[]] * THREADS


def test_threads_that_launch_one_kernel_with_different_shared_memory(gpu):
    """How much shared memory a kernel may have is set for the process, and not for one launch."""
    threads, rounds = 6, 60
    switch_planner(prefers_gemm=True)

    def backward_of(dtype, width):
        leaves = [x.requires_grad_() for x in points(gpu, 1100, 1200, width, dtype)]
        result = cdist(*leaves)
        return functools.partial(torch.autograd.grad, result, leaves, torch.randn_like(result), retain_graph=True)

    cases = [(dtype, width) for width in (256, 64, 200, 512) for dtype in (torch.float32, *HALF_TYPES)]
    calls, start = [[backward_of(*case) for case in cases] for _ in range(threads)], threading.Barrier(threads)

    def call_all(thread):
        differs = torch.zeros(len(cases), dtype=torch.bool, device=gpu)
        # Otherwise one thread of autograd's would make every launch.
        with torch.autograd.set_multithreading_enabled(False):
            start.wait(60)
            for step in range(rounds * len(cases)):
                index = (step + thread) % len(cases)
                for found, wanted in zip(calls[thread][index](), expected[thread][index], strict=True):
                    differs[index] |= (found != wanted).any()
        return [case for case, is_wrong in zip(cases, differs.tolist(), strict=True) if is_wrong]

    # The poison is written in Python, whose lock would keep the threads apart.
    with allocating_with(None), ThreadPoolExecutor(threads) as pool:
        expected = [[call() for call in own] for own in calls]
        assert list(pool.map(call_all, range(threads))) == [[]] * threads
    if has_gemm():
        assert "gradient_gemm" in kernels_of(calls[0][0])
