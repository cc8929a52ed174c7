"""torch.cdist that runs at every shape, is right in every entry, and is fast."""

from ._cdist import cdist
from ._explain import explain
from ._limits import limits

__all__ = ["cdist", "explain", "limits"]
