"""Attempts to break the bound of the guarded matrix product."""

import contextlib
import itertools
import math

import pytest
import torch

from support import oracle
from support.cards import has_gemm
from support.checks import (
    HALF_TYPES,
    NO_MM,
    both_passes,
    check,
    described,
    kernels_of,
    points,
    switch_planner,
    tiny_limits,
)
from torch_cdist_safe import cdist, explain, limits

DTYPES = (torch.float32, torch.float64, *HALF_TYPES)
GUARDS = (0.25, 0.41, 0.225)  # forward without and with pivots, and backward, for rows of equal length


@pytest.fixture(autouse=True, params=[False, True], ids=["one-centre", "pivots"])
def pivots(gpu, request):
    """Left alone, the planner would give these small inputs to the direct kernels."""
    if not has_gemm():
        pytest.skip("the GEMM needs sm_80")

    switch_planner(prefers_gemm=True, pivots=request.param)
    return request.param


@contextlib.contextmanager
def unguarded(pivots):
    switch_planner(prefers_gemm=True, unguarded=True, pivots=pivots)
    yield
    switch_planner(prefers_gemm=True, pivots=pivots)


def check_gemm(x1, x2, grad_output=None):
    assert ("distance_gemm" in str(explain(x1, x2))) == has_gemm(x1.dtype)
    with described(str(x1.dtype)):
        return check(x1, x2, 2, grad_output)


def pairs_at(ratios, d, device, dtype, positive=False):
    """Rows whose partners lie at the given ratios of squared distance to summed squared norms, about the origin."""
    a = torch.randn(len(ratios), d, device=device, dtype=torch.float64)
    a = a.abs() if positive else a
    a /= a.norm(dim=1, keepdim=True)
    across = torch.randn_like(a)
    across -= a * (across * a).sum(1, keepdim=True)
    cosine = 1 - ratios.to(a)[:, None]
    b = cosine * a + (1 - cosine**2).sqrt() * across / across.norm(dim=1, keepdim=True)
    # Zero rows outnumber them, and so hold the centre at the origin.
    padding = a.new_zeros(4 * len(a), d)
    return torch.cat([a, padding]).to(dtype), torch.cat([b, padding]).to(dtype)


def clusters(count, rows, d, device, dtype=torch.float32):
    centres = torch.randn(count, d, device=device)
    x = centres[torch.randint(count, (rows,), device=device)] + 0.001 * torch.randn(rows, d, device=device)
    return x.to(dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("squared", [False, True])
def test_both_passes_reach_the_tensor_cores_unless_forbidden(gpu, dtype, squared):
    x1, x2 = points(gpu, 300, 400, 160, dtype)
    used = kernels_of(lambda: check(x1, x2, squared=squared))
    assert ("distance_gemm" in used) == has_gemm(dtype) and "gradient_gemm" in used
    used = kernels_of(lambda: both_passes(x1, x2, squared=squared, compute_mode=NO_MM))
    assert "distance_" in used and "_gemm" not in used


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_width(gpu, dtype):
    for d in (17, 31, 32, 33, 64, 65, 127, 129, 192, 193, 257, 321, 768, 2049, 4096):
        check_gemm(*points(gpu, 131, 203, d, dtype))
    if dtype != torch.float64:
        check_gemm(*points(gpu, 70, 130, 16384, dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("positive", [False, True], ids=["signed", "positive"])
def test_every_ratio_of_distance_to_norm(gpu, dtype, positive):
    ratios = torch.cat([torch.logspace(-14, 0.3, 40), *(guard * torch.linspace(0.99, 1.05, 20) for guard in GUARDS)])
    for d in (17, 128, 1000, 4096):
        x1, x2 = pairs_at(ratios, d, gpu, dtype, positive)
        # Only the partners have a grad_output, so that no other terms dilute their error.
        check_gemm(x1, x2, torch.eye(len(x1), device=gpu, dtype=dtype))
        oracle.assert_values(cdist(x1, x2, squared=True), x1, x2, squared=True)


@pytest.mark.parametrize("d", [32, 1024, 16384])
def test_sums_whose_errors_all_lean_one_way(gpu, d):
    """Constant rows just past the guard, and one large product among many that the tensor cores truncate."""
    sizes = 1 + torch.rand(48, 1, device=gpu)
    flat = sizes.expand(48, d)
    spiked = flat * 2.0**-12.5
    spiked[:, ::16] = sizes
    for rows, ratio in itertools.product((flat, spiked), (2.22, 3.07)):
        x1, x2 = (torch.cat([factor * rows, rows.new_zeros(200, d)]) for factor in (1, ratio))
        check_gemm(x1, x2, torch.ones(len(x1), len(x2), device=gpu))
        oracle.assert_values(cdist(x1, x2, squared=True), x1, x2, squared=True)


def test_long_sums_of_like_terms(gpu):
    for dtype in (torch.float32, torch.float64, torch.bfloat16):
        x1, x2 = points(gpu, 8, 200_003, 130, dtype)
        check_gemm(x1 + 3, x2.abs(), torch.ones(8, 1, device=gpu, dtype=dtype).expand(8, len(x2)))


HARD_DATA = {
    "offset": lambda x: x + 1e6,
    "scales": lambda x: x * torch.logspace(-6, 6, len(x), device=x.device, dtype=x.dtype)[:, None],
    "feature-scales": lambda x: x * torch.logspace(-6, 6, x.shape[1], device=x.device, dtype=x.dtype),
    "outlier": lambda x: x.index_fill(0, torch.tensor(5, device=x.device), 1e30),
    "tiny": lambda x: x * 1e-25,
    "huge": lambda x: x * 1e20,
    "duplicates": lambda x: x[torch.arange(len(x), device=x.device) % 50],
    "padded": lambda x: x * (torch.arange(len(x), device=x.device) % 400 < 150)[:, None],
    "few-tiny": lambda x: x * torch.where(torch.arange(len(x), device=x.device) % 97 == 0, 1e-25, 1)[:, None],
}


@pytest.mark.parametrize("kind", HARD_DATA)
def test_hard_data(gpu, kind):
    for dtype in (torch.float32, torch.float64, torch.bfloat16):
        x = HARD_DATA[kind](torch.randn(700, 150, device=gpu, dtype=dtype))
        check_gemm(x[:300], x[250:])


@pytest.mark.parametrize("count", [2, 10, 40, 300])
def test_any_share_of_pairs_that_fail_the_guard(gpu, count):
    for dtype in DTYPES:
        x = clusters(count, 1100, 140, gpu, dtype)
        check_gemm(x[:500], x[500:])
        check(x[:500], x[500:], squared=True)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_row_spoils_only_its_own_entries(gpu, bad):
    x1, x2 = points(gpu, 320, 320, 64)
    x1[5, 3] = x2[15, 7] = bad  # both rows are among those that choose the centre
    oracle.assert_values(cdist(x1, x2), x1, x2)
    x2[15, 7] = 0
    _, grad_output, (gradient, _) = both_passes(x1, x2)
    good = torch.arange(320, device=gpu) != 5
    oracle.assert_gradients((gradient[good], None), x1[good], x2, grad_output[good])


def test_grad_outputs_of_any_size(gpu):
    for dtype in (torch.float32, torch.float64, torch.bfloat16):
        x1, x2 = points(gpu, 300, 333, 136, dtype)
        plain = torch.randn(300, 333, device=gpu, dtype=dtype)
        mixed = torch.where(torch.rand_like(plain) < 0.01, 1e20, 1e-25).to(dtype)
        by_row = torch.logspace(-30, 30, 300, device=gpu, dtype=dtype)[:, None]
        for factor in (1e-25, 1e20, mixed, by_row, torch.exp(-cdist(x1, x2).square() / 3)):
            check_gemm(x1, x2, plain * factor)


def test_equal_rows_pass_no_gradient_even_from_nan(gpu):
    x = torch.randn(300, 64, device=gpu)
    grad_output = torch.randn(300, 300, device=gpu).fill_diagonal_(math.nan)
    check_gemm(x, x, grad_output)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_self_distances_are_symmetric_to_the_bit(gpu, dtype):
    for x in (torch.randn(2, 777, 40, device=gpu).to(dtype), clusters(17, 1028, 70, gpu, dtype)):
        for setting in (limits, tiny_limits):
            with setting():
                result = cdist(x, x)
                assert ("distance_gemm" in str(explain(x, x))) == has_gemm(dtype)
            assert torch.equal(result, result.mT)
            oracle.assert_values(result, x, x)


@pytest.mark.parametrize(("batch1", "batch2"), [((3,), (3,)), ((3,), ()), ((), (3,)), ((2, 1), (3,))], ids=str)
def test_batches_and_broadcasting(gpu, batch1, batch2):
    for dtype in (torch.float32, torch.float64, torch.bfloat16):
        x1, x2 = (
            torch.randn(*batch, rows, 133, device=gpu, dtype=dtype) for batch, rows in ((batch1, 150), (batch2, 141))
        )
        check_gemm(x1, x2)
        with tiny_limits():
            check(x1, x2)


def test_any_layout(gpu):
    x1, x2 = torch.randn(301, 99, device=gpu)[1:, 1:71], torch.randn(70, 410, device=gpu).T
    for grad_output in (torch.randn(410, 300, device=gpu).T, torch.randn(600, 830, device=gpu)[::2, 1:821:2]):
        check_gemm(x1, x2, grad_output)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_chunks_of_a_small_workspace(gpu, dtype):
    x = clusters(200, 5000, 150, gpu, dtype)
    with tiny_limits():
        check_gemm(x[:2100], x[2100:])


def test_same_bits_on_every_run_and_in_a_graph(gpu):
    x = clusters(30, 3000, 200, gpu)
    grad_output = torch.randn(1400, 1600, device=gpu)

    def run():
        result, _, gradients = both_passes(x[:1400], x[1400:], grad_output=grad_output)
        return result, *gradients

    first, graph = run(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = run()
    for _ in range(10):
        graph.replay()
        assert all(map(torch.equal, first, captured))


def datasets():
    return pytest.importorskip("sklearn.datasets")


def photo_patches():
    photos = [torch.tensor(photo).permute(2, 0, 1) for photo in datasets().load_sample_images().images]
    return torch.nn.functional.unfold(torch.stack(photos).float(), 8, stride=24).mT.flatten(0, 1)


REAL_DATA = {
    "digits": lambda: torch.tensor(datasets().load_digits().data),
    "breast-cancer": lambda: torch.tensor(datasets().load_breast_cancer().data),
    "photo-patches": photo_patches,
}


@pytest.mark.parametrize("name", REAL_DATA)
def test_real_data(gpu, name):
    for dtype in DTYPES:
        x = REAL_DATA[name]().to(gpu, dtype)
        check_gemm(x, x)
        check_gemm(x[::2], x[1::2])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_close_pairs_break_the_gemm_without_its_guard(gpu, dtype, pivots):
    if not has_gemm(dtype):
        pytest.skip("this card has no GEMM for that type")
    ratios = torch.logspace(-14, -1, 80).repeat(8)
    x1, x2 = (x[: len(ratios)] for x in pairs_at(ratios, 160, gpu, dtype))
    grad_output = torch.eye(len(x1), device=gpu, dtype=dtype)
    with unguarded(pivots), pytest.raises(AssertionError, match="distances"):
        oracle.assert_values(cdist(x1, x2), x1, x2)

    leaf = x1.clone().requires_grad_()
    result = cdist(leaf, x2)
    with unguarded(pivots):
        (gradient,) = torch.autograd.grad(result, leaf, grad_output)
    with pytest.raises(AssertionError, match="gradient"):
        oracle.assert_gradients((gradient, None), x1, x2, grad_output)


@pytest.mark.parametrize("name", ["breast-cancer", "photo-patches"])
def test_real_data_breaks_the_gemm_without_its_guard(gpu, name, pivots):
    if pivots:
        pytest.skip("pivots alone may keep these few rows within the bound")
    x = REAL_DATA[name]().to(gpu, torch.float32)
    with unguarded(pivots), pytest.raises(AssertionError, match="distances"):
        oracle.assert_values(cdist(x[::2], x[1::2]), x[::2], x[1::2])


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_sample_of_every_path(gpu, dtype):
    x = clusters(40, 290, 270, gpu, dtype)
    x[-40:] = x[0]
    check_gemm(x[:131], x[131:])
    oracle.assert_values(cdist(x, x), x, x)
