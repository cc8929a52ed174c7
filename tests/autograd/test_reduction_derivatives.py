"""Forward mode and higher derivatives of kernel_matmul and logsumexp, against torch's derivatives of the formula."""

import functools
import math

import pytest
import torch
from torch.autograd import forward_ad

from support.checks import HALF_TYPES, points, tiny_limits
from support.formula import METRICS, assert_matches, check_second_order, in_float64, second_order
from support.reductions import KERNELS, kernel_call, kernel_formula, logsumexp_call, logsumexp_formula
from torch_cdist_safe import kernel_matmul, logsumexp

FAMILIES = ["matern52", "squared", 3.0]


def case(family, device, dtype=torch.float64, shape=(5, 6, 3), batches=((), (), ()), columns=2, per_feature=True):
    """Our function, the formula, and inputs for both. The family is a kernel or a metric."""
    m, n, d = shape
    normal = functools.partial(torch.randn, device=device, dtype=dtype)
    x1, x2 = normal(*batches[0], m, d), normal(*batches[1], n, d)
    if family in KERNELS:
        lengthscale = (1 + normal((d,) if per_feature else ()).abs()) * max(d, 1) ** 0.5
        inputs = x1, x2, normal(*batches[2], n, columns), lengthscale
        return *(functools.partial(f, kernel=family) for f in (kernel_call, kernel_formula)), inputs
    # Among equal distances the derivatives by the scale would be rounding noise, so make them differ.
    x2 = x2 * torch.linspace(0.5, 1.5, n).to(x2)[:, None]
    x1, x2 = (x1.round(), x2.round()) if family == 0 else (x1, x2)
    options = {"p": 2.0, "squared": True} if family == "squared" else {"p": family, "squared": False}
    inputs = x1, x2, normal(*batches[2], n), x1.new_tensor(1 / max(d, 1))
    return *(functools.partial(f, **options) for f in (logsumexp_call, logsumexp_formula)), inputs


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("family", [*KERNELS, *METRICS])
def test_second_order(device, family, dtype):
    check_second_order(*case(family, device, dtype, batches=((2, 1), (3,), (2, 1))))
    check_second_order(*case(family, device, dtype, (4, 7, 19), batches=((), (), (2,)), per_feature=False))


@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_second_order_in_half_types(device, family, dtype):
    check_second_order(*case(family, device, dtype))


@pytest.mark.parametrize("family", [*FAMILIES, math.inf])
@pytest.mark.parametrize(("shape", "columns"), [((70, 61, 2), 1), ((2, 3, 3001), 2), ((2, 3, 2), 3001)], ids=str)
def test_second_order_in_blocks(device, family, shape, columns):
    with tiny_limits():
        check_second_order(*case(family, device, shape=shape, columns=columns))


@pytest.mark.parametrize("family", ["rbf", "squared", 1.0])
@pytest.mark.parametrize("shape", [(0, 3, 2), (3, 2, 0)], ids=str)
def test_second_order_of_empty_sizes(device, family, shape):
    check_second_order(*case(family, device, shape=shape))


@pytest.mark.parametrize("family", ["matern32", "squared"])
def test_finite_differences(device, family):
    ours, _, inputs = case(family, device, shape=(2, 3, 2), columns=1)
    leaves = [x.requires_grad_() for x in inputs]
    assert torch.autograd.gradcheck(ours, leaves, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(ours, leaves, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("family", FAMILIES)
def test_third_order_in_mixed_modes(device, family):
    ours, reference, inputs = case(family, device, shape=(3, 4, 2))
    weights = torch.randn_like(ours(*inputs))
    directions = [[torch.randn_like(x) for x in inputs] for _ in range(3)]

    def differentiated(function, mode, direction):
        def scalar(*x):
            # The direction depends on the point, so that it needs derivatives too.
            along = tuple(a * b for a, b in zip(direction, x, strict=True))
            if mode == "f":
                return torch.func.jvp(function, x, along)[1]
            gradients = torch.func.grad(function, (0, 1, 2, 3))(*x)
            return sum((a * b).sum() for a, b in zip(gradients, along, strict=True))

        return scalar

    def third(function, modes):
        def scalar(*x):
            return (function(*x).sin() * weights).sum()

        for mode, direction in zip(modes, directions, strict=True):
            scalar = differentiated(scalar, mode, direction)
        return scalar(*inputs)

    expected = third(reference, "rrr")
    for modes in ("rrr", "fff", "frr", "rfr"):
        assert_matches(third(ours, modes), expected, torch.float64)


@pytest.mark.parametrize("family", FAMILIES)
def test_jacobians_and_hessians(device, family):
    ours, reference, inputs = case(family, device, shape=(3, 4, 2), batches=((2,), (), ()))
    everything = (0, 1, 2, 3)
    expected = torch.func.jacrev(reference, everything)(*inputs)
    for transform in (torch.func.jacrev, torch.func.jacfwd):
        assert_matches(transform(ours, everything)(*inputs), expected, torch.float64)
    hessians = (torch.func.hessian(lambda *x, f=f: f(*x).sin().sum(), everything)(*inputs) for f in (ours, reference))
    assert_matches(*hessians, torch.float64)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("place", range(4))
def test_one_argument_at_a_time(device, family, place):
    ours, reference, inputs = case(family, device, batches=((), (2,), ()))

    def of_one(function):
        return lambda x: function(*inputs[:place], x, *inputs[place + 1 :])

    x, tangent = inputs[place], torch.randn_like(inputs[place])
    with forward_ad.dual_level():
        found = forward_ad.unpack_dual(of_one(ours)(forward_ad.make_dual(x, tangent))).tangent
    assert_matches(found, torch.func.jvp(of_one(reference), (x,), (tangent,))[1], torch.float64)
    samples = torch.stack([x, 1.5 * x, 2 * x], -1)
    for wrap in (lambda f: f, lambda f: torch.func.grad(lambda x: f(x).sin().sum())):
        assert_matches(*(torch.vmap(wrap(of_one(f)), -1)(samples) for f in (ours, reference)), torch.float64)


@pytest.mark.parametrize("features", [3, 20])
@pytest.mark.parametrize(("kernel", "curvature"), [("rbf", 1), ("matern12", 0), ("matern32", 3), ("matern52", 5 / 3)])
def test_hessian_at_equal_rows(device, kernel, curvature, features):
    """matern12 has none, and gives 0 as a distance does."""
    x = torch.randn(1, features, device=device, dtype=torch.float64) + 100
    for lengthscale in (x.new_tensor(0.7), 0.5 + torch.rand_like(x[0])):

        def value(row, lengthscale=lengthscale):
            return kernel_matmul(row[None], x, x.new_ones(1), kernel, lengthscale=lengthscale)[0]

        assert not torch.func.grad(value)(x[0]).any()
        expected = torch.diag((-curvature / lengthscale**2).expand(features))
        assert_matches(torch.func.hessian(value)(x[0]), expected, torch.float64)
        assert_matches(torch.autograd.functional.hessian(value, x[0]), expected, torch.float64)


@pytest.mark.parametrize("metric", METRICS)
def test_logsumexp_at_equal_rows_and_coordinates(device, metric):
    ours, reference, (x1, x2, *rest) = case(metric, device)
    x2[0], x2[1, 0] = x1[0], x1[1, 0]
    x1[2], x2[2] = x1.new_tensor([1, 2, 3]), x1.new_tensor([2, 1, 3.5])  # a tie for p=inf
    check_second_order(ours, reference, (x1, x2, *rest))


def test_rows_that_are_left_out_pass_no_derivative(device):
    ours, reference, (x1, x2, bias, scale) = case("squared", device, batches=((2,), (2,), (2,)))
    bias[0, 4:] = bias[1] = -math.inf
    inputs, weights = (x1, x2, bias, scale), torch.randn_like(x1[..., 0])
    directions = [torch.randn_like(x) for x in inputs]

    def kept(x1, x2, bias, scale):
        return torch.stack([reference(x1[0], x2[0, :4], bias[0, :4], scale), 0 * x1[1, :, 0]])

    assert_matches(*(second_order(f, inputs, weights, directions) for f in (ours, kept)), torch.float64)
    tangent = torch.func.jvp(lambda x: logsumexp(x, x2[0, :0]), (x1,), (directions[0],))[1]
    assert tangent.shape == (2, 5) and not tangent.any()


def test_second_order_on_offset_data_with_a_large_scale(device):
    x1, x2 = (x + 1000 for x in points(device, 8, 9, 3))
    ours, reference, _ = case("squared", device)
    inputs, directions = (x1, x2, x2[:, 0] - 1000, x1.new_tensor(1e9)), [torch.randn_like(x) for x in (x1, x2)]
    tangents = (*directions, x2.new_ones(9), x1.new_tensor(1e9))
    expected = torch.func.jvp(reference, *in_float64((inputs, tangents)))
    assert_matches(torch.func.jvp(ours, inputs, tangents), expected, torch.float32)
