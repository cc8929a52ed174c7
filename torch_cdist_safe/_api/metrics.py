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


class Database(NamedTuple):
    """The x2 of knn or radius, as their ops take it."""

    rows: Tensor
    needs_normalizing: bool = False  # by cosine, whether the op does that, or else these are unit rows
    layout: Tensor | None = None  # an Index's tree, or its packed rows
    scalings: Tensor | None = None  # an Index's, by cosine, for rows of a half type

    def last_arguments(self, metric: Metric) -> tuple[Any, ...]:
        return (self.layout, True, metric.centres, self.scalings) if self.needs_normalizing else (self.layout,)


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
    metric = _NAMED.get(name) if isinstance(name, str) else None
    if metric is None or (metric.form == PRODUCT and not takes_products):
        names = ["minkowski", *(known for known in _NAMED if takes_products or _NAMED[known].form != PRODUCT)]
        hint = "" if metric is None else ". Only knn takes that one."
        raise ValueError(f"metric must be one of {', '.join(names)}, but is {name!r}{hint}")
    if exponent != 2 or squared:
        given = "squared=True" if squared else f"p={exponent}"
        raise ValueError(f"only the metric minkowski takes {given}, but the metric is {name!r}")
    return metric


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
    _checks.check_dense((x1, x2))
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


def database_for(metric: Metric, x2: Tensor, keeps_unit_rows: bool) -> Database:
    """The op normalises x2 unless its unit rows are needed again. Those of a half type are never kept."""
    if metric.form != COSINE:
        return Database(x2)
    may_leave = x2.dtype in HALF_TYPES or (not keeps_unit_rows and x2.is_contiguous())
    if may_leave and x2.shape[-1] > 0 and not fallback.is_needed(x2):
        return Database(x2, needs_normalizing=True)
    return Database(rows_for(metric, x2))


def cosine_search_rows(metric: Metric, x1: Tensor, x2: Tensor) -> tuple[Tensor, Database]:
    """The caller has checked that both sides go together."""
    rows = rows_for(metric, x1)
    return rows, Database(rows) if x2 is x1 else database_for(metric, x2, keeps_unit_rows=not is_constant(x1, x2))


def search_rows_for(metric: Metric, x1: Tensor, x2: Tensor) -> tuple[Tensor, Database]:
    """both_rows_for, for knn and radius."""
    if metric.form == COSINE or x1.dtype != x2.dtype:  # the ops would accept the mixed types that an Index gives them
        check_together(x1, x2)
    return cosine_search_rows(metric, x1, x2) if metric.form == COSINE else (x1, Database(x2))
