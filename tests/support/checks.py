"""Inputs, and the check of both passes that most tests share."""

import contextlib
import math

import pytest
import torch

from support import oracle
from torch_cdist_safe import cdist, limits, pdist
from torch_cdist_safe._native import C

MIB, GIB = 2**20, 2**30
NORMS = (0.0, 0.5, 1.0, 2.0, 3.0, math.inf)
FULL_TYPES = (torch.float32, torch.float64)
HALF_TYPES = (torch.float16, torch.bfloat16)
NO_MM = "donot_use_mm_for_euclid_dist"
MODES = ("use_mm_for_euclid_dist_if_necessary", "use_mm_for_euclid_dist", NO_MM)

needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="torch 2.16 removed TorchScript")


def tiny_limits():
    """Under these, small inputs drive the chunk loops that huge ones do."""
    return limits(launch_ms=1, workspace_bytes=MIB)


switch_planner = C.switch_planner  # the switches that a call does not name go back to their defaults


def points(device, m, n, d, dtype=torch.float32, batch=()):
    return tuple(torch.randn(*batch, rows, d, device=device, dtype=dtype) for rows in (m, n))


def both_passes(x1, x2, p=2.0, grad_output=None, *, needs=(True, True), function=cdist, **options):
    """Returns the distances, grad_output (random unless given) and the pair of gradients."""
    inputs = [x.detach().requires_grad_(need) for x, need in zip((x1, x2), needs, strict=True)]
    result = function(*inputs, p, **options)
    if grad_output is None:
        grad_output = torch.randn_like(result)
    found = iter(torch.autograd.grad(result, [x for x in inputs if x.requires_grad], grad_output))
    return result.detach(), grad_output, tuple(next(found) if need else None for need in needs)


def check(x1, x2, p=2.0, grad_output=None, *, squared=False, **options):
    """Holds both passes to the oracle, and returns what both_passes does."""
    with described(f"x1 {tuple(x1.shape)} by {x1.stride()}, x2 {tuple(x2.shape)} by {x2.stride()}"):
        result, grad_output, gradients = both_passes(x1, x2, p, grad_output, squared=squared, **options)
        assert result.is_contiguous()
        assert result.device == x1.device
        oracle.assert_values(result, x1, x2, p, squared=squared)
        oracle.assert_gradients(gradients, x1, x2, grad_output, p, squared=squared)
    return result, grad_output, gradients


def pdist_passes(x, p, grad_output=None):
    leaf = x.detach().requires_grad_()
    result = pdist(leaf, p)
    grad_output = torch.randn_like(result) if grad_output is None else grad_output
    return result.detach(), grad_output, torch.autograd.grad(result, leaf, grad_output)[0]


def check_pdist(x, p=2.0, grad_output=None):
    with described(f"x {tuple(x.shape)} by {x.stride()}"):
        result, grad_output, gradient = pdist_passes(x, p, grad_output)
        assert (result.dtype, gradient.dtype, result.is_contiguous()) == (x.dtype, x.dtype, True)
        rows = x.shape[-2]
        i, j = torch.triu_indices(rows, rows, 1, device=x.device)
        expected = oracle.distances(x, x, p)[..., i, j]
        oracle.assert_distances(result, expected, p)
        assert not result[expected == 0].any()
        square = x.new_zeros(*x.shape[:-1], rows)
        square[..., i, j] = square[..., j, i] = grad_output
        oracle.assert_gradients((gradient, None), x, x, square, p)


def sample_of(count, device):
    """The first and the last rows, and a few between."""
    rows = {0, count // 3, count // 2 + 1, count - 2, count - 1}
    return torch.tensor(sorted(row for row in rows if 0 <= row < count), device=device)


def assert_sample(x1, x2, p, result, grad_output, gradients, oracle_device=None):
    """For inputs too large for the oracle: no poison is left, and some rows of each side with a gradient are right."""
    assert not any(tensor.amax().isnan() for tensor in (result, *gradients) if tensor is not None)
    sides = ((x1, x2, result, grad_output), (x2, x1, result.mT, grad_output.mT))
    for (own, other, distances, weights), gradient in zip(sides, gradients, strict=True):
        if gradient is not None:
            rows = sample_of(own.shape[-2], own.device)
            own, other = (x.to(oracle_device or x.device) for x in (own[..., rows, :], other))
            oracle.assert_values(distances[..., rows, :], own, other, p)
            oracle.assert_gradients((gradient[..., rows, :], None), own, other, weights[..., rows, :], p)


def check_sample(x1, x2, p=2.0, grad_output=None, *, oracle_device=None, **options):
    with described(f"x1 {tuple(x1.shape)}, x2 {tuple(x2.shape)}"):
        assert_sample(x1, x2, p, *both_passes(x1, x2, p, grad_output, **options), oracle_device)


@contextlib.contextmanager
def described(case):
    """Says which case of a loop failed."""
    try:
        yield
    except AssertionError as error:
        raise AssertionError(f"{case}: {error}") from error


def kernels_of(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    return " ".join(event.key for event in profile.key_averages())


def require_gpu_memory(size):
    cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    if torch.cuda.mem_get_info()[0] + cached < size:
        pytest.skip(f"needs {size / GIB:.0f} GiB of free GPU memory")
