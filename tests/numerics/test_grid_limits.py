"""Batches, rows and tiles past 65,535, and offsets past 32 bits."""

import pytest
import torch

from support import oracle
from support.checks import GIB, NO_MM, assert_sample, both_passes, check, check_sample, points, require_gpu_memory


@pytest.mark.parametrize("shape", [(70001, 3, 2, 2), (1, 70001, 3, 2), (1, 3, 70001, 2), (1, 2, 3, 70001)], ids=str)
def test_each_size_past_65535(device, shape):
    b, m, n, d = shape
    for p in (1, 2):
        check(*points(device, m, n, d, batch=(b,)), p)


def test_broadcast_batch_past_65535(device):
    many, one = torch.randn(70001, 2, 3, device=device), torch.randn(3, 3, device=device)
    for p in (1, 2):
        check(many, one, p)
        check(one, many, p)


@pytest.mark.huge
@pytest.mark.parametrize(
    "shape",
    [(1, 65536 * 128 + 77, 67, 2), (1, 67, 65536 * 128 + 77, 2), (1, 65536 * 64 + 3, 3, 17), (66001, 67, 65, 17)],
    ids=str,
)
def test_tiles_past_65535(gpu, shape):
    require_gpu_memory(16 * GIB)
    b, m, n, d = shape
    for p in (1, 2):
        check_sample(*points(gpu, m, n, d, batch=(b,)), p)


@pytest.mark.huge
@pytest.mark.parametrize(
    "shape", [(1, 46341, 46341, 3), (1, 65537, 65537, 3), (1, 65544, 65544, 17), (70001, 257, 241, 2)], ids=str
)
def test_outputs_past_32_bits(gpu, shape):
    """For the first two, torch.cdist raises a CUDA error and silently leaves its output unwritten."""
    b, m, n, d = shape
    require_gpu_memory(8 * b * m * n + 6 * GIB)
    for p in (1, 2):
        check_sample(*points(gpu, m, n, d, batch=(b,)), p, compute_mode=NO_MM)


@pytest.mark.huge
def test_inputs_and_gradients_past_32_bits(gpu):
    require_gpu_memory(40 * GIB)
    long, short = points(gpu, 2**22 + 3, 3, 1031)
    for p in (1, 2):
        check_sample(long, short, p, needs=(True, False))
        check_sample(short, long, p, needs=(False, True))


@pytest.mark.huge
def test_rows_past_31_bits(gpu):
    require_gpu_memory(32 * GIB)
    rows = 2**31 + 77
    x1, x2 = torch.rand(rows, 1, device=gpu), torch.full((1, 1), 2.0, device=gpu)
    result, grad_output, (grad1, grad2) = both_passes(x1, x2, 1, x1.new_ones(()).expand(rows, 1))
    assert_sample(x1, x2, 1, result, grad_output, (grad1, None))
    sum_over_rows = torch.full((1, 1), rows, dtype=torch.float64)
    oracle.assert_gradient(grad2, oracle.Gradient(sum_over_rows, sum_over_rows), 1)


def test_strides_past_32_bits_on_the_cpu():
    try:
        storage = torch.empty(2**31 + 64)  # only the pages that are touched become real
    except RuntimeError:
        pytest.skip("needs 8 GiB of address space")
    x1 = storage.as_strided((3, 5), (2**30 + 1, 1)).copy_(torch.randn(3, 5))
    x2 = torch.randn(7, 5)
    check(x1, x2)
    check(x2, x1.unsqueeze(1), 1)
