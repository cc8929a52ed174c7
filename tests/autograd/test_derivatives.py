"""First derivatives are right, in both modes."""

import math

import pytest
import torch

from support import oracle
from support.checks import NORMS, points
from torch_cdist_safe import cdist

OP = torch.ops.torch_cdist_safe.cdist
through_both = pytest.mark.parametrize("function", [cdist, OP], ids=["function", "op"])


@through_both
@pytest.mark.parametrize("p", [*NORMS, 1.5, "squared"])
def test_gradcheck(device, function, p):
    options = {"squared": True} if p == "squared" else {"p": p}
    x1 = torch.randn(2, 1, 2, 3, device=device, dtype=torch.float64, requires_grad=True)
    x2 = torch.randn(2, 3, 3, device=device, dtype=torch.float64, requires_grad=True)
    modes = {"check_batched_grad": True, "check_forward_ad": True, "check_batched_forward_grad": True}
    assert torch.autograd.gradcheck(lambda a, b: function(a, b, **options), (x1, x2), **modes)


@through_both
@pytest.mark.parametrize("p", [1, 2, 3, math.inf])
def test_func_vjp_and_jacrev(device, function, p):
    x1, x2 = torch.randn(2, 3, 4, device=device), torch.randn(5, 4, device=device)
    result, vjp = torch.func.vjp(lambda a, b: function(a, b, p), x1, x2)
    grad_output = torch.randn_like(result)
    oracle.assert_gradients(vjp(grad_output), x1, x2, grad_output, p)
    jacobians = torch.func.jacrev(function, argnums=(0, 1))(x1, x2, p)
    gradients = [torch.tensordot(grad_output.double(), jacobian.double(), 3).float() for jacobian in jacobians]
    oracle.assert_gradients(gradients, x1, x2, grad_output, p)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("in_dims", [(0, 0), (1, None), (None, 3)], ids=str)
def test_vmap_and_per_sample_gradients(device, in_dims, dtype):
    samples = 3
    stacks = [torch.randn(samples, *shape, device=device, dtype=dtype) for shape in ((4, 2), (2, 5, 2))]
    stacks = [x[:1].expand(x.shape) if dim is None else x for x, dim in zip(stacks, in_dims, strict=True)]
    inputs = [x[0] if dim is None else x.movedim(0, dim) for x, dim in zip(stacks, in_dims, strict=True)]
    results = torch.vmap(cdist, in_dims)(*inputs)
    gradients = torch.vmap(torch.func.grad(lambda a, b: cdist(a, b).sum(), (0, 1)), in_dims)(*inputs)
    for x1, x2, result, *pair in zip(*stacks, results, *gradients, strict=True):
        oracle.assert_values(result, x1, x2)
        oracle.assert_gradients(pair, x1, x2, torch.ones_like(result))


def test_vmap_does_not_take_vectors_for_a_matrix(device):
    with pytest.raises(RuntimeError, match="at least 2 dimensions"):
        torch.vmap(cdist, (0, None))(*points(device, 3, 4, 2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_editing_the_output_never_gives_a_wrong_gradient(device, dtype):
    for p in NORMS:
        x1, x2 = (x.requires_grad_() for x in points(device, 5, 6, 3, dtype))
        result = cdist(x1, x2, p).mul_(2)
        try:
            result.sum().backward()
        except RuntimeError as error:
            assert "modified by an inplace operation" in str(error)
        else:
            oracle.assert_gradients((x1.grad, x2.grad), x1, x2, torch.full_like(result, 2), p)


def test_editing_an_input_raises(device):
    x1, x2 = points(device, 5, 6, 3)
    result = cdist(x1.requires_grad_(), x2)
    x2.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_backward_twice_leaves_its_inputs_alone(device):
    x1, x2 = (x.requires_grad_() for x in points(device, 33, 35, 20))
    result = cdist(x1, x2)
    grad_output = torch.randn_like(result)
    tensors = (x1, x2, result, grad_output)
    copies = [tensor.clone() for tensor in tensors]
    first, second = (torch.autograd.grad(result, (x1, x2), grad_output, retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))
    assert all(map(torch.equal, tensors, copies))
