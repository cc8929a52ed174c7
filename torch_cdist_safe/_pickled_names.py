"""A pickle names a function or a type by its module. These names have been released, and must always load."""

import sys

from ._api import chunks, explain, graphs, index, limits, pairwise, patch, radius, search
from ._distributed import knn

_MODULES = {
    "_cdist": (pairwise, ["cdist"]),
    "_pdist": (pairwise, ["pdist"]),
    "_chunks": (chunks, ["cdist_chunks"]),
    "_explain": (explain, ["explain", "_Explanation"]),
    "_limits": (limits, ["limits", "_Setting"]),
    "_neighbours": (search, ["knn", "nearest_both", "Neighbours", "NearestBoth", "chamfer_distance"]),
    "_pairs": (radius, ["radius", "Pairs"]),
    "_index": (index, ["Index"]),
    "_graphs": (graphs, ["knn_graph", "radius_graph"]),
    "_patch": (patch, ["patch"]),
    "_sharded_knn": (knn, ["knn"]),
}


def keep_loadable() -> None:
    """New pickles get the same names, so that the modules can move again."""
    for old_name, (module, members) in _MODULES.items():
        full_name = f"{__package__}.{old_name}"
        sys.modules[full_name] = module
        setattr(sys.modules[__package__], old_name, module)
        for member in members:
            getattr(module, member).__module__ = full_name
