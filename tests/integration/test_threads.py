"""Calls from several threads at once, on a GPU each on its own stream, give the bits of the same calls in turn."""

import contextlib
import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support.checks import points, tiny_limits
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
