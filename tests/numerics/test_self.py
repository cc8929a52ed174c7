"""cdist(x, x) of wide rows takes one gradient, for grad_output plus its transpose."""

import math

import pytest
import torch

from support import oracle
from support.checks import FULL_TYPES, MIB, NO_MM, described
from torch_cdist_safe import cdist, limits


def check_self(x, p, grad_output=None, **options):
    leaf = x.detach().requires_grad_()
    result = cdist(leaf, leaf, p, **options)
    grad_output = torch.randn_like(result) if grad_output is None else grad_output
    (gradient,) = torch.autograd.grad(result, leaf, grad_output)
    # The row's terms are those of x1 against two copies of x2.
    both = torch.cat([grad_output, grad_output.mT], -1)
    with described(f"x {tuple(x.shape)}, p={p}, {options}"):
        squared = options.get("squared", False)
        oracle.assert_gradients((gradient, None), x, torch.cat([x, x], -2), both, p, squared=squared)


@pytest.mark.parametrize("dtype", [*FULL_TYPES, torch.bfloat16], ids=str)
def test_every_metric(device, dtype):
    for shape in ((1, 300), (2, 300), (67, 257), (3, 35, 260), (40, 5)):
        x = torch.randn(shape, device=device, dtype=dtype)
        for p in (0, 0.5, 1, 2, 3, math.inf):
            check_self(x, p)
        check_self(x, 2, squared=True)
        check_self(x, 2, compute_mode=NO_MM)


@pytest.mark.sanitize
def test_any_grad_output(device):
    x = torch.randn(2, 70, 256, device=device)
    x[:, 5] = x[:, 60]
    plain = torch.randn(2, 70, 70, device=device)
    spoiled = plain.clone()
    spoiled[:, [5, 60, 7], [60, 5, 7]] = math.nan
    for grad_output in (plain.mT, plain[:1].expand(2, 70, 70), plain[0, 0, 0].expand(2, 70, 70), spoiled):
        check_self(x, 2, grad_output)


def test_chunks_of_matrices(device):
    with limits(workspace_bytes=MIB):
        check_self(torch.randn(130, 33, 64, device=device), 1)


def test_chunks_of_rows(gpu):
    with limits(workspace_bytes=40 * MIB):
        check_self(torch.randn(2500, 64, device=gpu), 1)


def test_terms_move_only_between_the_gradients_of_one_variable(device):
    x, grad_output = torch.randn(50, 256, device=device), torch.randn(50, 50, device=device)

    def gradients(x2, are_added):
        options = 2.0, True, False, True, True, are_added
        return torch.ops.torch_cdist_safe._cdist_backward(grad_output, x, x2, cdist(x, x2), *options)

    assert not gradients(x, True)[1].any()
    oracle.assert_gradients(gradients(x, False), x, x, grad_output)
    oracle.assert_gradients(gradients(x.clone(), True), x, x, grad_output)

    first, second = x.detach().requires_grad_(), x.detach().requires_grad_()
    oracle.assert_gradients(torch.autograd.grad(cdist(first, second), (first, second), grad_output), x, x, grad_output)
    oracle.assert_gradients(torch.func.vjp(cdist, x, x)[1](grad_output), x, x, grad_output)


@pytest.mark.parametrize(("p", "width"), [(2, 128), (3, 32)])
def test_higher_derivatives(device, p, width):
    x = torch.randn(3, width, device=device, dtype=torch.float64, requires_grad=True)
    options = {"check_fwd_over_rev": True, "check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradgradcheck(lambda x: cdist(x, x, p), (x,), **options)
