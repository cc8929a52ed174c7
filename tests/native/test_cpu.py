"""What is particular to the CPU kernels: instruction sets, threads, storage formats and the condensed layout."""

import functools
import itertools
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support import oracle
from support.checks import FULL_TYPES, HALF_TYPES, NORMS, both_passes, check
from support.neighbours import assert_neighbours
from torch_cdist_safe import cdist, knn, pdist
from torch_cdist_safe._native import UNTRACED_OPS, C

VARIABLE = "TORCH_CDIST_SAFE_CPU"

SEARCH_TESTS = ["test_half_searches.py::test_every_shape", "test_metrics.py", "test_radius.py", "test_trees.py"]

# One pair of shapes for each way in which a call is cut up. The sizes are odd, so that every tile has a tail.
SHAPES = {
    "low dim": ((107, 3), (531, 3)),
    "several runs": ((27, 301), (41, 301)),
    "one query": ((1, 1031), (301, 1031)),
    "few columns": ((1301, 5), (3, 5)),
    "split-K skinny": ((3, 20001), (5, 20001)),
    "split-K tiles": ((5, 8201), (13, 8201)),
    "split-K gradient": ((2, 7), (30011, 7)),
    "tiny batches": ((701, 5, 2), (701, 7, 2)),
    "broadcast": ((5, 1, 13, 17), (7, 35, 17)),
}


def random_case(name, dtype):
    return [torch.randn(shape, dtype=dtype) for shape in SHAPES[name]]


def gradient_of_x1(x1, x2, grad_output, distances, p):
    """Without x2, that of pdist."""
    return UNTRACED_OPS.pairwise_backward(grad_output, x1, x2, distances, p, True, False, True, False)[0]


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


class TestKernels:
    """Runs here on the instruction set in use, and in subprocesses on the others."""

    @pytest.mark.parametrize("dtype", FULL_TYPES, ids=str)
    @pytest.mark.parametrize("p", NORMS)
    @pytest.mark.parametrize("name", SHAPES)
    def test_every_schedule_is_right(self, name, p, dtype):
        check(*random_case(name, dtype), p)

    @pytest.mark.parametrize("dtype", FULL_TYPES, ids=str)
    @pytest.mark.parametrize("p", [0.5, 1.5, 2, 7, 100])
    def test_every_binade_is_right(self, p, dtype):
        limits = torch.finfo(dtype)
        exponents = torch.linspace(math.log2(limits.smallest_normal) + 2, math.log2(limits.max) - 14, 300)
        scales = exponents.double().exp2().to(dtype)[:, None, None]
        x1, x2 = (torch.randn(300, rows, 19, dtype=dtype) * scales for rows in (3, 5))
        check(x1, x2, p)

    @pytest.mark.parametrize("p", [2, 3])
    @pytest.mark.parametrize("name", ["low dim", "one query", "split-K skinny", "split-K tiles"])
    def test_a_sum_that_underflows_to_zero_is_told_from_equal_rows(self, name, p):
        x1, x2 = (torch.zeros(shape) for shape in SHAPES[name])
        x2[-1, -1] = 1e-30
        oracle.assert_values(cdist(x1, x2, p), x1, x2, p)

    @pytest.mark.parametrize("dtype", FULL_TYPES, ids=str)
    @pytest.mark.parametrize("p", NORMS)
    @pytest.mark.parametrize("name", ["several runs", "split-K skinny"])
    def test_nan_and_inf_survive_compensation_and_split_k(self, name, p, dtype):
        x1, x2 = random_case(name, dtype)
        x1[0, 1], x2[1, 2] = math.nan, math.inf
        oracle.assert_values(cdist(x1, x2, p), x1, x2, p)

    @pytest.mark.parametrize("p", [1, 2, 3])
    @pytest.mark.parametrize("shape", [(83, 131), (11, 301), (15, 9001)])
    def test_tails_round_as_whole_tiles_do(self, shape, p):
        x = torch.randn(shape)
        distances = cdist(x, x, p)
        assert torch.equal(distances, distances.T)

    @pytest.mark.parametrize("p", [1, 2, 3])
    @pytest.mark.parametrize("name", SHAPES)
    def test_bits_do_not_depend_on_the_number_of_threads(self, name, p, request):
        request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
        x1, x2 = random_case(name, torch.float32)
        grad_output = torch.randn_like(cdist(x1, x2))
        grad_output.view(-1)[::997] = 2.0**-149  # invalid for the fast path, so some blocks take the full form
        torch.set_num_threads(1)
        alone = both_passes(x1, x2, p, grad_output)
        for threads in (2, 7):
            torch.set_num_threads(threads)
            assert_identical(both_passes(x1, x2, p, grad_output), alone)

    @pytest.mark.parametrize("dtype", FULL_TYPES, ids=str)
    @pytest.mark.parametrize("name", SHAPES)
    def test_every_search_schedule_is_right(self, name, dtype):
        x1, x2 = random_case(name, dtype)
        x2[..., -1, :], x2[..., 1, 0] = x2[..., 0, :], math.nan
        for p, k in zip(NORMS, itertools.cycle((3, 1, 128, 10, 2, 33))):
            assert_neighbours(knn(x1, x2, k, p), x1, x2, k, p)

    @pytest.mark.parametrize("k", [7, 130])
    @pytest.mark.parametrize("name", SHAPES)
    def test_neighbours_do_not_depend_on_the_number_of_threads(self, name, k, request):
        request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
        x1, x2 = (x.mul(3).round().requires_grad_() for x in random_case(name, torch.float32))

        def run(threads):
            torch.set_num_threads(threads)
            found = knn(x1, x2, k)
            return *found, *torch.autograd.grad(found.distances, (x1, x2), found.indices / 7)

        alone = run(1)
        for threads in (2, 7):
            assert_identical(run(threads), alone)

    @pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
    def test_half_types_convert_as_torch_does(self, dtype):
        every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)[:, None]
        ones, zero = torch.ones(len(every), 1), torch.zeros(1, 1)
        # With p=1 and a positive difference, the gradient is grad_output.
        assert_identical(gradient_of_x1(ones, zero, every, None, 1), every.float())
        ties = every.float() / 2 + every.float().roll(1) / 2
        for values in (every.float(), ties, ties.nextafter(zero), ties.nextafter(ties * 2), every.float() * 1.0003):
            assert_identical(gradient_of_x1(ones.to(dtype), zero.to(dtype), values, None, 1), values.to(dtype))

        # A sum of two half-precision numbers is exact in float32 where it matters, and is often a tie.
        for other in (every.roll(1), every.roll(1025), -every.roll(-3000)):
            pairs = torch.cat([every, other], 1)
            assert_identical(cdist(pairs, pairs.new_zeros(1, 2), 1), pairs.float().abs().sum(1, keepdim=True).to(dtype))

    @pytest.mark.parametrize("dtype", [*FULL_TYPES, torch.float16], ids=str)
    @pytest.mark.parametrize("p", [1, 2, 3, math.inf])
    @pytest.mark.parametrize("shape", [(0, 4), (1, 4), (2, 4), (5, 0), (301, 3), (2, 29, 131), (5, 9001)])
    def test_condensed_layout(self, shape, p, dtype):
        stored = torch.randn(shape, dtype=dtype)
        x = stored if dtype in FULL_TYPES else stored.float()
        i, j = torch.triu_indices(shape[-2], shape[-2], 1)
        pairs = (*shape[:-2], len(i))
        expected = oracle.distances(x, x, p)[..., i, j]
        oracle.assert_distances(pdist(stored, p), expected, p)

        grad_output = torch.randn(*pairs, 2, dtype=dtype)[..., 0]
        square = x.new_zeros(*shape[:-1], shape[-2])
        square[..., i, j] = square[..., j, i] = grad_output.to(x.dtype)
        gradient = gradient_of_x1(stored, None, grad_output, pdist(x, p), p)
        oracle.assert_gradient(gradient, oracle.gradients(x, x, square, p)[0], p)


def run_python(instruction_set, *arguments):
    environment = {**os.environ, VARIABLE: instruction_set}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, cwd=Path(C.__file__).parents[1], capture_output=True, text=True)


@pytest.mark.parametrize("name", ["baseline", "avx2", "avx512"])
def test_other_instruction_sets(name):
    # torch's own reading of the CPU, so that a set which is wrongly refused here fails and is not skipped.
    available = {"AVX512": ["avx2", "avx512"], "AVX2": ["avx2"]}.get(torch.backends.cpu.get_cpu_capability(), [])
    if name not in ["baseline", *available]:
        pytest.skip(f"this CPU has no {name}")
    if name == C.instruction_set():
        pytest.skip(f"TestKernels runs on {name} in this process")
    classes = [
        f"{Path(__file__).resolve().parents[1] / file}::TestKernels"
        for file in ("native/test_cpu.py", "native/test_cpu_gemm.py", "numerics/test_reductions.py")
    ]
    searches = [str(Path(__file__).resolve().parents[1] / "numerics" / test) for test in SEARCH_TESTS]
    run = run_python(name, "-m", "pytest", "-x", "-p", "no:cacheprovider", "-k", "not cuda", *classes, *searches)
    assert run.returncode == 0, run.stdout + run.stderr
    assert f"CPU kernels: {name}," in run.stdout


def test_an_unknown_instruction_set_is_refused_by_name():
    run = run_python(
        "sse9", "-c", "import torch, torch_cdist_safe as safe; safe.cdist(torch.ones(2, 3), torch.ones(2, 3))"
    )
    assert run.returncode == 1
    assert f"RuntimeError: {VARIABLE} is 'sse9'" in run.stderr
    assert "baseline" in run.stderr
