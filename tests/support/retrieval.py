"""References for the cosine distance and the inner product, and what a search by them must satisfy."""

import math

import torch

from support.neighbours import candidates, spread


def _divided(x, count):
    """On a GPU, torch divides by a number and takes a mean by multiplying with a rounded reciprocal."""
    return x / x.new_full((), count)


def directions(x, centres=False):
    """Unit rows in float64, and which rows are zero. It is differentiable."""
    x = x.double()
    largest = x.detach().abs().amax(-1, keepdim=True) if x.shape[-1] else x.new_zeros(*x.shape[:-1], 1)
    for half in (torch.frexp(largest).exponent // 2,) * 2:
        x = x * torch.pow(2.0, -half.cpu().double()).to(x.device)  # exact only on the CPU
    for _ in range(3 * centres):
        x = x - _divided(x.sum(-1, keepdim=True), x.shape[-1])
    is_zero = (x == 0).all(-1, keepdim=True)
    return x / x.square().sum(-1, keepdim=True).masked_fill(is_zero, 1).sqrt(), is_zero


def cosine_distances(x1, x2, centres=False):
    (a, zero1), (b, zero2) = directions(x1, centres), directions(x2, centres)
    halves = (a.unsqueeze(-2) - b.unsqueeze(-3)).square().sum(-1) / 2
    return halves.masked_fill((zero1 | zero2.mT) & ~halves.isnan(), 1)


def reference(x1, x2, metric):
    """The float64 matrix, and the error that each entry may have before it is rounded to a half type."""
    is_double = x1.dtype == torch.float64
    if metric == "inner_product":
        a, b = x1.double(), x2.double()
        return a @ b.mT, (1e-12 if is_double else 1e-5) * (a.abs() @ b.abs().mT).detach()
    if metric == "hamming":
        fractions = _divided((x1.unsqueeze(-2) != x2.unsqueeze(-3)).double().sum(-1), max(x1.shape[-1], 1))
        return fractions, (2**-53 if is_double else 2**-24) * fractions
    d = cosine_distances(x1, x2, metric == "correlation")
    relative, rooted, floor = (2e-12, 2e-15, 1e-29) if is_double else (2e-5, 4e-7, 1e-13)
    return d, (relative * d + rooted * d.sqrt() + floor).detach()


def assert_values(actual, expected, allowed):
    expected = expected.detach()
    if actual.dtype.itemsize == 2:
        info = torch.finfo(actual.dtype)
        allowed = allowed + info.eps * expected.abs() + info.smallest_normal
    assert actual.shape == expected.shape
    assert torch.equal(actual.isnan(), expected.isnan())
    wrong = ((actual.double() - expected).abs() > allowed) & ~expected.isnan()
    assert not wrong.any(), f"{actual[wrong][:3].tolist()} are not {expected[wrong][:3].tolist()}"


def allowed_pairs(x1, x2, labels1=None, labels2=None, **choice):
    allowed = candidates(x1, x2, **choice)
    return allowed if labels1 is None else allowed & (labels1.unsqueeze(-1) != labels2.unsqueeze(-2))


def assert_best(found, x1, x2, k, metric, **choice):
    """`found` is knn(x1, x2, k, metric=metric, **choice). NaN may be only in the padding."""
    values, indices = (tensor.detach() for tensor in found)
    allowed, sign = allowed_pairs(x1, x2, **choice), -1 if metric == "inner_product" else 1
    filled = torch.arange(k, device=x1.device) < allowed.sum(-1, keepdim=True)
    assert values.shape == indices.shape == filled.shape and values.dtype == x1.dtype
    assert (indices[~filled] == -1).all() and (values[~filled] == sign * math.inf).all()
    if not filled.any():
        return
    safe, taken = indices.clamp(min=0), spread(filled, indices, x2.shape[-2])
    assert (indices[filled] >= 0).all() and allowed.gather(-1, safe)[filled].all() and taken.sum() == filled.sum()
    expected, error = (matrix.detach().expand(allowed.shape) for matrix in reference(x1, x2, metric))
    assert_values(values[filled], expected.gather(-1, safe)[filled], error.gather(-1, safe)[filled])
    assert not (sign * values[..., :-1] > sign * values[..., 1:]).any(), "the values are not sorted"
    worst = (sign * expected - error).masked_fill(~taken, -math.inf).amax(-1, keepdim=True)
    assert not (allowed & ~taken & (sign * expected + error < worst)).any(), "a better row was omitted"
