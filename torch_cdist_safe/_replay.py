"""Repeats a call from its recording, where an earlier one had tensors that were laid out alike.

A training loop makes the same few calls over and over. Checking and planning each anew takes longer than a small one's
kernels, and the GPU waits for it.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _limits
from ._extension import C
from ._native import allocate

Kernel = Callable[..., Any]

_MOST_REMEMBERED = 512
_ORDINARY_TYPES = (Tensor, torch.nn.Parameter)


class _Replay(NamedTuple):
    run: Callable[[list[int], int], None]
    results: list[tuple[tuple[int, ...], torch.dtype | None]]  # None for the dtype of the first input
    workspace_bytes: int


# None for a call that needs more than native ops, such as a cast or a sort.
_replays: dict[tuple[Any, ...], _Replay | None] = {}


def forget() -> None:
    _replays.clear()


def _record(key: tuple[Any, ...], kernel: Kernel, addresses: list[int], *args: Any) -> Any:
    recording, limits = C.Recording(), key[0]
    found = recording.record(kernel, args)
    results = (found,) if isinstance(found, Tensor) else found
    replay = None
    if recording.bind(addresses, [result.data_ptr() for result in results]):
        layouts = [(tuple(result.shape), None if result.dtype == args[0].dtype else result.dtype) for result in results]
        replay = _Replay(recording.replay, layouts, recording.workspace_bytes)
    if len(_replays) >= _MOST_REMEMBERED:
        forget()
    if _limits.in_force() is limits:  # or else another thread has changed them meanwhile
        _replays[key] = replay
    return found


def _repeat(replay: _Replay, addresses: list[int], like: Tensor, *_: Any) -> Any:
    run, layouts, workspace_bytes = replay
    results = []
    for shape, dtype in layouts:
        results.append(allocate(like, shape, dtype))
        addresses.append(results[-1].data_ptr())
    workspace = allocate(like, (workspace_bytes,), torch.uint8) if workspace_bytes else None
    run(addresses, 0 if workspace is None else workspace.data_ptr())
    return results[0] if len(results) == 1 else tuple(results)


class Replayed:
    """Wraps a function of `tensor_count` tensors, of which all but the first may be None, and then hashable options.

    It must return one new contiguous tensor, or a tuple of several. Where native ops fill all of them straight from
    the inputs, it must do nothing else to them.
    """

    def __init__(self, tensor_count: int, kernel: Kernel) -> None:
        self._tensor_count, self._kernel = tensor_count, kernel

    def __call__(self, *args: Any) -> Any:
        return (self.ready_for(args) or self._kernel)(*args)

    def ready_for(self, args: tuple[Any, ...]) -> Kernel | None:
        """What to call, once, with these arguments. None unless each tensor is an ordinary one that holds its data."""
        facts = [_limits.in_force(), self, args[self._tensor_count :]]
        addresses = []
        try:
            for tensor in args[: self._tensor_count]:
                if tensor is None:
                    facts.append(None)
                    continue
                if type(tensor) not in _ORDINARY_TYPES or tensor.is_neg():
                    return None
                # Meta, zero, functional and freed tensors give their offset for an address.
                address, offset = tensor.data_ptr(), tensor.storage_offset()
                if not address or (offset and address == offset * tensor.element_size()):
                    return None
                addresses.append(address)
                # The index tells which tensors share their data.
                facts += tensor.shape, tensor.stride(), tensor.dtype, tensor.device, addresses.index(address)
        except RuntimeError:  # sparse, nested and batched tensors have no address, or no strides
            return None
        key = (*facts, args[0].is_cpu and torch.get_num_threads())
        if replay := _replays.get(key):
            return functools.partial(_repeat, replay, addresses)
        return self._kernel if key in _replays else functools.partial(_record, key, self._kernel, addresses)


def replayed(tensor_count: int) -> Callable[[Kernel], Replayed]:
    return functools.partial(Replayed, tensor_count)
