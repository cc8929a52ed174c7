"""Moves the inputs of cdist_chunks to the device that computes."""

import collections

import torch
from torch import Tensor

from .._higher_order.blocks import blocks
from .._ops.define import is_in_dual_level

_PIECE_BYTES = 8 * 2**20
_PIECES_IN_FLIGHT = 2


def _uploaded_in_pieces(x: Tensor, gpu: torch.device) -> Tensor:
    """Pins each piece with all of torch's threads while the previous one is copied. The driver would use one."""
    result = torch.empty(x.shape, dtype=x.dtype, device=gpu)
    stream = torch.cuda.current_stream(gpu)
    arrivals: collections.deque[torch.cuda.Event] = collections.deque()
    for block in blocks(x.shape, _PIECE_BYTES // x.element_size()):
        if len(arrivals) == _PIECES_IN_FLIGHT:
            arrivals.popleft().synchronize()
        piece = x[block]
        result[block].copy_(piece.new_empty(piece.shape, pin_memory=True).copy_(piece), non_blocking=True)
        arrivals.append(stream.record_event())
    return result


def moved(x: Tensor, device: torch.device | None) -> Tensor:
    if device is None:
        return x
    if not x.is_cpu or device.type != "cuda":
        return x.to(device)
    # The pieces are copied in place, which only an ordinary tensor outside all graphs allows.
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined]
    is_transformed = not is_traced and torch.func.debug_unwrap(x) is not x
    needs_derivatives = is_in_dual_level() or (x.requires_grad and torch.is_grad_enabled())
    is_plain = type(x) is Tensor and not (is_traced or is_transformed or needs_derivatives)
    if is_plain and x.nbytes > _PIECES_IN_FLIGHT * _PIECE_BYTES and not x.is_pinned():
        return _uploaded_in_pieces(x, device)
    return x.to(device, non_blocking=True)  # waiting for each copy would leave the GPU idle between blocks
