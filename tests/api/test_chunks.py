"""cdist_chunks walks the rows of the matrix in blocks of bounded size."""

import math

import pytest
import torch

from support import oracle
from support.allocations import recorded_allocations
from support.cards import has_gemm
from support.checks import GIB, MODES, kernels_of, points, require_gpu_memory, sample_of, switch_planner, tiny_limits
from support.retrieval import assert_values, reference
from torch_cdist_safe import cdist, cdist_chunks


def joined(chunks, max_bytes=math.inf):
    blocks, covered = [], 0
    for rows, block in chunks:
        assert (rows.start, rows.stop) == (covered, covered + block.shape[-2])
        assert block.nbytes <= max_bytes or block.shape[-2] == 1
        blocks.append(block)
        covered = rows.stop
    assert len(blocks) == len(chunks)
    return torch.cat(blocks, -2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("max_bytes", [1, 5000, 1e5, math.inf])
def test_blocks_cover_the_matrix(device, max_bytes, dtype):
    x1, x2 = (torch.randn(shape, device=device, dtype=dtype) for shape in ((2, 1, 301, 5), (3, 17, 5)))
    oracle.assert_values(joined(cdist_chunks(x1, x2, 3, max_bytes=max_bytes), max_bytes), x1, x2, 3)


def test_blocks_are_not_needlessly_small():
    x1, x2 = points("meta", 10_000, 1000, 3)
    for rows in (1, 7, 128, 255, 1000, 9999, 10_000):
        assert math.ceil(10_000 / rows) <= len(cdist_chunks(x1, x2, max_bytes=4000 * rows)) < 2 * 10_000 / rows + 1


@pytest.mark.parametrize("mode", MODES)
def test_squared_in_every_mode_and_walked_twice(device, mode):
    x1, x2 = points(device, 30, 17, 40)
    chunks = cdist_chunks(x1, x2, 2, mode, squared=True, max_bytes=500)
    for _ in range(2):
        oracle.assert_values(joined(chunks, 500), x1, x2, squared=True)


def test_empty_matrices(device):
    chunks = cdist_chunks(*points(device, 0, 5, 3))
    assert (len(chunks), list(chunks)) == (0, [])
    assert joined(cdist_chunks(*points(device, 5, 0, 3), max_bytes=1)).shape == (5, 0)


def test_host_inputs_and_a_backward_for_each_block(device):
    x1, x2 = (x.requires_grad_() for x in points("cpu", 50, 40, 3))
    grad_output = torch.randn(50, 40, device=device)
    for rows, block in cdist_chunks(x1, x2, max_bytes=2000, device=device):
        assert block.device == grad_output.device
        oracle.assert_values(block, x1[rows], x2)
        block.backward(grad_output[rows])
    oracle.assert_gradients((x1.grad, x2.grad), x1, x2, grad_output)


def transposed(x):
    return x.mT.contiguous().mT


NEEDS_PREPARING = {
    "cast": (torch.float16, torch.clone, "cityblock"),
    "cast, with saved distances": (torch.bfloat16, torch.clone, "euclidean"),
    "layout": (torch.float32, transposed, "euclidean"),
    "cosine": (torch.float32, torch.clone, "cosine"),
    "all three": (torch.bfloat16, transposed, "correlation"),
}


@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize("case", NEEDS_PREPARING)
def test_x2_is_prepared_once(device, case, needs_gradient):
    dtype, laid_out, metric = NEEDS_PREPARING[case]
    x1, x2 = points(device, 6, 9000, 60, dtype)
    x2 = laid_out(x2).requires_grad_(needs_gradient)
    with recorded_allocations() as made, torch.profiler.profile(record_shapes=True) as profile:
        assert len(list(cdist_chunks(x1, x2, max_bytes=1, metric=metric))) == 6
    ours = sum(math.prod(sizes) * kind.itemsize >= 4 * x2.numel() for sizes, kind in made)
    theirs = sum(event.name == "aten::copy_" and list(x2.shape) in event.input_shapes for event in profile.events())
    assert ours + theirs == 1


@pytest.mark.parametrize("case", NEEDS_PREPARING)
def test_prepared_rows_give_right_blocks_that_each_run_backward(device, case):
    dtype, laid_out, metric = NEEDS_PREPARING[case]
    x1, x2 = points(device, 6, 9, 20, dtype)
    x1, x2 = x1.requires_grad_(), laid_out(x2).expand(2, -1, -1).requires_grad_()
    for rows, block in cdist_chunks(x1, x2, max_bytes=150, metric=metric):
        grad_output = torch.randn_like(block)
        grad1, grad2 = torch.autograd.grad(block, (x1, x2), grad_output)
        if p := {"cityblock": 1, "euclidean": 2}.get(metric):
            oracle.assert_values(block, x1[rows], x2, p)
            oracle.assert_gradients((grad1[rows], grad2), x1[rows], x2, grad_output, p)
        else:
            assert_values(block, *reference(x1[rows], x2, metric))
            expected = torch.autograd.grad(cdist(x1[rows], x2, metric=metric), (x1, x2), grad_output)
            assert torch.equal(grad1, expected[0]) and torch.equal(grad2, expected[1])


@pytest.mark.parametrize("metric", ["euclidean", "correlation"])
def test_prepared_rows_have_higher_derivatives(device, metric):
    def matrix(a, b):
        return joined(cdist_chunks(a, b.mT, max_bytes=1, metric=metric))

    leaves = [x.requires_grad_() for x in points(device, 3, 4, 4, torch.float64)]
    assert torch.autograd.gradcheck(matrix, leaves, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(matrix, leaves, fast_mode=True)


def test_a_change_of_x2_reaches_the_next_block(device):
    x1, x2 = points(device, 3, 9, 20, torch.float16)
    for rows, block in cdist_chunks(x1, x2, max_bytes=1):
        oracle.assert_values(block, x1[rows], x2)
        x2.add_(1)


@pytest.mark.parametrize("fused", [False, True])
def test_the_step_of_an_optimiser_reaches_the_next_block(device, fused):
    x1, x2 = points(device, 3, 9, 20)
    optimizer = torch.optim.Adam([x2.requires_grad_()], lr=0.3, fused=fused)
    for rows, block in cdist_chunks(x1, x2, max_bytes=1, metric="cosine"):
        torch.testing.assert_close(block, cdist(x1[rows], x2, metric="cosine"))
        block.sum().backward()
        optimizer.step()


def test_inputs_on_two_devices(gpu):
    x1, x2 = points("cpu", 50, 40, 3)
    for device in (gpu, "cpu"):
        result = joined(cdist_chunks(x1, x2.to(gpu), max_bytes=2000, device=device))
        assert result.device.type == device
        oracle.assert_values(result, x1, x2)


def test_autocast_blocks_keep_to_max_bytes(device):
    x1, x2 = points(device, 50, 40, 3, torch.bfloat16)
    made_outside = cdist_chunks(x1, x2, max_bytes=2000)
    with torch.autocast(device):
        for chunks in (made_outside, cdist_chunks(x1, x2.float(), max_bytes=2000)):
            oracle.assert_values(joined(chunks, 2000), x1.float(), x2.float())


@pytest.mark.sanitize
@pytest.mark.parametrize("pivots", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16], ids=str)
def test_blocks_share_the_packed_rows(gpu, dtype, pivots):
    x1, x2 = points(gpu, 200, 2300, 40, dtype)
    x2[::7], x1[::5] = 3 + 0.01 * x2[::7], 3 + 0.01 * x1[::5]
    x2.requires_grad_()
    switch_planner(prefers_gemm=True, pivots=pivots)
    with tiny_limits():
        for rows, block in cdist_chunks(x1, x2, max_bytes=70 * 2300 * max(dtype.itemsize, 4)):
            oracle.assert_values(block.detach(), x1[rows], x2.detach())
            grad_output = torch.randn_like(block)
            (gradient,) = torch.autograd.grad(block, x2, grad_output)
            oracle.assert_gradients((None, gradient), x1[rows], x2.detach(), grad_output)
            x2.detach()[1] += 1


def test_later_blocks_do_not_pack_again(gpu):
    if not has_gemm():
        pytest.skip("the GEMM needs sm_80")
    switch_planner(prefers_gemm=True)
    blocks = iter(cdist_chunks(*points(gpu, 2048, 20000, 128), max_bytes=1024 * 20000 * 4))
    first, second = kernels_of(lambda: next(blocks)), kernels_of(lambda: next(blocks))
    assert "find_centres" in first and "find_centres" not in second and "distance_gemm" in second


def test_errors_come_before_the_first_block():
    x1, x2 = points("cpu", 4, 5, 3)
    for change, error, message in (
        ({"x1": None}, TypeError, "NoneType"),
        ({"x1": x1[0]}, RuntimeError, r"\(3,\)"),
        ({"x2": x2[:, :2], "device": "meta"}, RuntimeError, "3 and 2"),
        ({"x2": x2.half()}, RuntimeError, "float16"),
        ({"x2": x2.to("meta")}, RuntimeError, "meta"),
        ({"p": -1}, RuntimeError, "-1"),
        ({"p": 1, "squared": True}, ValueError, "p is 1"),
        ({"compute_mode": "fast"}, ValueError, "fast"),
        ({"max_bytes": 0}, ValueError, "is 0"),
        ({"max_bytes": math.nan}, ValueError, "nan"),
        ({"max_bytes": "1GB"}, TypeError, "1GB"),
        ({"device": "abacus"}, RuntimeError, "abacus"),
    ):
        with pytest.raises(error, match=message):
            cdist_chunks(**{"x1": x1, "x2": x2, **change})


def test_the_host_does_not_wait_between_blocks(gpu):
    chunks = cdist_chunks(*points("cpu", 500, 400, 3), max_bytes=100_000, device=gpu)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert sum(block.shape[0] for _, block in chunks) == 500
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_large_host_inputs_arrive_whole(gpu):
    x1, x2 = points("cpu", 3, 300_007, 23)
    for other in (x2, x2.mT.contiguous().mT, x2[:100_003].expand(3, -1, -1), x2.clone().requires_grad_()):
        result = joined(cdist_chunks(x1, other, device=gpu))
        assert result.requires_grad == other.requires_grad
        oracle.assert_values(result.detach(), x1.to(gpu), other.detach().to(gpu))


@pytest.mark.huge
def test_a_matrix_of_360_gb_from_host_inputs(gpu):
    require_gpu_memory(4 * GIB)
    x1, x2 = points("cpu", 300_000, 300_000, 3)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    columns = sample_of(300_000, gpu)
    sample = torch.cat([block[:, columns] for _, block in cdist_chunks(x1, x2, device=gpu)])
    assert torch.cuda.max_memory_allocated() - before < 2.5 * GIB  # a block, and the one before it
    oracle.assert_values(sample, x1.to(gpu), x2.to(gpu)[columns])
