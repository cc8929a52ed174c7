"""patch(): routes torch's own distance functions here."""

import threading
from typing import Any

import torch

from .pairwise import cdist, pdist
from .scopes import Scope

_ROUTES = ((torch, "cdist", cdist), (torch, "pdist", pdist), (torch.nn.functional, "pdist", pdist))

# A finaliser may leave a generator's `with` block while this thread holds the lock.
_lock = threading.RLock()
_in_force: set["_Patch"] = set()
_displaced: list[Any] = []


class _Patch(Scope):
    """What `patch` returns. torch's functions are back when the last one in force ends, in whatever order."""

    def __init__(self) -> None:
        self._is_pending, self._blocks = True, 0
        self._update()

    def _update(self) -> None:
        with _lock:
            was_patched = bool(_in_force)
            (_in_force.add if self._is_pending or self._blocks else _in_force.discard)(self)
            if _in_force and not was_patched:
                _displaced[:] = [getattr(module, name) for module, name, _ in _ROUTES]
            if bool(_in_force) != was_patched:
                for (module, name, ours), theirs in zip(_ROUTES, _displaced, strict=True):
                    setattr(module, name, ours if _in_force else theirs)

    def undo(self) -> None:
        """Ends this patch. A second call does nothing."""
        with _lock:
            self._blocks = 0
            self._withdraw()

    def _withdraw(self) -> None:
        self._is_pending = False
        self._update()

    def __enter__(self) -> "_Patch":
        with _lock:
            self._blocks += 1
            self._withdraw()
        return self

    def __exit__(self, *exception: object) -> None:
        with _lock:
            self._blocks = max(0, self._blocks - 1)
            self._withdraw()


def patch() -> _Patch:
    """Routes `torch.cdist`, `torch.pdist` and `torch.nn.functional.pdist` here, at once and for the whole process.

    Leaving a `with` block undoes it, and so does `.undo()` on the result. As a decorator it holds only during each
    call. Patches nest.

    It cannot reach code that writes the distance formula by hand, or a name that was bound earlier, as by
    `from torch import cdist`. If it was reached, torch.profiler shows an op that starts with "torch_cdist_safe::".
    """
    return _Patch()
