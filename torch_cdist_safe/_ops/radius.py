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
from .._native import COSINE, computing_type, gradient_reads_distances, limits_in_force, origins, widened
from .batching import Dims, looped
from .cosine import Found, cosine_gradients, distances_to_save
from .define import Op, Saved, define
from .edges import pairs_backward
from .pair_vectors import pair_vectors, pair_vectors_vjp
from .rows import gather_rows
from .search import Knn, gradients_of, in_type_of, tangent_of
from .unit_rows import unit_rows, unit_rows_jvp


class _Edges(NamedTuple):
    """Some of the pairs. The first four fields are the last arguments of pair_vectors."""

    ptr1: Tensor | None
    rows: Tensor
    cols: Tensor
    shifts: Tensor
    distances: Tensor | None  # only if the gradient reads them

    def vectors(self, x1: Tensor, x2: Tensor, cell: Tensor) -> Tensor:
        return pair_vectors(x1, x2, cell, *self[:4])

    def differences(
        self, points: Sequence[Tensor], changes: Sequence[Tensor], normalization2: Sequence[bool]
    ) -> tuple[Tensor, Tensor]:
        """The vectors without a cell, and their tangents. Only the pairs' rows of x2 are widened or normalised."""
        rows, change = gather_rows(points[1], self.cols), gather_rows(changes[1], self.cols)
        normalizes, centres = normalization2
        if normalizes:
            rows, inverse = unit_rows(rows, centres)
            change = unit_rows_jvp(rows, inverse, centres, change)[0]
        return rows - gather_rows(points[0], self.rows), change - gather_rows(changes[0], self.rows)

    def as_search(self, vectors: Tensor) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
        """The two sides, the distances and the indices of the search for the origin."""
        origin = vectors.new_zeros(1, vectors.shape[1])
        return vectors, origin, self.distances, self.rows.clamp(max=0).unsqueeze(-1)


def _chunks(saved: Saved, sums_cells: bool = False) -> Iterator[tuple[slice, _Edges]]:
    """Cuts the pairs into at least one chunk. A graph has only one, since it may not know the number of pairs."""
    x1, _, _, ptr1, edge_index, distances, shifts, _ = saved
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
    cell: Tensor = saved[2]
    totals: list[Any] = []
    for part, edges in _chunks(saved, sums_cells=needs[2]):
        vectors, origin, *found = edges.as_search(edges.vectors(x1, x2, cell))
        lists = grad_output[part].unsqueeze(-1), *found, None, None, None
        of_vectors: Any = gradients_of(vectors, origin, lists, (2.0, False), (True, False))[0]
        terms = pair_vectors_vjp(of_vectors, (x1, x2, cell, *edges[:4]), needs)
        totals = [a if a is None else a + b for a, b in zip(totals, terms, strict=True)] if totals else terms
    return totals


class Radius:
    """The last four arguments are those of Knn."""

    schema = (
        "_radius(Tensor x1, Tensor x2, Tensor? cell, Tensor? ptr1, Tensor? ptr2, Tensor? pbc, int periodic_axes, "
        "float r, float p, bool exclude_self, SymInt? k, SymInt? capacity, bool squared, int form, ScalarType rounded, "
        "Tensor? prepared2, bool normalizes2=False, bool centres2=False, Tensor? scalings2=None) "
        "-> (Tensor, Tensor, Tensor, Tensor)"
    )

    @staticmethod
    def fake(x1: Tensor, x2: Tensor, cell: Any, ptr1: Any, ptr2: Any, pbc: Any, *rest: Any) -> tuple[Tensor, ...]:
        _, r, p, _, _, capacity, squared = rest[:7]
        _checks.check_radius(x1, in_type_of(x1, x2), cell, ptr1, ptr2, pbc, r, p, squared)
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
        ctx.metric, ctx.form, ctx.normalization2 = (args[8], args[12]), args[13], args[16:18]
        edge_index, distances, _, shifts = output
        saved = distances if gradient_reads_distances(*ctx.metric) else None
        return *args[:4], edge_index, distances_to_save(ctx, distances) if args[16] else saved, shifts, args[18]

    @staticmethod
    def backward(ctx: Any, _: None, grad_output: Tensor | None, *__: None) -> Gradients:
        if grad_output is None:
            return (None,) * 19
        saved = ctx.saved_tensors
        x1, x2, cell, _, edge_index, distances, _, scalings = saved
        x1, needs, (normalizes, centres) = widened(x1), ctx.needs_input_grad[:3], ctx.normalization2
        if cell is not None:
            totals = _periodic_gradients(saved, x1, widened(x2), grad_output, needs)
        elif normalizes:
            found = Found(distances, edge_index, True, centres, scalings)
            totals = [*cosine_gradients(x1, x2, grad_output, found, needs[:2]), None]
        else:
            weights = 0.5 * grad_output if ctx.form == COSINE else grad_output
            sides = pairs_backward(x1, x2, weights, distances, edge_index, *ctx.metric, *needs[:2])
            totals = [*needed(sides, needs[:2]), None]
        return *(x if x is None else x.to(like.dtype) for x, like in zip(totals, saved, strict=False)), *(None,) * 16

    @staticmethod
    def jvp(ctx: Any, saved: Saved, tangents: Changes) -> Gradients:
        x1, x2, cell = saved[:3]
        inputs = widened(x1), x2 if cell is None else widened(x2), cell
        changes: Any = [
            x if x is None else origins(x) if change is None else change.to(x.dtype)
            for x, change in zip(inputs, tangents, strict=False)
        ]
        parts = []
        for _, edges in _chunks(saved):
            if cell is None:
                vectors, change = edges.differences(inputs, changes, ctx.normalization2)
            else:
                vectors, change = edges.vectors(*inputs), edges.vectors(*changes)
            vectors, origin, *found = edges.as_search(vectors)
            parts.append(tangent_of(vectors, origin, found, ctx.metric, (change, None), ctx.form))
        return None, torch.cat(parts).squeeze(-1), None, None

    @staticmethod
    def vmap(op: Op, size: int, dims: Dims, *args: Any) -> tuple[Any, Any]:
        if args[11] is None:
            raise RuntimeError("radius needs a capacity under vmap, since each sample has its own number of pairs")
        return looped(op, size, dims, *args)

    @staticmethod
    def autocast(op: Op, x1: Tensor, x2: Tensor, *rest: Any) -> Any:
        # The distances will not be rounded to a half type, so r must not allow for that.
        return Knn.autocast(op, x1, x2, *rest[:12], computing_type(rest[12]), *rest[13:])


radius = define(Radius)
