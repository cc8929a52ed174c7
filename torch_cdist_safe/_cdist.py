"""The public cdist."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_variadic

from . import _checks, _fallback, _ops, _registration

# For tensor types that wrap ordinary ones, such as DTensor. A rule takes cdist with its options bound, x1 and x2.
WRAPPER_RULES: dict[type, Callable[..., Tensor]] = {}


def cdist(
    x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = _checks.DEFAULT_MODE, *, squared: bool = False
) -> Tensor:
    """The p-norm distance between each row of x1 and each row of x2: a drop-in for `torch.cdist`.

    Args:
        x1: shape (..., M, D); float16, bfloat16, float32 or float64.
        x2: shape (..., N, D), with the dtype and device of x1. The batch dimensions broadcast.
        p: from 0 to inf.
        compute_mode: as in `torch.cdist`. Every mode keeps the same error bound.
            "donot_use_mm_for_euclid_dist" rules out the matrix-product kernels.
        squared: return squared distances, without ever taking a root. Needs p=2.

    Returns:
        A contiguous tensor of shape (..., M, N).
    """
    # A tracer must record the op, not this function.
    if has_torch_function_variadic(x1, x2) and not torch.compiler.is_compiling():
        return handle_torch_function(cdist, (x1, x2), x1, x2, p, compute_mode, squared=squared)
    if not (isinstance(x1, Tensor) and isinstance(x2, Tensor)):
        _checks.check_tensor("x1", x1)
        _checks.check_tensor("x2", x2)
    allow_mm = _checks.allows_mm(compute_mode)
    if type(p) is not float:
        p = _checks.exponent(p)
    _checks.check_metric(p, squared)
    for wrapper, rule in WRAPPER_RULES.items():
        if isinstance(x1, wrapper) or isinstance(x2, wrapper):
            return rule(functools.partial(cdist, p=p, compute_mode=compute_mode, squared=squared), x1, x2)
    device_type = "cuda" if x1.is_cuda else "cpu" if x1.is_cpu else x1.device.type
    if device_type not in _checks.DEVICES_WITH_KERNELS or _registration.is_exporting_onnx():
        return _fallback.cdist(x1, x2, p, compute_mode, squared)
    if _registration.any_autocast_is_on() and device_type != "meta" and torch.is_autocast_enabled(device_type):
        # torch.func.grad bypasses the op's own autocast rule.
        return _ops.autocast_cdist(x1, x2, p, allow_mm, bool(squared))
    return _ops.cdist(x1, x2, p, allow_mm, bool(squared))
