"""A drop-in torch.cdist, with exact neighbour search and kernel sums that never hold the distance matrix."""

from . import _pickled_names
from ._api.chunks import cdist_chunks
from ._api.explain import explain
from ._api.graphs import knn_graph, radius_graph
from ._api.index import Index
from ._api.limits import limits
from ._api.pairwise import cdist, pdist
from ._api.patch import patch
from ._api.radius import Pairs, radius
from ._api.reductions import kernel_matmul, logsumexp
from ._api.search import NearestBoth, Neighbours, chamfer_distance, knn, nearest_both

__version__ = "0.2.0"
__all__ = [
    "Index",
    "NearestBoth",
    "Neighbours",
    "Pairs",
    "cdist",
    "cdist_chunks",
    "chamfer_distance",
    "explain",
    "kernel_matmul",
    "knn",
    "knn_graph",
    "limits",
    "logsumexp",
    "nearest_both",
    "patch",
    "pdist",
    "radius",
    "radius_graph",
]

_pickled_names.keep_loadable()
