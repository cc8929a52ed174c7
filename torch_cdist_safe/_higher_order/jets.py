"""Hyper-dual numbers: a tensor, with its mixed derivatives along several directions.

A formula that is evaluated on these gives its own derivatives. The kernel of an op needs that, since it runs below
autograd.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Jet:
    # Bit n of a key stands for the derivative along direction n. So key 0 is the value. A missing part is zero.
    parts: dict[int, Tensor]

    @staticmethod
    def _collected(parts: Iterable[tuple[int, Tensor]]) -> "Jet":
        sums: dict[int, Tensor] = {}
        for key, part in parts:
            sums[key] = sums[key] + part if key in sums else part
        return Jet(sums)

    @property
    def value(self) -> Tensor:
        return self.parts[0]

    def with_value(self, value: Tensor) -> "Jet":
        return Jet({**self.parts, 0: value})

    def map(self, linear: Callable[[Tensor], Tensor]) -> "Jet":
        return Jet({key: linear(part) for key, part in self.parts.items()})

    def __add__(self, other: "Jet") -> "Jet":
        return Jet._collected((*self.parts.items(), *other.parts.items()))

    def __sub__(self, other: "Jet") -> "Jet":
        return self + other * -1

    def __mul__(self, other: "Jet | Tensor | float") -> "Jet":
        if not isinstance(other, Jet):
            return self.map(lambda part: part * other)
        pairs = ((a, b) for a in self.parts for b in other.parts if not a & b)
        return Jet._collected((a | b, self.parts[a] * other.parts[b]) for a, b in pairs)

    def compose(self, derivative: Callable[[int], Tensor]) -> "Jet":
        """f(self), where derivative(n) is the n-th derivative of f at the value. This is its Taylor series."""
        change = Jet({key: part for key, part in self.parts.items() if key})
        result, term, order = Jet({0: derivative(0)}), change, 1
        while term.parts:
            result += term * derivative(order)
            order += 1
            term = term * change * (1 / order)
        return result

    def pow(self, power: float) -> "Jet":
        return self.compose(lambda n: self.value.pow(power - n).mul_(falling_factorial(power, n)))

    def exp(self) -> "Jet":
        value = self.value.exp()
        return self.compose(lambda n: value)

    def log(self) -> "Jet":
        return self.compose(lambda n: self.value.pow(-n).mul_(falling_factorial(-1, n - 1)) if n else self.value.log())


def falling_factorial(power: float, order: int) -> float:
    """The factor that the power rule gives a derivative of this order."""
    return math.prod(power - n for n in range(order))
