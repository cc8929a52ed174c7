"""kernel_matmul and logsumexp by the direct formula in float64, with the bounds that their results must keep."""

import math

import torch

from support import formula, oracle
from support.checks import described
from torch_cdist_safe import kernel_matmul, logsumexp

KERNELS = {
    "rbf": lambda s: torch.exp(-s * s / 2),
    "matern12": lambda s: torch.exp(-s),
    "matern32": lambda s: (1 + 3**0.5 * s) * torch.exp(-(3**0.5) * s),
    "matern52": lambda s: (1 + 5**0.5 * s + 5 / 3 * s * s) * torch.exp(-(5**0.5) * s),
}
# -K'(s), and a bound on how much a relative error in s grows in K and in that.
_SLOPES = {
    "rbf": (lambda s: s * torch.exp(-s * s / 2), lambda s: s * s),
    "matern12": (lambda s: torch.exp(-s), lambda s: s),
    "matern32": (lambda s: 3 * s * torch.exp(-(3**0.5) * s), lambda s: 3**0.5 * s),
    "matern52": (lambda s: 5 / 3 * s * (1 + 5**0.5 * s) * torch.exp(-(5**0.5) * s), lambda s: 5**0.5 * s),
}


def kernel_call(x1, x2, v, lengthscale, kernel="rbf"):
    return kernel_matmul(x1, x2, v, kernel, lengthscale=lengthscale)


def logsumexp_call(x1, x2, bias, scale, p=2.0, squared=True):
    return logsumexp(x1, x2, bias, p, scale=scale, squared=squared)


def kernel_formula(x1, x2, v, lengthscale, kernel="rbf"):
    """Differentiable to any order, away from equal rows."""
    return KERNELS[kernel](formula.cdist(x1 / lengthscale, x2 / lengthscale)) @ v


def logsumexp_formula(x1, x2, bias, scale, p=2.0, squared=True):
    return (bias.unsqueeze(-2) - scale * formula.cdist(x1, x2, p, squared=squared)).logsumexp(-1)


def both_passes(function, inputs, grad_output=None):
    """Returns the result, grad_output (random unless given) and the gradient of each input."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    result = function(*leaves)
    grad_output = torch.randn_like(result) if grad_output is None else grad_output
    return result.detach(), grad_output, torch.autograd.grad(result, leaves, grad_output)


def _tolerance(dtype):
    return 1e-12 if dtype == torch.float64 else 1e-5


def _lengths(terms):
    return oracle._norm(terms, 2) if terms.numel() else terms.sum(-1, keepdim=True)


def _underflows(terms, dtype):
    """A kernel's value or a softmax share may count as 0 if it is below the range of the computing type."""
    return terms < torch.finfo(torch.promote_types(dtype, torch.float32)).smallest_normal


def _assert_sum(name, actual, like, terms, errors, shape):
    """The terms and their allowed errors are summed down to `shape`. Half types add a unit in the last place."""
    assert actual.dtype == like.dtype, name
    terms, errors = (x.sum_to_size(shape).reshape(actual.shape) for x in torch.broadcast_tensors(terms, errors))
    if actual.dtype.itemsize == 2:
        errors = errors + torch.finfo(actual.dtype).eps * terms.abs()
    oracle._assert_within(actual, terms, errors, f"{name}, {actual.dtype}")


def _assert_point_gradients(gradients, x1, x2, terms, errors):
    """Terms are (..., M, N, D), and count for x1. Each row is judged by the lengths of its terms."""
    errors = errors * _lengths(terms)
    _assert_sum("gradient of x1", gradients[0], x1, terms, errors, x1.unsqueeze(-2).shape)
    _assert_sum("gradient of x2", gradients[1], x2, -terms, errors, x2.unsqueeze(-3).shape)


def assert_kernel_matmul(found, inputs, kernel):
    """`found` is what both_passes gave for the inputs x1, x2, v and lengthscale."""
    (result, grad_output, gradients), (x1, x2, v, lengthscale) = found, inputs
    tolerance, width = _tolerance(x1.dtype), lengthscale.double()
    t = (x1.double().unsqueeze(-2) - x2.double().unsqueeze(-3)) / width
    s = t.norm(dim=-1, keepdim=True)
    slope, growth = (function(s) for function in _SLOPES[kernel])
    matrix = KERNELS[kernel](s)
    errors = tolerance * (1 + growth) + _underflows(matrix, x1.dtype)
    columns, weights = v.double().unsqueeze(-3), grad_output.double().unsqueeze(-2)
    terms = matrix * columns
    _assert_sum("product", result, x1, terms, errors * terms.abs(), result.unsqueeze(-2).shape)
    terms = matrix * weights
    _assert_sum("gradient of v", gradients[2], v, terms, errors * terms.abs(), columns.shape)

    # A pair's weight is itself a sum, over the columns of v.
    products = weights * columns
    dots, sizes = products.sum(-1, keepdim=True), products.abs().sum(-1, keepdim=True)
    terms = (slope / s).masked_fill(s == 0, 0) * t / width
    lengths = errors * sizes * _lengths(terms)
    _assert_sum("gradient of x1", gradients[0], x1, -dots * terms, lengths, x1.unsqueeze(-2).shape)
    _assert_sum("gradient of x2", gradients[1], x2, dots * terms, lengths, x2.unsqueeze(-3).shape)
    terms = terms * t
    _assert_sum("gradient of lengthscale", gradients[3], lengthscale, dots * terms, errors * sizes * terms, width.shape)


def check_kernel_matmul(x1, x2, v, lengthscale, kernel="rbf", grad_output=None):
    if not isinstance(lengthscale, torch.Tensor):
        lengthscale = torch.tensor(lengthscale, dtype=torch.promote_types(x1.dtype, torch.float32), device=x1.device)
    inputs = x1, x2, v, lengthscale
    with described(f"{kernel}, shapes {[tuple(x.shape) for x in inputs]}"):
        found = both_passes(lambda *x: kernel_call(*x, kernel), inputs, grad_output)
        assert found[0].is_contiguous()
        assert_kernel_matmul(found, inputs, kernel)
    return found


def assert_logsumexp(found, inputs, p, squared):
    """`found` is what both_passes gave for the inputs x1, x2, bias and scale."""
    (result, grad_output, gradients), (x1, x2, bias, scale) = found, inputs
    tolerance = _tolerance(x1.dtype)
    rounding = torch.finfo(torch.promote_types(x1.dtype, torch.float32)).eps / 2
    distances = oracle.distances(x1, x2, p, squared=squared)
    costs = scale.double() * distances
    exponents = bias.double().unsqueeze(-2) - costs
    expected = exponents.logsumexp(-1, keepdim=True)
    shares = (exponents - expected).exp().masked_fill(exponents == -math.inf, 0)
    shifts = (tolerance / min(p or 1, 1) * costs + 2 * rounding * exponents.abs()).masked_fill(shares == 0, 0)
    allowed = tolerance + (shares * shifts).sum(-1, keepdim=True)
    _assert_sum("logsumexp", result, x1, expected, allowed, expected.shape)

    weights = (shares * grad_output.double().unsqueeze(-1)).masked_fill(shares == 0, 0)
    errors = shifts + allowed + _underflows(shares, x1.dtype)
    _assert_sum("gradient of bias", gradients[2], bias, weights, errors * weights.abs(), bias.unsqueeze(-2).shape)
    terms = -weights * distances
    _assert_sum("gradient of scale", gradients[3], scale, terms, (errors + tolerance) * terms.abs(), ())
    dtype = torch.float32 if p == math.inf and x1.dtype != torch.float64 else torch.float64
    t = (x1.to(dtype).unsqueeze(-2) - x2.to(dtype).unsqueeze(-3)).double()
    terms = -scale.double() * weights.unsqueeze(-1) * (oracle._slopes(t, p, squared) if t.numel() else t)
    growth = p if 2 < p < math.inf else 1 / p if 0 < p < 1 else 1
    _assert_point_gradients(gradients, x1, x2, terms, errors.unsqueeze(-1) + tolerance * (growth - 1))


def check_logsumexp(x1, x2, bias, scale, p=2.0, squared=None, grad_output=None):
    scale = torch.tensor(scale, dtype=torch.promote_types(x1.dtype, torch.float32), device=x1.device)
    inputs = x1, x2, bias, scale
    with described(f"p={p}, squared={squared}, shapes {[tuple(x.shape) for x in inputs]}"):
        found = both_passes(lambda *x: logsumexp_call(*x, p, squared), inputs, grad_output)
        assert found[0].is_contiguous()
        assert_logsumexp(found, inputs, p, p == 2 if squared is None else squared)
    return found
