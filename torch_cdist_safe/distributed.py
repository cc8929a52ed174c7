"""Distances across the ranks of torch.distributed. Importing this module teaches `cdist` to take DTensors."""

from torch.distributed.tensor import DTensor

from ._api import pairwise as _pairwise
from ._distributed import dtensor as _dtensor
from ._distributed.knn import knn

__all__ = ["knn"]

_pairwise.WRAPPER_RULES[DTensor] = _dtensor.cdist
