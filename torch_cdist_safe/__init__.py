"""torch.cdist that runs at every shape, is right in every entry, and is fast."""

from ._cdist import cdist
from ._limits import limits

__all__ = ["cdist", "limits"]
