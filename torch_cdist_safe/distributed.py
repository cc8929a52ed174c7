"""Distances across the ranks of torch.distributed. Importing this module teaches `cdist` to take DTensors."""

from torch.distributed.tensor import DTensor

from . import _cdist, _dtensor
from ._sharded_knn import knn

__all__ = ["knn"]

_cdist.WRAPPER_RULES[DTensor] = _dtensor.cdist
