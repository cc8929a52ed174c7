"""Which devices can have kernels. A card that can, but that the build left out, raises in the native code."""

import functools
import inspect
import itertools
import traceback
import warnings

import torch

from .._ops.define import NAMESPACE, constant_in_graphs

_OLDEST_CAPABILITY = (7, 5)

# "cuda" joins at the first call, if all cards qualify. Asking at import would start CUDA, which breaks fork.
TYPES_WITH_KERNELS = {"cpu", "meta"}


def why_no_kernels(device: torch.device) -> str | None:
    """What there are no kernels for, or None if the device can have them."""
    if device.type in TYPES_WITH_KERNELS:
        return None
    if device.type != "cuda":
        return f"{device.type} devices"
    if torch.version.hip:
        return "ROCm"
    if not torch.cuda.is_available():
        return None  # the tensor is fake
    card = torch.cuda.get_device_properties(device)
    if (card.major, card.minor) < _OLDEST_CAPABILITY:
        return f"{card.name} (sm_{card.major}{card.minor}), which is older than sm_75"
    return None


@functools.cache
def _check_all_cards() -> None:
    cards = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if cards and not any(map(why_no_kernels, cards)):
        TYPES_WITH_KERNELS.add("cuda")


@functools.cache
def _warn_once(reason: str) -> None:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe()))
    own_frames = itertools.takewhile(lambda name: name.partition(".")[0] == NAMESPACE, modules)
    warnings.warn(
        f"torch_cdist_safe has no kernels for {reason}. torch's own ops do the work, without this package's bounds on "
        "error, time and memory.",
        stacklevel=len([*own_frames]) + 1,  # the caller of the public function
    )


@constant_in_graphs
def lacks_cdist_kernels(device: torch.device) -> bool:
    """Says whether the device has no kernels here, and warns the first time that it has none."""
    if device.type == "cuda":
        _check_all_cards()
    reason = why_no_kernels(device)
    if reason:
        _warn_once(reason)
    return reason is not None
