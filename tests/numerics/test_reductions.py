"""kernel_matmul and logsumexp against the float64 oracle, in both passes."""

import math

import pytest
import torch

from support.cards import has_gemm
from support.checks import FULL_TYPES, HALF_TYPES, NORMS, kernels_of, points, switch_planner, tiny_limits
from support.reductions import (
    KERNELS,
    assert_kernel_matmul,
    both_passes,
    check_kernel_matmul,
    check_logsumexp,
    kernel_call,
    logsumexp_call,
)
from torch_cdist_safe import kernel_matmul, limits, logsumexp

# Up to 16 features the kernels compute the distances themselves, in three widths. Wider rows read them in chunks.
WIDTHS = (1, 3, 4, 8, 9, 16, 17, 70)
NARROW_AND_WIDE = (3, 40)


def normal(like, *shape):
    return torch.randn(shape, dtype=like.dtype, device=like.device)


def lengthscales(x, typical):
    return typical * (0.5 + torch.rand(x.shape[-1], device=x.device, dtype=torch.promote_types(x.dtype, torch.float32)))


def check_all(x1, x2, lengthscale=None, columns=2, kernels=("rbf", "matern12"), batch=()):
    """Each way to sum: by one lengthscale, by one for each feature, and by squared and plain distances."""
    lengthscale = lengthscale or max(x1.shape[-1], 1) ** 0.5
    v = normal(x2, *batch, x2.shape[-2], columns)
    for kernel in kernels:
        check_kernel_matmul(x1, x2, v, lengthscale, kernel)
    check_kernel_matmul(x1, x2, v, lengthscales(x1, lengthscale), "matern52")
    bias = normal(x2, *batch, x2.shape[-2])
    check_logsumexp(x1, x2, bias, 2 / lengthscale**2)
    check_logsumexp(x1, x2, bias, 2 / lengthscale, squared=False)


class TestKernels:
    """tests/native/test_cpu.py runs these on the other instruction sets too."""

    @pytest.mark.sanitize
    @pytest.mark.parametrize("dtype", FULL_TYPES, ids=str)
    @pytest.mark.parametrize("features", WIDTHS)
    def test_every_kernel(self, device, features, dtype):
        x1, x2 = points(device, 67, 141, features, dtype)
        for kernel, columns in zip(KERNELS, (1, 16, 1, 19), strict=True):
            v = normal(x2, 141, columns)
            check_kernel_matmul(x1, x2, v, 0.7 * features**0.5, kernel)
            check_kernel_matmul(x1, x2, v, lengthscales(x1, features**0.5), kernel)
        check_logsumexp(x1, x2, normal(x2, 141), 3 / features)


@pytest.mark.parametrize("dtype", FULL_TYPES, ids=str)
@pytest.mark.parametrize("features", NARROW_AND_WIDE)
def test_every_norm(device, features, dtype):
    x1, x2 = points(device, 37, 70, features, dtype)
    for p in NORMS:
        check_logsumexp(x1, x2, normal(x2, 70), features ** -(1 / p if p else 1), p, squared=False)


@pytest.mark.parametrize("per_feature", [False, True])
@pytest.mark.parametrize(("kernel", "nu"), [("rbf", None), ("matern12", 0.5), ("matern32", 1.5), ("matern52", 2.5)])
def test_agreement_with_scikit_learn(device, kernel, nu, per_feature):
    kernels = pytest.importorskip("sklearn.gaussian_process.kernels")
    for features in NARROW_AND_WIDE:
        x1, x2 = points(device, 20, 30, features, torch.float64)
        x2[:5] = x1[:5]
        lengthscale = lengthscales(x1, features**0.5) if per_feature else features**0.5
        theirs = lengthscale.cpu().numpy() if per_feature else lengthscale
        reference = kernels.RBF(theirs) if nu is None else kernels.Matern(theirs, nu=nu)
        expected = reference(x1.cpu().numpy(), x2.cpu().numpy())
        matrix = kernel_matmul(x1, x2, torch.eye(30).to(x1), kernel, lengthscale=lengthscale)
        torch.testing.assert_close(matrix.cpu(), torch.from_numpy(expected), rtol=1e-12, atol=0)
        assert (matrix.diagonal()[:5] == 1).all()


@pytest.mark.parametrize(
    "shape", [(1, 1, 3), (1, 3001, 2), (3001, 1, 2), (517, 259, 3), (1, 700, 33), (700, 1, 33), (3, 5, 20011)], ids=str
)
def test_shapes(device, shape):
    check_all(*points(device, *shape))


def test_many_columns(device):
    for features in NARROW_AND_WIDE:
        check_all(*points(device, 20, 30, features), columns=300)


@pytest.mark.parametrize(
    ("shape1", "shape2", "batch", "columns"),
    [
        ((30011, 2), (5, 2), (), 2),
        ((5, 3), (30011, 3), (), 1),
        ((9, 2), (9001, 2), (), 16),
        ((9001, 2), (9, 2), (), 17),
        ((270, 17), (290, 17), (), 2),
        ((3, 20), (9001, 20), (), 1),
        ((70, 300), (131, 300), (), 1),
        ((2, 40003), (3, 40003), (), 1),
        ((3, 2), (2, 2), (), 40003),
        ((30, 1, 20, 18), (7, 11, 18), (30, 1), 1),
        ((9, 4), (600, 8, 4), (3, 1), 3),
    ],
    ids=str,
)
def test_chunks_under_tiny_limits(device, shape1, shape2, batch, columns):
    with tiny_limits():
        x1, x2 = torch.randn(shape1, device=device), torch.randn(shape2, device=device)
        check_all(x1, x2, columns=columns, kernels=("matern32",), batch=batch)


@pytest.mark.parametrize("features", NARROW_AND_WIDE)
@pytest.mark.parametrize(
    "batches",
    [((2, 3), (2, 3), (2, 3)), ((2, 1), (3,), ()), ((), (), (4,)), ((), (2, 1), (1, 3)), ((3,), (), ())],
    ids=str,
)
def test_batches_broadcast(device, batches, features):
    x1, x2 = (torch.randn(*batch, rows, features, device=device) for batch, rows in zip(batches, (9, 13), strict=False))
    check_all(x1, x2, batch=batches[2])


@pytest.mark.parametrize("features", NARROW_AND_WIDE)
def test_any_strides(device, features):
    x1, x2 = points(device, 42, 31, features + 1, batch=(2,))
    x1, x2 = x1[:, ::2, 1:], x2[:1, :, 1:].mT.contiguous().mT.expand(2, -1, -1)
    for grad_output in (x1.new_ones(()).expand(2, 21, 3), normal(x1, 3, 21, 2).permute(2, 1, 0)):
        check_kernel_matmul(
            x1, x2, normal(x2, 3, 31).T, lengthscales(x1, 3).repeat_interleave(2)[::2], "rbf", grad_output
        )
        check_kernel_matmul(x1, x2, normal(x2, 1, 1).expand(31, 3), 3.0, "rbf", grad_output)
        check_logsumexp(x1, x2, normal(x2, 31, 2).T, 0.1, grad_output=grad_output[..., 0])


@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
@pytest.mark.parametrize("features", NARROW_AND_WIDE)
def test_half_types(device, features, dtype):
    check_all(*points(device, 33, 70, features, dtype))


@pytest.mark.parametrize("features", [3, 130])
@pytest.mark.parametrize("kind", ["offset", "clustered", "near-duplicate", "equal"])
def test_data_that_a_matrix_product_gets_wrong(device, kind, features):
    x1, x2 = points(device, 130, 140, features)
    centres = 100 * normal(x1, 4, features)
    x1, x2, spread = {
        "offset": (x1 + 1000, x2 + 1000, 1),
        "clustered": (*(centres[torch.arange(len(x)) % 4] + 0.01 * x for x in (x1, x2)), 0.01),
        "near-duplicate": (x1, x1 + 1e-4 * x2[:130], 1e-4),
        "equal": (x1, x1, 1),
    }[kind]
    switch_planner(prefers_gemm=True)
    check_all(x1, x2, spread * features**0.5)


def test_wide_rows_take_the_gemm_in_both_passes(gpu):
    if not has_gemm():
        pytest.skip("this card has no GEMM")
    x1, _ = points(gpu, 300, 0, 130)
    switch_planner(prefers_gemm=True)
    used = kernels_of(lambda: check_logsumexp(x1, x1, normal(x1, 300), 0.01))
    assert "distance_gemm" in used and "gradient_gemm" in used


@pytest.mark.parametrize("features", NARROW_AND_WIDE)
@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 1e25), (torch.float64, 1e140)], ids=str)
def test_kernels_depend_on_the_ratio_alone(device, dtype, size, features):
    """In float32 the squares of these distances, and of these lengthscales, are out of range."""
    x1, x2 = points(device, 20, 30, features, dtype)
    v = normal(x2, 30, 1)
    for factor in (size, 1 / size):
        for kernel in KERNELS:
            check_kernel_matmul(x1 * factor, x2 * factor, v, factor * features**0.5, kernel)
        check_kernel_matmul(x1 * factor, x2 * factor, v, lengthscales(x1, factor * features**0.5))


@pytest.mark.parametrize("features", NARROW_AND_WIDE)
def test_far_rows_add_exactly_nothing(device, features):
    x1, x2 = points(device, 20, 30, features)
    x2[::3] *= 1e30
    for kernel in KERNELS:
        gradients = check_kernel_matmul(x1, x2, normal(x2, 30, 2), features**0.5, kernel)[2]
        assert not gradients[1][::3].any() and not gradients[2][::3].any()
    assert not check_logsumexp(x1, x2, normal(x2, 30), 1 / features)[2][1][::3].any()


@pytest.mark.parametrize(("dtype", "farthest"), [(torch.float32, 110), (torch.float64, 750)], ids=str)
def test_tails_down_to_the_smallest_normal_number(device, dtype, farthest):
    x1 = torch.linspace(0, 1, 2000, dtype=dtype, device=device)[:, None]
    for kernel in KERNELS:
        reach = (2 * farthest) ** 0.5 if kernel == "rbf" else farthest
        check_kernel_matmul(x1 * reach, x1[:1], x1[-1:], 1.0, kernel)


def test_long_sums_lose_nothing(device):
    """Equal terms make rounding errors add up, and rising ones move the online maximum again and again."""
    x1, x2 = torch.zeros(2, 1, device=device), torch.full((300_007, 1), 0.3, device=device)
    check_kernel_matmul(x1, x2, x2 + 0.4, 1.0)
    check_kernel_matmul(x2, x1, x1 + 0.7, 1.0, grad_output=x2 + 0.4)
    for top in (0, 3, 100):
        check_logsumexp(x1, x2, torch.linspace(-top, 0, len(x2), device=device), 1.0)


@pytest.mark.parametrize("dtype", FULL_TYPES, ids=str)
@pytest.mark.parametrize(("features", "squared"), [(3, True), (3, False), (40, True)])
def test_a_scale_so_large_that_one_term_counts(device, features, squared, dtype):
    """The weight of the nearest row is then exactly 1, also if backward cuts the pairs differently."""
    x1, x2 = points(device, 150, 301, features, dtype)
    t = x1.double()[:, None] - x2.double()
    distances, nearest = t.norm(dim=-1).min(-1)
    t, scale = t[torch.arange(150), nearest], 1e20
    leaves = x1.requires_grad_(), x2.new_zeros(301).requires_grad_()
    result = logsumexp(x1, x2, leaves[1], scale=scale, squared=squared)
    with tiny_limits():
        of_x1, of_bias = torch.autograd.grad(result.sum(), leaves)
    tolerance = 1e-5 if dtype == torch.float32 else 1e-12
    torch.testing.assert_close(result.double(), -scale * distances ** (1 + squared), rtol=tolerance, atol=0)
    expected = -scale * (2 * t if squared else t / distances[:, None])
    assert ((of_x1 - expected).norm(dim=-1) <= tolerance * expected.norm(dim=-1)).all()
    assert of_bias.tolist() == nearest.bincount(minlength=301).tolist()


@pytest.mark.parametrize("features", NARROW_AND_WIDE)
def test_scales_and_biases_of_any_size(device, features):
    x1, x2 = points(device, 37, 141, features)
    for scale, size in ((0.0, 1), (1e-30, 1), (30.0, 1), (1.0, 1000)):
        check_logsumexp(x1, x2, size * normal(x2, 141), scale)


@pytest.mark.parametrize("features", NARROW_AND_WIDE)
def test_a_bias_of_minus_infinity_leaves_a_row_out(device, features):
    x1, x2 = points(device, 9, 300, features, batch=(3,))
    bias = normal(x2, 3, 300)
    bias[0, :290] = bias[1, 5:] = bias[2] = -math.inf
    grad_output = normal(x1, 3, 9)
    grad_output[2] = math.nan
    result, _, gradients = check_logsumexp(x1, x2, bias, 1 / features, grad_output=grad_output)
    assert (result[2] == -math.inf).all() and not gradients[0][2].any()
    assert not gradients[1][bias == -math.inf].any() and not gradients[2][bias == -math.inf].any()


@pytest.mark.parametrize("features", NARROW_AND_WIDE)
def test_nan_spoils_its_own_row_of_x1_or_every_row(device, features):
    x1, x2 = points(device, 9, 140, features)
    calls = [lambda a, b, name=name: kernel_matmul(a, b, b[:, 1], name, lengthscale=6.0) for name in KERNELS]
    for call in (*calls, logsumexp, lambda a, b: logsumexp(a, b, p=1)):
        spoilt1, spoilt2 = x1.clone(), x2.clone()
        spoilt1[4, 0] = spoilt2[77, 0] = math.nan
        assert call(spoilt1, x2).isnan().tolist() == [row == 4 for row in range(9)]
        assert call(x1, spoilt2).isnan().all()


@pytest.mark.parametrize(
    ("shape1", "shape2"),
    [((0, 3), (5, 3)), ((4, 3), (0, 3)), ((4, 0), (5, 0)), ((0, 4, 40), (5, 40)), ((4, 40), (0, 40))],
)
def test_empty_sizes(device, shape1, shape2):
    x1, x2 = torch.randn(shape1, device=device), torch.randn(shape2, device=device)
    for columns in (0, 2):
        check_all(x1, x2, columns=columns)
    check_logsumexp(x1, x2, normal(x2, shape2[0]), 1.0, p=1)


@pytest.mark.parametrize("features", NARROW_AND_WIDE)
def test_the_same_bits_on_each_run_and_thread_count(device, features):
    x1, x2 = points(device, 300, 500, features)
    inputs, threads = (x1, x2, normal(x2, 500), x1.new_tensor(2.0)), torch.get_num_threads()
    grad_output = normal(x1, 300)
    for call in (kernel_call, logsumexp_call):
        first = both_passes(call, inputs, grad_output)
        try:
            torch.set_num_threads(3)
            torch.testing.assert_close(both_passes(call, inputs, grad_output), first, rtol=0, atol=0)
        finally:
            torch.set_num_threads(threads)


@pytest.mark.huge
@pytest.mark.parametrize(("rows", "features"), [(1_000_000, 3), (50_000, 128)])
def test_a_matrix_that_no_card_holds(gpu, rows, features):
    x1, x2 = points(gpu, rows, rows, features)
    inputs = x1, x2, normal(x2, rows, 1), x1.new_tensor(features**0.5)
    sample = torch.tensor([0, rows // 3, rows - 1], device=gpu)
    grad_output = x1.new_zeros(rows, 1).index_fill_(0, sample, 1)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result, _, gradients = both_passes(kernel_call, inputs, grad_output)
    assert torch.cuda.max_memory_allocated() - before <= limits().workspace_bytes + 2 * sum(x.nbytes for x in inputs)
    found = result[sample], grad_output[sample], (gradients[0][sample], *gradients[1:])
    assert_kernel_matmul(found, (x1[sample], *inputs[1:]), "rbf")
