"""The public pdist."""

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from . import _checks, _fallback, _ops, _registration
from ._native import widened


def pdist(input: Tensor, p: float = 2.0) -> Tensor:
    """The p-norm distance between each two rows of the input: a drop-in for `torch.pdist` that also takes batches.

    Args:
        input: shape (..., N, D); float16, bfloat16, float32 or float64.
        p: from 0 to inf.

    Returns:
        A contiguous tensor of shape (..., N * (N - 1) / 2): the pairs i < j of `cdist(input, input)`, row by row.
    """
    # A tracer must record the op, not this function.
    if has_torch_function_unary(input) and not torch.compiler.is_compiling():
        return handle_torch_function(pdist, (input,), input, p)
    _checks.check_tensor("input", input)
    p = _checks.exponent(p)
    _checks.check_metric(p, squared=False)
    device_type = "cuda" if input.is_cuda else "cpu" if input.is_cpu else input.device.type
    if device_type not in _checks.DEVICES_WITH_KERNELS or _registration.is_exporting_onnx():
        _checks.check_rank(input.shape)
        return _fallback.pdist(input, p)
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        input = widened(input)
    return _ops.pdist(input, p)
