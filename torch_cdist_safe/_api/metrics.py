"""The metrics that have names, as the options of the ops and the preparation of their rows."""

import math
from typing import Any, NamedTuple, SupportsFloat

import torch
from torch import Tensor

from .. import _checks
from .._native import COSINE, FRACTION, HALF_TYPES, NORM, PRODUCT, distinct_part, widened
from .._ops.define import is_constant
from .._ops.unit_rows import unit_rows
from . import arguments, fallback


class Metric(NamedTuple):
    p: float
    squared: bool
    form: int = NORM
    centres: bool = False  # whether each row's mean is subtracted first

    def name(self) -> str:
        return next((name for name, known in _NAMED.items() if known == self), "minkowski")


class Cache(NamedTuple):
    """What a search can reuse of its x2."""

    layout: Tensor | None = None  # a tree, or packed rows
    scalings: Tensor | None = None  # by cosine, for rows of a half type


NO_CACHE = Cache()

_NAMED = {
    "euclidean": Metric(2.0, False),
    "sqeuclidean": Metric(2.0, True),
    "cityblock": Metric(1.0, False),
    "manhattan": Metric(1.0, False),
    "chebyshev": Metric(math.inf, False),
    "hamming": Metric(0.0, False, FRACTION),
    "cosine": Metric(2.0, True, COSINE),
    "correlation": Metric(2.0, True, COSINE, centres=True),
    "inner_product": Metric(2.0, True, PRODUCT),
}


def chosen(name: str | None, p: SupportsFloat, squared: bool, takes_products: bool = False) -> Metric:
    exponent = arguments.exponent(p)
    if name is None or (isinstance(name, str) and name == "minkowski"):
        return Metric(exponent, bool(squared))
    names = ["minkowski", *(known for known in _NAMED if takes_products or _NAMED[known].form != PRODUCT)]
    if not isinstance(name, str) or name not in names:
        hint = ". Only knn takes that one." if isinstance(name, str) and name in _NAMED else ""
        raise ValueError(f"metric must be one of {', '.join(names)}, but is {name!r}{hint}")
    if exponent != 2 or squared:
        given = "squared=True" if squared else f"p={exponent}"
        raise ValueError(f"only the metric minkowski takes {given}, but the metric is {name!r}")
    return _NAMED[name]


def rows_for(metric: Metric, x: Tensor) -> Tensor:
    """Returns the rows that the ops take: normalised ones for cosine and correlation, and otherwise x."""
    if metric.form != COSINE:
        return x
    _checks.check_rank(x.shape)
    if x.shape[-1] == 0:
        x = torch.nn.functional.pad(x, (0, 1))  # these are zero rows, which need a feature to be marked by
    if fallback.is_needed(x):
        return fallback.unit_rows(x, metric.centres)
    if is_constant(x) and x.layout == torch.strided and 0 in x.stride():
        return unit_rows(distinct_part(x), metric.centres)[0].expand(x.shape)
    return unit_rows(x, metric.centres)[0]


def check_together(x1: Tensor, x2: Tensor) -> None:
    """Checks ranks, dtypes and widths before normalisation, which would hide a mismatch."""
    _checks.check_ranks(x1.shape, x2.shape)
    if x1.dtype != x2.dtype or x1.shape[-1] != x2.shape[-1]:
        _checks.distance_shape(*(widened(x) if fallback.has_autocast(x) else x for x in (x1, x2)))


def both_rows_for(metric: Metric, x1: Tensor, x2: Tensor) -> tuple[Tensor, Tensor]:
    """One tensor is prepared once, so that the kernels still see that the result is symmetric."""
    if metric.form != COSINE:
        return x1, x2
    check_together(x1, x2)
    rows = rows_for(metric, x1)
    return rows, rows if x2 is x1 else rows_for(metric, x2)


def is_left_to_op(metric: Metric, x2: Tensor) -> bool:
    """Whether knn and radius normalise this x2 as they read it, so that it needs no unit rows."""
    return metric.form == COSINE and x2.dtype in HALF_TYPES and x2.shape[-1] > 0 and not fallback.is_needed(x2)


def search_rows_for(metric: Metric, x1: Tensor, x2: Tensor) -> tuple[Tensor, Tensor]:
    """both_rows_for, for knn and radius."""
    if x2 is x1:
        return both_rows_for(metric, x1, x2)
    if metric.form == COSINE or x1.dtype != x2.dtype:  # the ops would accept the mixed types that an Index gives them
        check_together(x1, x2)
    if metric.form != COSINE:
        return x1, x2
    return rows_for(metric, x1), x2 if is_left_to_op(metric, x2) else rows_for(metric, x2)


def needs_normalizing(metric: Metric, rows: Tensor) -> bool:
    """For rows from search_rows_for. Unit rows are never of a half type."""
    return metric.form == COSINE and rows.dtype in HALF_TYPES


def arguments_for_x2(metric: Metric, rows: Tensor, cache: Cache) -> tuple[Any, ...]:
    """The last arguments of the ops of knn and radius."""
    return (cache.layout, True, metric.centres, cache.scalings) if needs_normalizing(metric, rows) else (cache.layout,)
