"""The process-wide limits on launch time and workspace."""

import numbers
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .._native import DEFAULT_LIMITS, C, Limits
from .scopes import Scope

__all__ = ["Limits", "limits"]

_MAX_BYTES = 2**62


@dataclass(eq=False)
class _Layer:
    """The values of one call, which override those of earlier calls."""

    values: dict[str, Any]
    owner: Callable[[], "_Setting | None"]
    is_entered: bool


# A finaliser may leave a generator's `with` block while this thread holds the lock.
_lock = threading.RLock()
_layers: list[_Layer] = []


def _put_in_force() -> Limits:
    new = DEFAULT_LIMITS._replace(**{name: value for layer in _layers for name, value in layer.values.items()})
    C.set_limits(*new)
    return new


def _merge_permanent_layers() -> None:
    """A setting that nothing refers to can never be entered, so a loop of plain calls need not pile up layers."""
    earlier = None
    for layer in list(_layers):
        if layer.is_entered or layer.owner() is not None:
            earlier = None
        elif earlier is None:
            earlier = layer
        else:
            earlier.values = earlier.values | layer.values
            _layers.remove(layer)


class _Setting(Scope):
    """What `limits` returns. Its attributes are the limits that the call left in force."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values
        with _lock:
            _merge_permanent_layers()
            if values:
                _layers.append(_Layer(values, weakref.ref(self), is_entered=False))
            self.launch_ms, self.workspace_bytes = _put_in_force()

    def _withdraw(self) -> None:
        with _lock:
            _layers[:] = [layer for layer in _layers if layer.is_entered or layer.owner() is not self]
            _put_in_force()

    def __enter__(self) -> "_Setting":
        with _lock:
            _layers.append(_Layer(self._values, lambda: self, is_entered=True))
            self._withdraw()
        return self

    def __exit__(self, *exception: object) -> None:
        """Also ends the plain calls that were made inside the block."""
        with _lock:
            own = [place for place, layer in enumerate(_layers) if layer.is_entered and layer.owner() is self]
            if not own:
                return self._withdraw()
            end = own[-1] + 1
            while end < len(_layers) and not _layers[end].is_entered:
                end += 1
            del _layers[own[-1] : end]
            _put_in_force()

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The first release stored only the limits.
        self.launch_ms, self.workspace_bytes = state["launch_ms"], state["workspace_bytes"]
        self._values = state.get("_values", {name: state[name] for name in Limits._fields})

    def __repr__(self) -> str:
        return f"limits(launch_ms={self.launch_ms}, workspace_bytes={self.workspace_bytes})"


def _checked(name: str, value: float, minimum: float) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, but is {value!r}")
    if not value >= minimum:
        raise ValueError(f"{name} must be at least {minimum}, but is {value}")
    return value


def limits(*, launch_ms: float | None = None, workspace_bytes: int | None = None) -> _Setting:
    """Sets the limits for the whole process, at once.

    In a `with`, or as a decorator, they hold only for that block or call. Blocks may end in any order and thread.
    Backward obeys the limits in force when it runs. The result has both values as attributes.

    Args:
        launch_ms: the longest that one GPU kernel may run. It is at least 1, and 100 by default. None keeps it.
        workspace_bytes: the most scratch memory that one call may take. It is at least 1 MiB, and 256 MiB by default.
            None keeps it.
    """
    values: dict[str, Any] = {}
    if launch_ms is not None:
        values["launch_ms"] = float(_checked("launch_ms", launch_ms, C.min_launch_ms))
    if workspace_bytes is not None:
        wanted = _checked("workspace_bytes", workspace_bytes, C.min_workspace_bytes)
        values["workspace_bytes"] = int(min(wanted, _MAX_BYTES))
    return _Setting(values)
