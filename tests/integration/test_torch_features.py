"""Autocast, subclasses, tracing and the other things that work with torch.cdist."""

import io
import itertools

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from support import formula, oracle
from support.allocations import recorded_allocations
from support.checks import HALF_TYPES, check, needs_torchscript, points
from torch_cdist_safe import cdist, knn, nearest_both, pdist

OP = torch.ops.torch_cdist_safe.cdist


class Distances(torch.nn.Module):
    def forward(self, x1, x2):
        return cdist(x1, x2)


@pytest.mark.parametrize("function", [cdist, OP], ids=["function", "op"])
def test_autocast_computes_in_float32(device, function):
    for dtypes in itertools.product((torch.float32, *HALF_TYPES), repeat=2):
        x1, x2 = (x.to(dtype).requires_grad_() for x, dtype in zip(points(device, 30, 31, 20), dtypes, strict=True))
        with torch.autocast(device):
            result = function(x1, x2)
        oracle.assert_values(result, x1.float(), x2.float())
        grad_output = torch.randn_like(result)
        result.backward(grad_output)
        for x, expected in zip((x1, x2), oracle.gradients(x1, x2, grad_output), strict=True):
            oracle.assert_gradient(x.grad, expected)
    with torch.autocast(device):
        check(*points(device, 30, 31, 20, torch.float64), function=function)


@pytest.mark.parametrize("function", [cdist, OP], ids=["function", "op"])
@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
def test_autocast_shows_the_kernels_one_view_as_one_tensor(device, function, dtype):
    def copied_bytes(allocations):
        """The copy comes right after the result."""
        return allocations[1][0]

    x = torch.randn(30, 20, device=device, dtype=dtype)
    x1, x2 = x.detach().requires_grad_(), x.detach().requires_grad_()
    with torch.autocast(device), recorded_allocations() as made:
        result = function(x1, x2)
    assert copied_bytes(made) == (x.float().nbytes,)
    oracle.assert_values(result, x.float(), x.float())
    grad_output, directions = torch.randn_like(result), points(device, 30, 30, 20, dtype)
    gradients = torch.autograd.grad(result, (x1, x2), grad_output, create_graph=True)
    oracle.assert_gradients(gradients, x1, x2, grad_output)
    expected = formula.second_order(formula.cdist, *formula.in_float64(((x1, x2), grad_output, directions)))
    formula.assert_matches(torch.autograd.grad(gradients, (x1, x2), directions), expected[1:], dtype)
    with torch.autocast(device), recorded_allocations() as made:
        tangent = torch.func.jvp(cdist, (x, x.detach()), directions)[1]
    assert copied_bytes(made) == (x.float().nbytes,)
    formula.assert_matches(tangent, expected[0], torch.float32)


def test_autocast_inside_func_grad(device):
    x1, x2 = points(device, 5, 6, 3)
    x2 = x2.bfloat16()
    with torch.autocast(device):
        gradient = torch.func.grad(lambda x: cdist(x, x2).sum())(x1)
    oracle.assert_gradients((gradient, None), x1, x2, x1.new_ones(5, 6))


def test_subclasses_are_kept(device):
    class Tagged(torch.Tensor):
        pass

    x1, x2 = points(device, 5, 6, 3)
    for pair in ((x1.as_subclass(Tagged), x2), (x1, x2.as_subclass(Tagged))):
        result = cdist(*pair, 1)
        assert type(result) is Tagged
        oracle.assert_values(result.as_subclass(torch.Tensor), x1, x2, 1)
    assert type(cdist(torch.nn.Parameter(x1), x2)) is torch.Tensor


def test_torch_function_sees_the_call():
    class Intercept(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return function, args[2], kwargs["squared"]

    x = torch.zeros(2, 3)
    with Intercept():
        seen = cdist(x, x, 2, squared=True)
    assert seen == (cdist, 2, True)


def test_default_device_does_not_leak_in(device):
    x1, x2 = points(device, 5, 6, 3)
    with torch.device("meta"):
        result = cdist(x1, x2)
    oracle.assert_values(result, x1, x2)


def assert_shapes_of_both_passes(device):
    x1 = torch.empty(7, 1, 10**6, 3, device=device, dtype=torch.float16, requires_grad=True)
    x2 = torch.empty(2, 10**6 + 1, 3, device=device, dtype=torch.float16, requires_grad=True)
    result = cdist(x1, x2)
    assert (result.shape, result.dtype, result.device) == ((7, 2, 10**6, 10**6 + 1), torch.float16, x1.device)
    result.sum().backward()
    assert (x1.grad.shape, x2.grad.shape) == (x1.shape, x2.shape)


def test_meta_tensors():
    assert_shapes_of_both_passes("meta")


def test_fake_tensors(device):
    torch.zeros(1, device=device)  # backward needs the device's context, even on fake tensors
    with FakeTensorMode():
        assert_shapes_of_both_passes(device)


def test_inference_mode_and_no_grad(device):
    x1, x2 = (x.requires_grad_() for x in points(device, 5, 6, 3))
    for mode in (torch.inference_mode, torch.no_grad):
        with mode():
            result = cdist(x1, x2.clone())
        assert not result.requires_grad
        oracle.assert_values(result, x1, x2)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint(device, reentrant):
    x1, x2 = (x.requires_grad_() for x in points(device, 5, 6, 3))
    result = checkpoint(cdist, x1, x2, use_reentrant=reentrant)
    grad_output = torch.randn_like(result)
    result.backward(grad_output)
    oracle.assert_gradients((x1.grad, x2.grad), x1, x2, grad_output)


def test_second_derivatives_through_a_checkpoint(device):
    inputs = points(device, 5, 6, 3)
    arguments = inputs, torch.randn(5, 6, device=device), points(device, 5, 6, 3)
    found = formula.second_order(lambda *x: checkpoint(cdist, *x, use_reentrant=False), *arguments)
    formula.assert_matches(found, formula.second_order(formula.cdist, *formula.in_float64(arguments)), torch.float32)


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
@pytest.mark.parametrize("requires_grad", [False, True])
def test_jit_trace_survives_saving_and_new_shapes(device, requires_grad):
    traced = torch.jit.trace(Distances(), [x.requires_grad_(requires_grad) for x in points(device, 5, 6, 3)])
    file = io.BytesIO()
    torch.jit.save(traced, file)
    loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    check(*points(device, 31, 7, 4), function=lambda x1, x2, *_, **__: loaded(x1, x2))


def test_symbolic_trace_records_every_function(device):
    def model(x1, x2, lengths):
        near, both = knn(x1, x2, 3, 1, lengths2=lengths), nearest_both(x1, x2, squared=True, lengths1=lengths)
        distances, indices = knn(x1, x1, k=x2.shape[0], exclude_self=True)
        return near.distances, near.indices, both.distances2, both[1], distances, indices, cdist(x1, x2, 3), pdist(x1)

    traced = torch.fx.symbolic_trace(model)
    assert {cdist, pdist, knn, nearest_both} <= {node.target for node in traced.graph.nodes}
    inputs = *points(device, 5, 6, 3, batch=(2,)), torch.tensor([2, 4], device=device)
    file = io.BytesIO()
    torch.save(traced, file)
    for module in (traced, torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        torch.testing.assert_close(module(*inputs), model(*inputs), rtol=0, atol=0)
