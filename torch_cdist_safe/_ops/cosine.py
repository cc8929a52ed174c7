"""The backward of a search by cosine whose x2 was left in its half type. define.py says what each rule is."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._higher_order.calculus import Gradients, needed
from .._native import HALF_TYPES
from .batching import looped
from .define import Saved, define, is_in_dual_level
from .edges import EdgeVjp, pairs_backward, search_backward
from .rows import gather_rows
from .unit_rows import unit_rows, unit_rows_vjp


class Found(NamedTuple):
    """The result of a search, and how it read x2."""

    distances: Tensor | None  # from distances_to_save
    indices: Tensor  # the lists of knn, or the edge_index of radius
    are_pairs: bool
    centres2: bool
    scalings2: Tensor | None


def distances_to_save(ctx: Any, distances: Tensor) -> Tensor | None:
    """Only the gradient of x2 reads them. They are copied, so that a result can be edited in place in any type."""
    return distances.detach().clone() if ctx.needs_input_grad[1] else None


def _refuse_derivative(*_: Any) -> None:
    raise RuntimeError("this backward of a search by cosine has no derivative. Run it with create_graph=True.")


class CosineBackward:
    """Normalises x2 as it reads it. The weights are the gradients of the squared distances of the unit rows."""

    schema = (
        "_cosine_backward(Tensor x1, Tensor x2, Tensor weights, Tensor? distances, Tensor indices, bool are_pairs, "
        "bool centres2, Tensor? scalings2, bool need1, bool need2) -> (Tensor, Tensor)"
    )
    fake = staticmethod(EdgeVjp.fake)
    vmap = staticmethod(looped)
    backward = jvp = staticmethod(_refuse_derivative)

    @staticmethod
    def save(ctx: Any, args: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> Saved:
        return ()


cosine_backward = define(CosineBackward)


def chosen_rows(x2: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """A row for each slot of the lists, and the lists' indices among those rows. If x2 has no more rows, it stays."""
    count, rows = indices.numel(), x2.shape[:-1].numel()
    if not (isinstance(count, int) and isinstance(rows, int) and 0 < count < rows):
        return x2, indices
    flat = indices.flatten(-2)
    starts = torch.arange(0, rows, x2.shape[-2], device=x2.device).view(*x2.shape[:-2], 1)
    chosen = gather_rows(x2.flatten(0, -2), (starts + flat).where(flat >= 0, -1).flatten())
    slots = torch.arange(flat.shape[-1], device=x2.device)
    return chosen.view(*flat.shape, x2.shape[-1]), slots.where(flat >= 0, -1).view(indices.shape)


def cosine_gradients(x1: Tensor, x2: Tensor, grad_output: Tensor, found: Found, needs: Sequence[bool]) -> Gradients:
    weights, indices = 0.5 * grad_output, found.indices
    if x2.dtype in HALF_TYPES and not (torch.is_grad_enabled() or is_in_dual_level()):
        return needed(cosine_backward(x1, x2, weights, *found, *needs), needs)

    # The gradients may be differentiated in turn, and higher derivatives are written in terms of stored unit rows.
    if not needs[1] and found.are_pairs:
        x2, cols = chosen_rows(x2, indices[1].unsqueeze(-1))
        indices = torch.stack([indices[0], cols.squeeze(-1)])
    elif not needs[1]:
        x2, indices = chosen_rows(x2, indices)
    rows, inverse = unit_rows(x2, found.centres2)
    if found.are_pairs:
        grad1, of_rows = pairs_backward(x1, rows, weights, None, indices, 2.0, True, *needs)
    else:
        grad1, of_rows = search_backward(x1, rows, weights, None, indices, None, None, None, 2.0, True, *needs)
    return grad1 if needs[0] else None, unit_rows_vjp(rows, inverse, found.centres2, of_rows) if needs[1] else None
