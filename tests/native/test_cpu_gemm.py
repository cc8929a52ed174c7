"""The CPU's guarded GEMM, on data that is built against its guards."""

import functools
import math

import pytest
import torch

from support import oracle
from support.checks import FULL_TYPES, HALF_TYPES, MIB, NO_MM, both_passes, check, described, points, switch_planner
from torch_cdist_safe import cdist, explain, knn, limits

each_full_type = pytest.mark.parametrize("dtype", FULL_TYPES, ids=str)


@pytest.fixture
def forced():
    """The GEMM runs whatever the sizes are, and however many pairs it flags."""
    switch_planner(prefers_gemm=True)


def identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def clustered(rows, features, count, width, dtype=torch.float32):
    centres = torch.randn(count, features, dtype=dtype)
    return centres[torch.randint(count, (rows,))] + width * torch.randn(rows, features, dtype=dtype)


DATA = {
    "normal": lambda rows, d, dtype: torch.randn(rows, d, dtype=dtype),
    "offset": lambda rows, d, dtype: torch.randn(rows, d, dtype=dtype) + 3e4,
    "few clusters": lambda rows, d, dtype: clustered(rows, d, 3, 1e-3, dtype),
    "near-duplicates": lambda rows, d, dtype: clustered(rows, d, rows // 4, 1e-5, dtype),
    "duplicates": lambda rows, d, dtype: clustered(rows, d, 9, 0, dtype),
    "padded": lambda rows, d, dtype: torch.randn(rows, d, dtype=dtype) * (torch.rand(rows, 1) < 0.4),
    "line": lambda rows, d, dtype: torch.randn(rows, 1, dtype=dtype) * torch.rand(d, dtype=dtype),
    "outliers": lambda rows, d, dtype: torch.randn(rows, d, dtype=dtype) * (3 * torch.randn(rows, 1)).exp(),
}


@pytest.mark.usefixtures("forced")
class TestKernels:
    """Runs here on the instruction set in use, and from test_cpu.py on the others."""

    @each_full_type
    @pytest.mark.parametrize("shape", [(1, 1, 1), (7, 3, 5), (131, 47, 129), (23, 273, 65), (45, 35, 531)], ids=str)
    def test_tails(self, shape, dtype):
        x1, x2 = points("cpu", *shape, dtype)
        assert "gemm" in str(explain(x1, x2))
        check(x1, x2)
        check(x1, x2, squared=True)

    @each_full_type
    @pytest.mark.parametrize("name", DATA)
    def test_kinds_of_data(self, name, dtype):
        x1, x2 = DATA[name](410, 67, dtype).split([270, 140])
        check(x1, x2)
        oracle.assert_values(cdist(x1, x2, squared=True), x1, x2, squared=True)

    @pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
    def test_half_types(self, dtype):
        check(*clustered(300, 67, 20, 0.1).to(dtype).split([160, 140]))

    def test_batches_and_layouts(self):
        x1, x2 = points("cpu", 131, 37, 50, batch=(2, 2))
        check(x1, x2)
        check(x1[:, :1], x2)
        check(x1, x2[0, 0])
        check(x1[0, :, ::2, 1:], x2[1, :, 1::3, :-1], needs=(False, True))
        for grad_output in (torch.ones(()), torch.randn(131, 1), torch.randn(37), torch.randn(37, 131).T):
            check(x1, x2, 2, grad_output.expand(2, 2, 131, 37))

    @each_full_type
    @pytest.mark.parametrize("features", [32, 128, 1500])
    def test_equal_terms_on_both_sides_of_the_guards(self, features, dtype):
        """Equal terms round the same way. The rows of x1 are opposite in pairs, so that its centre is near 0."""
        sizes = 1 + torch.rand(12, 1, dtype=dtype)
        x1 = torch.cat([sizes, -sizes]).expand(-1, features)
        x2 = torch.logspace(-1, 1, 256, dtype=dtype)[:, None].expand(-1, features)
        check(x1, x2, 2, torch.ones(24, 256, dtype=dtype))
        oracle.assert_values(cdist(x1, x2, squared=True), x1, x2, squared=True)
        for row in x2[::37]:
            check(x1[:, :32], row[:32].expand(300, -1), 2, torch.ones(24, 300, dtype=dtype))

    @each_full_type
    def test_every_binade(self, dtype):
        info = torch.finfo(dtype)
        exponents = torch.linspace(math.log2(info.smallest_normal) + 2, math.log2(info.max) - 8, 200)
        scales = exponents.double().exp2().to(dtype)[:, None, None]
        x1, x2 = points("cpu", 5, 7, 19, dtype, (200,))
        check(x1 * scales, x2 * scales)
        check(x1 * scales, x2 * scales.flip(0))
        check(x1, x2, 2, torch.randn(200, 5, 7, dtype=dtype) * scales)
        check(x1 * scales, x2 * scales, 2, torch.randn(200, 5, 7, dtype=dtype) * scales.flip(0))
        oracle.assert_values(cdist(x1 * scales, x2 * scales, squared=True), x1 * scales, x2 * scales, squared=True)

    @each_full_type
    def test_a_norm_that_underflows_is_told_from_the_centre(self, dtype):
        x1, x2 = torch.zeros(9, 70, dtype=dtype), torch.zeros(20, 70, dtype=dtype)
        x1[4, 3] = x2[7, -1] = 4 * torch.finfo(dtype).smallest_normal
        check(x1, x2)

    @each_full_type
    @pytest.mark.parametrize("value", [math.nan, math.inf, -3e38])
    def test_a_bad_row_spoils_only_itself(self, value, dtype):
        for row in range(4):
            with described(f"row {row}"):
                x1, x2 = points("cpu", 4, 40, 33, dtype)
                x1[row, 1] = value
                others = torch.arange(4) != row
                _, grad_output, (gradient, _) = both_passes(x1, x2)
                oracle.assert_gradients((gradient[others], None), x1[others], x2, grad_output[others])
                x2[row, 2] = value
                oracle.assert_values(cdist(x1, x2), x1, x2)

    def test_equal_rows_pass_no_gradient(self):
        x = torch.randn(140, 40)
        grad_output = torch.randn(140, 140).fill_diagonal_(0)
        expected = check(x, x.clone(), 2, grad_output)[2]
        identical(both_passes(x, x.clone(), 2, grad_output.fill_diagonal_(math.nan))[2], expected)

    @each_full_type
    def test_equal_rows_give_equal_columns(self, dtype):
        x1, x2 = clustered(700, 150, 5, 0.3, dtype).split([200, 500])
        x2[5], x2[300:333] = x2[-1], x2[17]
        for first in (x1, x2):
            distances = cdist(first, x2)
            identical(distances[:, 5], distances[:, -1])
            identical(distances[:, 300:333], distances[:, 17:18].expand(-1, 33))

    @pytest.mark.parametrize("shape", [(100, 300, 70), (300, 90, 300)], ids=str)
    def test_bits_do_not_depend_on_the_number_of_threads(self, shape, request):
        request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
        m, n, d = shape
        x1, x2 = clustered(m + n, d, 5, 0.2).split([m, n])
        grad_output = torch.randn(m, n)
        grad_output.view(-1)[::97] = 2.0**-140
        torch.set_num_threads(1)
        alone = check(x1, x2, 2, grad_output)
        for threads in (2, 7, 16):
            torch.set_num_threads(threads)
            identical(both_passes(x1, x2, 2, grad_output), alone)

    @pytest.mark.parametrize("dtype", [*FULL_TYPES, torch.bfloat16], ids=str)
    @pytest.mark.parametrize("p", [1, 2])
    def test_a_mirrored_triangle_equals_the_whole_matrix(self, p, dtype):
        x = torch.randn(2, 461, 50).to(dtype)
        identical(cdist(x, x, p), cdist(x, x.clone(), p, NO_MM))


def uses_gemm(x1, x2):
    """For forward and each gradient, judged by the last bits."""
    result, grad_output, gradients = both_passes(x1, x2)
    direct, _, direct_gradients = both_passes(x1, x2, 2, grad_output, compute_mode=NO_MM)
    return [not torch.equal(*pair) for pair in zip((result, *gradients), (direct, *direct_gradients), strict=True)]


def test_the_sample_chooses_the_kernel():
    assert all(uses_gemm(*points("cpu", 256, 1100, 128)))
    # Two groups cannot separate five tight clusters, so a fifth of the pairs would be flagged.
    assert not any(uses_gemm(*clustered(1356, 128, 5, 1e-3).split([256, 1100])))


def test_sorting_separates_padding():
    x = torch.randn(1200, 128) * (torch.arange(1200) % 2)[:, None]
    assert all(uses_gemm(*x.split([512, 688])))


def test_sorting_separates_clusters():
    x = 1e-3 * torch.randn(1200, 128) + torch.randn(4, 128).repeat(300, 1)
    assert all(uses_gemm(*x.split([512, 688])))


@pytest.mark.usefixtures("forced")
def test_the_direct_mode_and_searches_never_use_it():
    x1, x2 = points("cpu", 128, 600, 128)
    assert "gemm" not in str(explain(x1, x2, 2, NO_MM))
    found = knn(x1, x2, 200)
    identical(found.distances, cdist(x1, x2, 2, NO_MM).gather(1, found.indices))


def test_the_smallest_workspace_is_enough():
    x1, x2 = points("cpu", 256, 1100, 128)
    result, grad_output, gradients = both_passes(x1, x2)
    with limits(workspace_bytes=MIB):
        identical(both_passes(x1, x2, 2, grad_output), (result, grad_output, gradients))
