"""Checks of the arguments that only the public functions take. Every message names the bad value."""

import numbers
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import is_tensor_like

from .. import _checks

DEFAULT_MODE = "use_mm_for_euclid_dist_if_necessary"
NO_MM = "donot_use_mm_for_euclid_dist"
_MODE_ALLOWS_MM = {DEFAULT_MODE: True, "use_mm_for_euclid_dist": True, NO_MM: False}


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a Tensor, but is of type {type(value).__name__}")
    _checks.check_dense((value,))


def check_tensors(x1: object, x2: object, **optional: object) -> None:
    check_tensor("x1", x1)
    check_tensor("x2", x2)
    for name, value in optional.items():
        if value is not None:
            check_tensor(name, value)


def stand_ins(*args: Any) -> list[Any]:
    """The arguments that take the place of tensors without being any, as the proxies of torch.fx do."""
    return [arg for arg in args if not isinstance(arg, Tensor) and is_tensor_like(arg)]


def allows_mm(compute_mode: str) -> bool:
    if not isinstance(compute_mode, str) or compute_mode not in _MODE_ALLOWS_MM:
        raise ValueError(f"compute_mode must be one of {', '.join(_MODE_ALLOWS_MM)}, but is {compute_mode!r}")
    return _MODE_ALLOWS_MM[compute_mode]


def real_number(name: str, value: Any) -> float:
    """A float, from an int, a float, a numpy scalar or a 0-d tensor."""
    if isinstance(value, (float, int, numbers.Real)):
        return float(value)
    if not isinstance(value, Tensor) or value.dim() != 0 or value.is_complex():
        raise TypeError(f"{name} must be a real number, but is {value!r}")
    if value.requires_grad or forward_ad.unpack_dual(value).tangent is not None:
        raise TypeError(f"{name} has no derivative, so it must not need one, but is {value!r}. Pass {name}.detach().")
    return float(value)


def exponent(p: Any) -> float:
    return real_number("p", p)


def count(name: str, value: Any) -> Any:
    """An int, or the symbolic one that the value is."""
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt, numbers.Integral)):
        raise TypeError(f"{name} must be an integer, but is {value!r}")
    if value < 0:
        raise ValueError(f"{name} must not be negative, but is {value}")
    number = value if isinstance(value, (int, torch.SymInt)) else int(value)
    if isinstance(number, int) and number >= 2**63:
        raise RuntimeError(f"{name} is too large to index: {value}")
    return number
