"""The registered ops of the neighbour search. Saved torch.export programs store these schemas: never change one.

Distances, weights and directions are in the computing type, also where the points are of a half type.
"""

from typing import Any

import torch
from torch import Tensor

from . import _checks, _neighbour_kernels, _neighbour_rules, _registration, _vmap
from ._native import computing_type


def _fake_lists(x1: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    return x1.new_empty(shape, dtype=computing_type(x1.dtype)), x1.new_empty(shape, dtype=torch.int64)


def _fake_knn(x1: Tensor, x2: Tensor, lengths1: Any, lengths2: Any, k: int, *rest: Any) -> tuple[Tensor, Tensor]:
    return _fake_lists(x1, (*_checks.search_shape(x1, x2, lengths1, lengths2)[:-1], k))


def _fake_nearest_both(x1: Tensor, x2: Tensor, lengths1: Any, lengths2: Any, *rest: Any) -> tuple[Tensor, ...]:
    *batch, m, n = _checks.search_shape(x1, x2, lengths1, lengths2)
    return *_fake_lists(x1, (*batch, m)), *_fake_lists(x1, (*batch, n))


def _fake_push(x1: Tensor, x2: Tensor, distances: Any, along1: Any, along2: Any, indices: Tensor, *rest: Any) -> Tensor:
    return x1.new_empty(indices.shape)


def _fake_pull(x1: Tensor, x2: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    need1, need2 = rest[-2:]
    return x1.new_empty(x1.shape if need1 else 0), x1.new_empty(x2.shape if need2 else 0)


knn = _registration.define(
    "_knn",
    "(Tensor x1, Tensor x2, Tensor? lengths1, Tensor? lengths2, SymInt k, float p, bool squared, bool exclude_self) "
    "-> (Tensor, Tensor)",
    _neighbour_kernels.knn,
    _fake_knn,
    _neighbour_rules.Knn,
    _vmap.search,
)

nearest_both = _registration.define(
    "_nearest_both",
    "(Tensor x1, Tensor x2, Tensor? lengths1, Tensor? lengths2, float p, bool squared) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    _neighbour_kernels.nearest_both,
    _fake_nearest_both,
    _neighbour_rules.NearestBoth,
    _vmap.search,
)

# The push and the pull of _terms.py, over chosen pairs.
push = _registration.define(
    "_chosen_push",
    "(Tensor x1, Tensor x2, Tensor? distances, Tensor along1, Tensor along2, Tensor indices, float p, bool squared) "
    "-> Tensor",
    _neighbour_kernels.push,
    _fake_push,
    _neighbour_rules.Push,
    _vmap.push,
)

# Lists 1, of shape (..., M, k), are chosen by the rows of x1, and lists 2, of shape (..., N, k), by those of x2.
pull = _registration.define(
    "_chosen_pull",
    "(Tensor x1, Tensor x2, Tensor? along1, Tensor? along2, Tensor weights1, Tensor? distances1, Tensor indices1, "
    "Tensor? weights2, Tensor? distances2, Tensor? indices2, float p, bool squared, bool need1, bool need2) "
    "-> (Tensor, Tensor)",
    _neighbour_kernels.pull,
    _fake_pull,
    _neighbour_rules.Pull,
    _vmap.chosen_pull,
)
