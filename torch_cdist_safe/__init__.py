"""torch.cdist that runs at every shape, is right in every entry, and is fast."""

from ._cdist import cdist
from ._explain import explain
from ._limits import limits
from ._patch import patch
from ._pdist import pdist

__all__ = ["cdist", "explain", "limits", "patch", "pdist"]
