"""What kernel_matmul and logsumexp take, what they refuse, and what they do on a device without kernels."""

import math
import re

import numpy as np
import pytest
import torch

from support.checks import MIB, NORMS, points
from support.devices import cpu_without_kernels, native_ops_called
from support.formula import assert_matches, check_second_order
from support.reductions import (
    KERNELS,
    check_kernel_matmul,
    check_logsumexp,
    kernel_call,
    kernel_formula,
    logsumexp_call,
    logsumexp_formula,
)
from torch_cdist_safe import kernel_matmul, limits, logsumexp

OPS = torch.ops.torch_cdist_safe


def test_defaults(device):
    x1, x2 = points(device, 4, 5, 3, torch.float64, batch=(2,))
    v, zeros = x2[0, :, 0], x2.new_zeros(5)
    assert_matches(kernel_matmul(x1, x2, v), kernel_formula(x1, x2, v, 1, "rbf"), torch.float64)
    assert_matches(logsumexp(x1, x2), logsumexp_formula(x1, x2, zeros, 1, 2, squared=True), torch.float64)
    assert_matches(logsumexp(x1, x2, p=1), logsumexp_formula(x1, x2, zeros, 1, 1, squared=False), torch.float64)


@pytest.mark.parametrize("two", [2, np.float32(2), np.int64(2), torch.float16, torch.float64, torch.int64], ids=repr)
def test_scales_of_any_real_type(device, two):
    x1, x2 = points(device, 4, 5, 3)
    two = torch.tensor(2, dtype=two, device=device) if isinstance(two, torch.dtype) else two
    assert torch.equal(kernel_matmul(x1, x2, x2, lengthscale=two), kernel_matmul(x1, x2, x2, lengthscale=2.0))
    assert torch.equal(logsumexp(x1, x2, scale=two), logsumexp(x1, x2, scale=2.0))


def test_a_result_may_be_edited_before_backward(device):
    x1, x2 = points(device, 4, 5, 3)
    x1.requires_grad_()
    for call in (lambda: kernel_matmul(x1, x2, x2), lambda: logsumexp(x1, x2)):
        assert torch.equal(*(torch.autograd.grad(result.sum(), x1)[0] for result in (call().add_(5), call())))


# Each case changes some arguments of a good call. A tuple stands for a tensor of that shape.
SHARED = [
    ({"x1": [[1.0]]}, TypeError, "x1 must be a Tensor, but is of type list"),
    ({"x2": (3,)}, RuntimeError, "have shapes (2, 4, 3) and (3,)"),
    ({"x2": (5, 7)}, RuntimeError, "columns, but have 3 and 7"),
    ({"x2": (3, 5, 3)}, RuntimeError, "x1 (2, 4, 3) and x2 (3, 5, 3) do not broadcast"),
    ({"x2": torch.zeros(5, 3).half()}, RuntimeError, "torch.float32 and torch.float16"),
    ({"x1": torch.zeros(4, 3).long(), "x2": torch.zeros(5, 3).long()}, RuntimeError, "but are torch.int64"),
]
OF_KERNEL_MATMUL = [
    ({"kernel": "laplace"}, ValueError, "one of rbf, matern12, matern32, matern52, but is 'laplace'"),
    ({"kernel": ["rbf"]}, ValueError, "but is ['rbf']"),
    ({"lengthscale": 0}, ValueError, "lengthscale must be positive, but is 0"),
    ({"lengthscale": -1.5}, ValueError, "lengthscale must be positive, but is -1.5"),
    ({"lengthscale": math.nan}, ValueError, "lengthscale must be positive, but is nan"),
    ({"lengthscale": 1e-60}, ValueError, "within the range of torch.float32, but is 1e-60"),
    ({"lengthscale": [1, 2, 3]}, TypeError, "a real number or a Tensor, but is [1, 2, 3]"),
    ({"lengthscale": (4,)}, RuntimeError, "shape () or (3,), but has (4,)"),
    ({"lengthscale": (1, 3)}, RuntimeError, "shape () or (3,), but has (1, 3)"),
    ({"lengthscale": torch.tensor(1j)}, RuntimeError, "lengthscale must be real, but is torch.complex64"),
    ({"v": None}, TypeError, "v must be a Tensor, but is of type NoneType"),
    ({"v": ()}, RuntimeError, "v must have an entry for each row of x2, but has shape ()"),
    ({"v": (6, 2)}, RuntimeError, "v must have an entry for each of the 5 rows of x2, but has 6"),
    ({"v": (3, 5, 2)}, RuntimeError, "the batch of v, (3,), does not broadcast with (2,)"),
    ({"v": torch.zeros(5).double()}, RuntimeError, "x1 and v must have the same dtype, but are torch.float32 and"),
]
OF_LOGSUMEXP = [
    ({"scale": -2}, ValueError, "scale must not be negative or NaN, but is -2"),
    ({"scale": math.inf}, ValueError, "within the range of torch.float32, but is inf"),
    ({"scale": "1"}, TypeError, "a real number or a Tensor, but is '1'"),
    ({"scale": (3,)}, RuntimeError, "shape (), but has (3,)"),
    ({"p": -1}, RuntimeError, "p must not be negative or NaN, but is -1"),
    ({"p": 1, "squared": True}, ValueError, "squared=True needs p=2, but p is 1"),
    ({"bias": 0.0}, TypeError, "bias must be a Tensor, but is of type float"),
    ({"bias": (4,)}, RuntimeError, "bias must have an entry for each of the 5 rows of x2, but has 4"),
    ({"bias": (3, 5)}, RuntimeError, "the batch of bias, (3,), does not broadcast with (2,)"),
]


def assert_refusals(device):
    def placed(value):
        value = torch.ones(value) if isinstance(value, tuple) else value
        return value.to(device) if isinstance(value, torch.Tensor) else value

    for function, own, cases in ((kernel_matmul, {"v": (5,)}, OF_KERNEL_MATMUL), (logsumexp, {}, OF_LOGSUMEXP)):
        for changes, error, message in SHARED + cases:
            arguments = {"x1": (2, 4, 3), "x2": (5, 3), **own, **changes}
            with pytest.raises(error, match=re.escape(message)):
                function(**{name: placed(value) for name, value in arguments.items()})


def test_bad_arguments_are_named(device):
    assert_refusals(device)


def test_the_same_are_named_without_data_or_without_kernels():
    assert_refusals("meta")
    with cpu_without_kernels():
        assert_refusals("cpu")


def test_the_cpu_checks_the_values_of_tensor_scales():
    x = torch.randn(4, 3)
    with pytest.raises(ValueError, match=r"lengthscale must be positive, but holds -2\.5"):
        kernel_matmul(x, x, x, lengthscale=torch.tensor([1, 9, 1, 9, -2.5])[::2])
    with pytest.raises(ValueError, match="scale must not be negative, but holds -1"):
        logsumexp(x, x, scale=torch.tensor(-1.0))


def test_a_scale_on_another_device_is_named(gpu):
    x = torch.randn(4, 3, device=gpu)
    with pytest.raises(RuntimeError, match="x1 and scale must be on the same device"):
        logsumexp(x, x, scale=torch.tensor(1.0))


def test_the_ops_refuse_what_would_reach_outside_their_tensors(device):
    x1, x2 = points(device, 4, 5, 3)
    scale, v, rows = x1.new_ones(1, 1), x1.new_ones(5, 1), x1.new_ones(4, 1)
    options, absent = (4, 2.0, True), (None,) * 4
    with pytest.raises(ValueError, match="there is no profile 9"):
        OPS._reduce(x1, x2, scale, v, 9, 2.0, False)
    with pytest.raises(RuntimeError, match="lengthscale has 2 entries"):
        OPS._reduce(x1, x2, x1.new_ones(1, 2), v, 0, 2.0, False)
    with pytest.raises(RuntimeError, match=r"the normalisers must have shape \(4, 2\)"):
        OPS._reduce_backward(x1, x2, scale, v, rows, rows, *options, 15)
    with pytest.raises(RuntimeError, match=r"the gradient of the result must have shape \(4, 1\)"):
        OPS._reduce_derivative(x1, x2, scale, v, v, x1[None], *absent, *options, 15)
    with pytest.raises(RuntimeError, match=r"the directions must be .* \[\(1, 5, 3\)\]"):
        OPS._reduce_derivative(x1, x2, scale, v, rows, x2[None], *absent, *options, 15)


@pytest.mark.usefixtures("without_kernels")
class TestWithoutKernels:
    def test_both_passes_use_torch_alone(self):
        x1, x2 = points("cpu", 50, 60, 4, batch=(2,))
        x2[:, 0] = x1[:, 0]
        bias = torch.randn(2, 60).index_fill_(0, torch.tensor(1), -math.inf)
        with limits(workspace_bytes=MIB), native_ops_called() as called:
            for kernel in KERNELS:
                check_kernel_matmul(x1, x2, torch.randn(60, 2), torch.rand(4) + 1, kernel)
            for p in NORMS[1:]:
                check_logsumexp(x1, x2, bias, 0.3, p)
            check_kernel_matmul(x1.half(), x2.half(), x2.half(), 2.0)
            check_logsumexp(x1, x2[:, :0], bias[:, :0], 0.3)
        assert not called

    def test_backward_keeps_no_pairs(self):
        x1, x2 = points("cpu", 300, 400, 3)
        saved = []
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x)
        with limits(workspace_bytes=4 * MIB), hooks:
            assert logsumexp(x1.requires_grad_(), x2).requires_grad
        assert sum(saved) < 300 * 400 / 4

    def test_higher_derivatives(self):
        x1, x2 = points("cpu", 50, 120, 3, torch.float64)
        with limits(workspace_bytes=MIB):
            check_second_order(kernel_call, kernel_formula, (x1, x2, torch.randn_like(x2), x1.new_tensor(2)))
            check_second_order(logsumexp_call, logsumexp_formula, (x1, x2, x2[:, 0].sin(), x1.new_tensor(2)))
        for kernel, curvature in (("matern32", 3), ("matern52", 5 / 3)):
            hessian = torch.func.hessian(lambda x, k=kernel: kernel_matmul(x, x2[:1], x2.new_ones(1), k).sum())(x2[:1])
            assert_matches(hessian.view(3, 3), -curvature * torch.eye(3, dtype=torch.float64), torch.float64)

    def test_autocast_gives_float32(self):
        x1, x2 = points("cpu", 5, 6, 3)
        with torch.autocast("cpu"):
            result = kernel_matmul(x1.bfloat16(), x2, x2)
        assert_matches(result, kernel_formula(x1.bfloat16().double(), x2.double(), x2.double(), 1), torch.float32)
