"""The registered ops. Saved torch.export programs store these schemas: never change one."""

from typing import Any

from torch import Tensor

from . import _checks, _kernels, _registration, _rules, _vmap
from ._native import HALF_TYPES, widened


def _fake_cdist(x1: Tensor, x2: Tensor, p: float, allow_mm: bool, squared: bool) -> Tensor:
    _checks.check_metric(p, squared)
    return x1.new_empty(_checks.distance_shape(x1, x2))


def _fake_pdist(x: Tensor, p: float) -> Tensor:
    _checks.check_metric(p, squared=False)
    return x.new_empty(_checks.condensed_shape(x))


def _fake_push(x1: Tensor, x2: Tensor | None, *rest: Any) -> Tensor:
    return x1.new_empty(_checks.pair_shape(x1, x2))


def _fake_pull(weights: Tensor, x1: Tensor, x2: Any, *rest: Any) -> tuple[Tensor, Tensor]:
    need1, need2 = rest[4:6]
    return x1.new_empty(x1.shape if need1 else 0), x1.new_empty(x2.shape if need2 else 0)


cdist = _registration.define(
    "cdist",
    "(Tensor x1, Tensor x2, float p=2.0, bool allow_mm=True, bool squared=False) -> Tensor",
    _kernels.cdist,
    _fake_cdist,
    _rules.Cdist,
    _vmap.cdist,
)

# Half-precision inputs, and a float32 result.
cdist_widened = _registration.define(
    "_cdist_widened",
    "(Tensor x1, Tensor x2, float p, bool allow_mm, bool squared) -> Tensor",
    _kernels.cdist_widened,
    lambda *args: widened(_fake_cdist(*args)),
    _rules.Cdist,
    _vmap.cdist,
)

# A gradient that is not needed comes back empty.
cdist_backward = _registration.define(
    "_cdist_backward",
    "(Tensor upstream, Tensor x1, Tensor x2, Tensor? distances, float p, bool allow_mm, bool squared, bool need1, "
    "bool need2) -> (Tensor, Tensor)",
    _kernels.cdist_backward,
    _fake_pull,
    _rules.Pull,
    _vmap.pull,
)

pdist = _registration.define(
    "_pdist", "(Tensor x, float p) -> Tensor", _kernels.pdist, _fake_pdist, _rules.Pdist, _vmap.pdist
)

# _terms.py says what these two compute.
push = _registration.define(
    "_push",
    "(Tensor x1, Tensor? x2, Tensor? distances, Tensor along1, Tensor? along2, float p, bool allow_mm, bool squared) "
    "-> Tensor",
    _kernels.push,
    _fake_push,
    _rules.Push,
    _vmap.push,
)

pull = _registration.define(
    "_pull",
    "(Tensor weights, Tensor x1, Tensor? x2, Tensor? distances, float p, bool allow_mm, bool squared, bool need1, "
    "bool need2, Tensor? along1, Tensor? along2) -> (Tensor, Tensor)",
    _kernels.pull,
    _fake_pull,
    _rules.Pull,
    _vmap.pull,
)


def autocast_cdist(x1: Tensor, x2: Tensor, p: float = 2.0, allow_mm: bool = True, squared: bool = False) -> Tensor:
    """cdist in float32 for half types. One view is cast once, so that the kernels see that the result is symmetric."""
    if x2 is x1:
        x1 = x2 = widened(x1)
    elif x1.dtype in HALF_TYPES and x1.dtype == x2.dtype and _registration.may_be_one_view(x1, x2):
        return cdist_widened(x1, x2, p, allow_mm, squared)
    return cdist(widened(x1), widened(x2), p, allow_mm, squared)


_registration.under_autocast("cdist", autocast_cdist)
