"""The reductions of wide rows on a GPU, whose GEMMs make their terms and weights themselves."""

import functools
import math

import pytest
import torch

from support.cards import has_gemm
from support.checks import FULL_TYPES, kernels_of, points, switch_planner, tiny_limits
from support.reductions import (
    KERNELS,
    assert_kernel_matmul,
    both_passes,
    check_kernel_matmul,
    check_logsumexp,
    kernel_call,
    logsumexp_call,
)
from torch_cdist_safe import kernel_matmul, logsumexp


@pytest.fixture(params=[False, True], ids=["centre", "pivots"])
def gemm(gpu, request):
    """With one SM, a split of these few columns has several tiles."""
    if not has_gemm():
        pytest.skip("the GEMM needs sm_80")
    switch_planner(prefers_gemm=True, pivots=request.param, num_sms=1)
    return gpu


def normal(like, *shape):
    return torch.randn(shape, dtype=like.dtype, device=like.device)


def mixed_points(device, m, n, d, dtype=torch.float32):
    """Most pairs pass the guard. Some tiles have a few that fail it, and in the last all do."""
    x1, x2 = points(device, m, n, d, dtype)
    close = min(m, n) // 2
    x2[5 : 5 + close] = x1[:close] + 1e-3 * x2[5 : 5 + close]
    x2[3] = x1[-40]
    far = normal(x1, d)
    x1[-35:], x2[-90:] = far + 1e-3 * x1[-35:], far + 1e-3 * x2[-90:]
    return x1 + 100, x2 + 100


def check_all(x1, x2, lengthscale, columns=1, batch=()):
    check_kernel_matmul(x1, x2, normal(x2, *batch, x2.shape[-2], columns), lengthscale)
    check_logsumexp(x1, x2, normal(x2, *batch, x2.shape[-2]), 1 / lengthscale**2)


def test_no_matrix_is_written(gemm):
    x1, x2 = points(gemm, 300, 500, 40)
    v = normal(x2, 500, 16).requires_grad_()
    for call in (lambda: kernel_matmul(x1, x2, v).sum().backward(), lambda: logsumexp(x1, x2)):
        used = kernels_of(call)
        assert "row_sums_gemm" in used and "distance_" not in used


def test_backward_writes_no_weights(gemm):
    x1, x2 = points(gemm, 300, 500, 40)
    for call in (kernel_call, logsumexp_call):
        used = kernels_of(functools.partial(both_passes, call, (x1, x2, normal(x2, 500), x1.new_tensor(3.0))))
        assert "gradient_gemm" in used and "map_pairs" not in used


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", FULL_TYPES, ids=str)
@pytest.mark.parametrize("features", [17, 160])
def test_pairs_that_pass_and_fail_the_guard(gemm, features, dtype):
    """Under the short lengthscale, only the pairs that fail the guard count."""
    x1, x2 = mixed_points(gemm, 150, 389, features, dtype)
    for kernel, columns, size in zip(KERNELS, (1, 16, 3, 1), (1e-3, 1, 1e-3, 1), strict=True):
        check_kernel_matmul(x1, x2, normal(x2, 389, columns), size * features**0.5, kernel)
    check_logsumexp(x1, x2, normal(x2, 389), features**-0.5, squared=False)
    for size in (1, 1e-3):
        check_logsumexp(x1, x2, normal(x2, 389), 1 / (size**2 * features))


@pytest.mark.parametrize("kernel", KERNELS)
def test_every_kernel_with_one_column(gemm, kernel):
    x1, x2 = mixed_points(gemm, 70, 200, 40)
    x2[0], x2[1] = x1[9], 1e30 * x2[1]
    for lengthscale in (6.0, 0.6, 6e-3):
        assert not check_kernel_matmul(x1, x2, normal(x2, 200, 1), lengthscale, kernel)[2][1][1].any()


@pytest.mark.parametrize(
    "shape", [(1, 1, 17), (1, 70, 17), (70, 1, 17), (129, 7, 33), (31, 4101, 20), (40, 130, 700)], ids=str
)
def test_shapes(gemm, shape):
    check_all(*points(gemm, *shape), shape[2] ** 0.5)


@pytest.mark.parametrize("squared", [False, True])
def test_one_term_counts_in_backward(gemm, squared):
    """The weights have the bits that their normalisers were summed from."""
    x1, x2 = points(gemm, 150, 301, 40)
    t = x1.double()[:, None] - x2.double()
    distances, nearest = t.norm(dim=-1).min(-1)
    t = t[torch.arange(150), nearest]
    terms = -1e20 * (2 * t if squared else t / distances[:, None])
    call = functools.partial(logsumexp, scale=1e20, squared=squared)
    of_x1, of_x2 = both_passes(call, (x1, x2), x1.new_ones(150))[2]
    sizes = terms.norm(dim=-1)
    assert ((of_x1 - terms).norm(dim=-1) <= 1e-5 * sizes).all()
    errors = of_x2.double().index_add(0, nearest, terms).norm(dim=-1)
    assert (errors <= 1e-5 * sizes.new_zeros(301).index_add(0, nearest, sizes)).all()


def test_the_longest_list_of_flagged_pairs(gemm):
    """Each of 32 rows is close to a sixteenth of every tile, so no tile is computed again."""
    centres = 100 * torch.randn(16, 24, device=gemm)
    x1, x2 = (centres[torch.arange(len(x)) % 16] + 0.01 * x for x in points(gemm, 192, 2048, 24))
    check_all(x1, x2, 0.05, columns=2)


def test_rows_against_themselves(gemm):
    x, _ = points(gemm, 270, 0, 50)
    check_all(x, x, 7.0)
    v = normal(x, 270)
    assert torch.equal(kernel_matmul(x, x, v, lengthscale=1e-3), v)
    assert torch.equal(logsumexp(x, x, v, scale=1e6), v)


@pytest.mark.parametrize("batches", [((2, 2), (2, 2), ()), ((2, 1), (2,), ()), ((), (), (3,))], ids=str)
def test_batches_and_strides(gemm, batches):
    x1, x2 = (x + 0.1 * normal(x, *b, 1, 1) for x, b in zip(mixed_points(gemm, 70, 200, 21), batches, strict=False))
    for columns in (1, 2):
        check_all(x1[..., 1:], x2[..., 1:], 4.0, columns, batches[2])


@pytest.mark.parametrize(("shape", "columns"), [((300, 900, 20), 16), ((200, 700, 70), 1), ((1500, 600, 17), 1)])
def test_chunks_under_tiny_limits(gemm, shape, columns):
    with tiny_limits():
        check_all(*mixed_points(gemm, *shape), shape[2] ** 0.5, columns)


@pytest.mark.parametrize("size", [1e-25, 1e-9, 1e9, 1e25])
def test_points_of_any_size(gemm, size):
    """The middle sizes pass the guard, but the lengthscale must not be squared. The others cannot be packed."""
    x1, x2 = mixed_points(gemm, 70, 200, 40)
    for kernel in ("rbf", "matern32"):
        check_kernel_matmul(x1 * size, x2 * size, normal(x2, 200, 1), 6 * size, kernel)


def test_scales_and_biases_of_any_size(gemm):
    x1, x2 = mixed_points(gemm, 70, 300, 40)
    for scale, size in ((0.0, 1), (30.0, 1), (1.0, 1000)):
        check_logsumexp(x1, x2, size * normal(x2, 300), scale)
    for kept in (slice(0), slice(5, 6), slice(140, 141), slice(299, 300)):
        bias = x2.new_full((300,), -math.inf)
        bias[kept] = 1
        check_logsumexp(x1, x2, bias, 0.1)


def test_numbers_that_are_not_finite(gemm):
    x1, x2 = mixed_points(gemm, 70, 300, 40)
    v = x2.new_ones(300, 2)
    v[5, 0] = v[299, 0] = math.inf
    result = kernel_matmul(x1, x2, v, lengthscale=9.0)
    assert (result[:, 0] == math.inf).all() and result[:, 1].isfinite().all()
    x1[4, 0] = math.nan
    for call in (logsumexp, lambda a, b: kernel_matmul(a, b, b[:, 1])):
        assert call(x1, x2).isnan().tolist() == [row == 4 for row in range(70)]
        assert call(x2, x1).isnan().all()


def test_the_gradient_of_v_alone(gemm):
    x1, x2 = mixed_points(gemm, 150, 300, 40)
    inputs = x1, x2, normal(x2, 2, 300, 3), x1.new_tensor(6.0)
    result, grad_output, gradients = both_passes(kernel_call, inputs)
    (alone,) = both_passes(lambda v: kernel_call(x1, x2, v, inputs[3]), inputs[2:3], grad_output)[2]
    assert_kernel_matmul((result, grad_output, (*gradients[:2], alone, gradients[3])), inputs, "rbf")


def test_the_same_bits_on_each_run(gemm):
    x1, x2 = mixed_points(gemm, 300, 900, 40)
    inputs, grad_output = (x1, x2, normal(x2, 900), x1.new_tensor(3.0)), normal(x1, 300)
    for call in (kernel_call, logsumexp_call):
        first, second = (both_passes(call, inputs, grad_output) for _ in range(2))
        torch.testing.assert_close(second, first, rtol=0, atol=0)
