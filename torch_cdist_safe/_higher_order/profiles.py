"""The functions of a pair that the reductions sum, with their derivatives of every order."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .jets import Jet, falling_factorial

# These are the numbers of csrc/core/reduction.h, which saved programs store. The last is the term of logsumexp.
RBF, MATERN12, MATERN32, MATERN52, EXPONENTIAL = range(5)

# A Matern kernel is a polynomial in r times exp(-r), where r^2 = factor * s^2.
MATERN = {MATERN12: (1, (1,)), MATERN32: (3, (1, 1)), MATERN52: (5, (1, 1, 1 / 3))}
MAX_RADIUS = 1024  # exp(-r) is 0 from here on, and the polynomial has not overflowed yet


def _matern_derivative(profile: int, squares: Tensor, order: int) -> Tensor:
    """The derivative by s^2. A singular one is 0 at equal rows, which is the limit of its term where that has one."""
    factor, polynomial = MATERN[profile]
    coefficients: dict[int, float] = dict(enumerate(polynomial))
    for _ in range(order):
        # d / d(s^2) = factor / (2 r) d / dr
        powers = range(min(coefficients) - 2, max(coefficients))
        changes = {n: (n + 2) * coefficients.get(n + 2, 0) - coefficients.get(n + 1, 0) for n in powers}
        coefficients = {n: change * factor / 2 for n, change in changes.items() if not math.isclose(1 + change, 1)}
    r = (squares * factor).sqrt_().clamp_(max=MAX_RADIUS)
    result = functools.reduce(Tensor.add_, (r.pow(n).mul_(c) for n, c in coefficients.items())).mul_(r.neg().exp_())
    return result.masked_fill_(r == 0, 0) if min(coefficients) < 0 else result


def kernel_derivative(profile: int, squares: Jet, order: int) -> Jet:
    """The derivative of this order of a kernel by s^2."""
    if profile == RBF:
        return (squares * -0.5).exp() * (-0.5) ** order
    return squares.compose(lambda n: _matern_derivative(profile, squares.value, order + n))


def _signed_power(u: Jet, power: float, is_odd: bool) -> Jet:
    """|u|^power, times sign(u) if it is odd. As in terms.py, a derivative is 0 at u = 0 unless it is constant."""

    def derivative(order: int) -> Tensor:
        factor, has_sign = falling_factorial(power, order), is_odd != (order % 2 == 1)
        if factor == 0 or (power == order and not has_sign):
            return torch.full_like(u.value, factor)
        sizes = u.value.abs().pow_(power - order)
        return (sizes.copysign_(u.value) if has_sign else sizes).mul_(factor).masked_fill_(u.value == 0, 0)

    return u.compose(derivative)


def feature_sum(terms: Callable[[slice], Jet], cuts: Sequence[slice]) -> Jet:
    """Terms have the shape (..., features, rows, columns), and come a slice of the features at a time."""
    total = Jet({})
    for cut in cuts:
        total += terms(cut).map(lambda part: part.sum(-3, keepdim=True))
    return total


def norm(
    differences: Callable[[slice], Jet], cuts: Sequence[slice], p: float, squared: bool
) -> tuple[Jet, Callable[[slice], Jet]]:
    """The distances, and a function that gives their derivatives by a slice of the differences."""
    if squared:
        return feature_sum(lambda cut: (t := differences(cut)) * t, cuts), lambda cut: differences(cut) * 2
    if p == 0:
        return feature_sum(lambda cut: Jet({0: differences(cut).value.sign().abs_()}), cuts), lambda cut: Jet({})

    sizes = (differences(cut).value.abs() for cut in cuts)
    largest = functools.reduce(torch.maximum, (x.amax(-3, keepdim=True) for x in sizes))
    if p == math.inf:

        def signs(cut: slice) -> Jet:
            t = differences(cut).value
            return Jet({0: t.sign() * (t.abs() == largest)})

        return feature_sum(lambda cut: signs(cut) * differences(cut), cuts).with_value(largest), signs

    # Dividing by the largest difference keeps the powers in range.
    equal = largest == 0
    divisors = largest.masked_fill(equal, 1)

    def powers(cut: slice, power: float, is_odd: bool) -> Jet:
        return _signed_power(differences(cut).map(lambda part: part / divisors), power, is_odd)

    sums = feature_sum(lambda cut: powers(cut, p, is_odd=False), cuts)
    sums = sums.with_value(sums.value.masked_fill(equal, 1))
    factors = sums.pow(1 / p - 1) * ~equal
    return sums.pow(1 / p) * largest, lambda cut: powers(cut, p - 1, is_odd=True) * factors
