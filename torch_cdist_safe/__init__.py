"""torch.cdist that runs at every shape, is right in every entry, and is fast."""

from ._cdist import cdist
from ._chunks import cdist_chunks
from ._explain import explain
from ._limits import limits
from ._neighbours import knn, nearest_both
from ._patch import patch
from ._pdist import pdist

__all__ = ["cdist", "cdist_chunks", "explain", "knn", "limits", "nearest_both", "patch", "pdist"]
