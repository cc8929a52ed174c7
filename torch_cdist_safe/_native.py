"""Loads the compiled module, which needs torch's libraries to be loaded first, and passes the limits to it."""

import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

try:
    C: Any = importlib.import_module("._C", __package__)
except ModuleNotFoundError as error:
    _package = Path(__file__).parent
    raise ImportError(
        f"torch_cdist_safe in {_package} has no compiled module for this Python. If that is a source checkout, it "
        f"hides any installed copy: run `pip install -e .` in {_package.parent}, or start Python from another folder."
    ) from error

HALF_TYPES = (torch.float16, torch.bfloat16)
NORM, COSINE, FRACTION, PRODUCT = range(4)  # the forms of csrc/core/forms.h
OPS = torch.ops.torch_cdist_safe
UNTRACED_OPS = torch.ops._torch_cdist_safe_native


class Limits(NamedTuple):
    launch_ms: float
    workspace_bytes: int


DEFAULT_LIMITS = Limits(launch_ms=100.0, workspace_bytes=256 * 2**20)
C.set_limits(*DEFAULT_LIMITS)


def limits_in_force() -> Limits:
    return Limits(*C.get_limits())


def allocate(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """From the allocator of the native ops, which raises torch.OutOfMemoryError on the CPU too."""
    return UNTRACED_OPS.allocate(like.detach(), shape, dtype or like.dtype)


def computing_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALF_TYPES else dtype


def widened(x: Tensor) -> Tensor:
    """x in the computing type, differentiably."""
    return x.float() if x.dtype in HALF_TYPES else x


def origins(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Zeros in the shape of x, which take the memory of one row."""
    return x.new_zeros(x.shape[-1], dtype=dtype).expand(x.shape)


def distinct_part(x: Tensor) -> Tensor:
    """The rows that x does not merely repeat by a stride of 0."""
    return x[tuple(slice(1 if stride == 0 else None) for stride in x.stride()[:-1])]


def gradient_reads_distances(p: float, squared: bool) -> bool:
    return p not in (0, 1) and not squared
