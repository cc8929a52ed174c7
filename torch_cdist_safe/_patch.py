"""patch(): routes torch's own distance functions here."""

import threading
from typing import Any

import torch

from ._cdist import cdist
from ._pdist import pdist

_ROUTES = ((torch, "cdist", cdist), (torch, "pdist", pdist), (torch.nn.functional, "pdist", pdist))

_lock = threading.Lock()
_in_force: set["_Patch"] = set()
_displaced: list[Any] = []


class _Patch:
    """One call of `patch`. torch's functions return when the last one in force is undone, in whatever order."""

    def __init__(self) -> None:
        with _lock:
            if not _in_force:
                _displaced[:] = [getattr(module, name) for module, name, _ in _ROUTES]
                for module, name, ours in _ROUTES:
                    setattr(module, name, ours)
            _in_force.add(self)

    def undo(self) -> None:
        """Ends this patch. A second call does nothing."""
        with _lock:
            if _in_force == {self}:
                for (module, name, _), theirs in zip(_ROUTES, _displaced, strict=True):
                    setattr(module, name, theirs)
            _in_force.discard(self)

    def __enter__(self) -> "_Patch":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def patch() -> _Patch:
    """Routes `torch.cdist`, `torch.pdist` and `torch.nn.functional.pdist` here, at once and for the whole process.

    Leaving a `with` block undoes it, and so does `.undo()` on the result. Patches nest. A name that was bound earlier,
    as by `from torch import cdist`, keeps torch's function.
    """
    return _Patch()
