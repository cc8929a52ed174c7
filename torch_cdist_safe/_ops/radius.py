"""The op of the radius search. define.py says what each rule is.

A pair's vector is linear in the points and the cell, and its distance is that of the vector from the origin. So the
derivatives of every order are those of a search in which each vector chose the origin, between two linear maps.
Without a cell, backward needs no vectors, and reads the pairs' rows as the backward of knn does.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _checks
from .._higher_order.calculus import Gradients, needed
from .._higher_order.site import Changes
from .._native import COSINE, computing_type, gradient_reads_distances, limits_in_force, widened
from .batching import Dims, looped
from .define import Op, Saved, define
from .edges import pairs_backward
from .pair_vectors import pair_vectors, pair_vectors_vjp
from .rows import gather_rows
from .search import gradients_of, tangent_of


class _Edges(NamedTuple):
    """Some of the pairs. The first four fields are the last arguments of pair_vectors."""

    ptr1: Tensor | None
    rows: Tensor
    cols: Tensor
    shifts: Tensor
    distances: Tensor | None  # only if the gradient reads them

    def vectors(self, x1: Tensor, x2: Tensor, cell: Tensor | None) -> Tensor:
        if cell is None:
            return gather_rows(x2, self.cols) - gather_rows(x1, self.rows)
        return pair_vectors(x1, x2, cell, *self[:4])

    def as_search(self, vectors: Tensor) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
        """The two sides, the distances and the indices of the search for the origin."""
        origin = vectors.new_zeros(1, vectors.shape[1])
        return vectors, origin, self.distances, self.rows.clamp(max=0).unsqueeze(-1)


def _chunks(saved: Saved, sums_cells: bool = False) -> Iterator[tuple[slice, _Edges]]:
    """Cuts the pairs into at least one chunk. A graph has only one, since it may not know the number of pairs."""
    x1, _, _, ptr1, edge_index, distances, shifts = saved
    count, width = edge_index.shape[1], x1.shape[1]
    # A pair takes its part of a sort, a few vectors, and for the cells' gradient a matrix in float64.
    pair_bytes = 32 + 4 * width * max(x1.element_size(), 4) + (8 * width * (width + 1) if sums_cells else 0)
    step = max(limits_in_force().workspace_bytes // pair_bytes, 1)
    is_whole = not isinstance(count, int) or not isinstance(step, int) or count <= step
    for part in [slice(None)] if is_whole else (slice(start, start + step) for start in range(0, count, step)):
        rows, cols = edge_index[:, part]
        yield part, _Edges(ptr1, rows, cols, shifts[part], None if distances is None else distances[part].unsqueeze(-1))


def _periodic_gradients(
    saved: Saved, x1: Tensor, x2: Tensor, grad_output: Tensor, needs: Sequence[bool]
) -> list[Tensor | None]:
    cell = saved[2]
    totals: list[Any] = []
    for part, edges in _chunks(saved, sums_cells=needs[2]):
        vectors, origin, *found = edges.as_search(edges.vectors(x1, x2, cell))
        lists = grad_output[part].unsqueeze(-1), *found, None, None, None
        of_vectors: Any = gradients_of(vectors, origin, lists, (2.0, False), (True, False))[0]
        terms = pair_vectors_vjp(of_vectors, (x1, x2, cell, *edges[:4]), needs)
        totals = [a if a is None else a + b for a, b in zip(totals, terms, strict=True)] if totals else terms
    return totals


class Radius:
    schema = (
        "_radius(Tensor x1, Tensor x2, Tensor? cell, Tensor? ptr1, Tensor? ptr2, Tensor? pbc, int periodic_axes, "
        "float r, float p, bool exclude_self, SymInt? k, SymInt? capacity, bool squared, int form, ScalarType rounded, "
        "Tensor? prepared2) -> (Tensor, Tensor, Tensor, Tensor)"
    )

    @staticmethod
    def fake(x1: Tensor, x2: Tensor, cell: Any, ptr1: Any, ptr2: Any, pbc: Any, *rest: Any) -> tuple[Tensor, ...]:
        _, r, p, _, _, capacity, squared = rest[:7]
        _checks.check_radius(x1, x2, cell, ptr1, ptr2, pbc, r, p, squared)
        count = torch.library.get_ctx().new_dynamic_size() if capacity is None else capacity
        return (
            x1.new_empty(2, count, dtype=torch.int64),
            x1.new_empty(count, dtype=computing_type(x1.dtype)),
            x1.new_empty(x1.shape[0] + 1, dtype=torch.int64),
            x1.new_empty(count, 0 if cell is None else x1.shape[1], dtype=torch.int64),
        )

    @staticmethod
    def save(ctx: Any, args: tuple[Any, ...], output: Sequence[Tensor]) -> Saved:
        ctx.set_materialize_grads(False)
        ctx.metric, ctx.form = (args[8], args[12]), args[13]
        edge_index, distances, _, shifts = output
        return *args[:4], edge_index, distances if gradient_reads_distances(*ctx.metric) else None, shifts

    @staticmethod
    def backward(ctx: Any, _: None, grad_output: Tensor | None, *__: None) -> Gradients:
        if grad_output is None:
            return (None,) * 16
        saved = ctx.saved_tensors
        x1, x2, cell = widened(saved[0]), widened(saved[1]), saved[2]
        needs = ctx.needs_input_grad[:3]
        if cell is None:
            weights = 0.5 * grad_output if ctx.form == COSINE else grad_output
            sides = pairs_backward(x1, x2, weights, saved[5], saved[4], *ctx.metric, *needs[:2])
            totals = [*needed(sides, needs[:2]), None]
        else:
            totals = _periodic_gradients(saved, x1, x2, grad_output, needs)
        return *(x if x is None else x.to(like.dtype) for x, like in zip(totals, saved, strict=False)), *(None,) * 13

    @staticmethod
    def jvp(ctx: Any, saved: Saved, tangents: Changes) -> Gradients:
        inputs = widened(saved[0]), widened(saved[1]), saved[2]
        changes: Any = [
            x if x is None else torch.zeros_like(x) if change is None else widened(change)
            for x, change in zip(inputs, tangents, strict=False)
        ]
        parts = []
        for _, edges in _chunks(saved):
            vectors, origin, *found = edges.as_search(edges.vectors(*inputs))
            parts.append(tangent_of(vectors, origin, found, ctx.metric, (edges.vectors(*changes), None), ctx.form))
        return None, torch.cat(parts).squeeze(-1), None, None

    @staticmethod
    def vmap(op: Op, size: int, dims: Dims, *args: Any) -> tuple[Any, Any]:
        if args[11] is None:
            raise RuntimeError("radius needs a capacity under vmap, since each sample has its own number of pairs")
        return looped(op, size, dims, *args)

    @staticmethod
    def autocast(op: Op, x1: Tensor, x2: Tensor, *rest: Any) -> Any:
        # The distances will not be rounded to a half type, so r must not allow for that.
        return op(widened(x1), widened(x2), *rest[:-2], computing_type(rest[-2]), rest[-1])


radius = define(Radius)
