"""Checks of the arguments that only the public functions take. Every message names the bad value."""

import numbers
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import _checks

DEFAULT_MODE = "use_mm_for_euclid_dist_if_necessary"
NO_MM = "donot_use_mm_for_euclid_dist"
_MODE_ALLOWS_MM = {DEFAULT_MODE: True, "use_mm_for_euclid_dist": True, NO_MM: False}


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a Tensor, but is of type {type(value).__name__}")
    _checks.check_dense((value,))


def allows_mm(compute_mode: str) -> bool:
    if not isinstance(compute_mode, str) or compute_mode not in _MODE_ALLOWS_MM:
        raise ValueError(f"compute_mode must be one of {', '.join(_MODE_ALLOWS_MM)}, but is {compute_mode!r}")
    return _MODE_ALLOWS_MM[compute_mode]


def exponent(p: Any) -> float:
    """p as a float, from an int, a float, a numpy scalar or a 0-d tensor."""
    if isinstance(p, (float, int, numbers.Real)):
        return float(p)
    if not isinstance(p, Tensor) or p.dim() != 0 or p.is_complex():
        raise TypeError(f"p must be a real number, but is {p!r}")
    if p.requires_grad or forward_ad.unpack_dual(p).tangent is not None:
        raise TypeError(f"p has no derivative, so it must not need one, but is {p!r}. Pass p.detach().")
    return float(p)


def neighbour_count(k: Any) -> Any:
    """k as an int, or as the symbolic one that it is."""
    if isinstance(k, bool) or not isinstance(k, (int, torch.SymInt, numbers.Integral)):
        raise TypeError(f"k must be an integer, but is {k!r}")
    if k < 0:
        raise ValueError(f"k must not be negative, but is {k}")
    count = k if isinstance(k, (int, torch.SymInt)) else int(k)
    if isinstance(count, int) and count >= 2**63:
        raise RuntimeError(f"k is too large to index: {k}")
    return count
