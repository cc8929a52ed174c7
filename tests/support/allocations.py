"""Stands in for torch's allocator behind every op of the package."""

import contextlib
import math

import torch

from torch_cdist_safe._native import C

NO_INDEX = -123456789


def poisoned(like, sizes, dtype):
    """An entry that is never written, or scratch that is read too early, then shows as NaN or as a bad index."""
    tensor = torch.empty(sizes, dtype=dtype, device=like.device)
    return tensor.fill_(math.nan if dtype.is_floating_point else 0xFF if dtype == torch.uint8 else NO_INDEX)


_allocators = [poisoned]
_library = torch.library.Library("cdist_tests", "DEF")
_library.define("allocate(Tensor like, int[] sizes, ScalarType dtype) -> Tensor")
_library.impl("allocate", lambda *args: _allocators[-1](*args), "CompositeExplicitAutograd")
_library.impl("allocate", torch.library.fallthrough_kernel, "Autograd")


@contextlib.contextmanager
def allocating_with(allocate):
    """`allocate(like, sizes, dtype)` makes each result and workspace. With None, torch does, as it does for users."""
    _allocators.append(allocate)
    C.set_allocation_hook("cdist_tests::allocate" if allocate else "")
    try:
        yield
    finally:
        _allocators.pop()
        C.set_allocation_hook("cdist_tests::allocate" if _allocators[-1] else "")


@contextlib.contextmanager
def recorded_allocations():
    """Yields the list of the sizes and dtype of each."""
    made = []
    with allocating_with(lambda like, *layout: made.append((tuple(layout[0]), layout[1])) or poisoned(like, *layout)):
        yield made
