"""What the jvp and vjp ops do on real tensors. A vjp without directions is backward, which has native kernels."""

from typing import Any

from torch import Tensor

from .. import _checks
from .._native import HALF_TYPES, OPS, UNTRACED_OPS, allocate, gradient_reads_distances
from . import gemm_jvp, scatter, term_sums
from .terms import Terms


def _checked_terms(*args: Any) -> Terms:
    terms = Terms(*args)
    _checks.check_metric(terms.p, terms.squared)
    if terms.x1.dtype in HALF_TYPES:
        raise RuntimeError(f"terms with directions need float32 or float64 points, but these are {terms.x1.dtype}")
    if terms.distances is None and gradient_reads_distances(terms.p, terms.squared):
        raise RuntimeError(f"the terms for p={terms.p} need the distances")
    return terms


def _allocate_gradients(x1: Tensor, x2: Tensor, need1: bool, need2: bool) -> tuple[Tensor, Tensor]:
    return allocate(x1, x1.shape if need1 else (0,)), allocate(x1, x2.shape if need2 else (0,))


def pairwise_jvp(*args: Any) -> Tensor:
    terms = _checked_terms(*args)
    out = allocate(terms.x1, _checks.pair_shape(terms.x1, terms.x2))
    if terms.p == 0 or out.numel() == 0 or terms.x1.shape[-1] == 0:
        return out.zero_()
    if not gemm_jvp.try_jvp(terms, out):
        term_sums.jvp(terms, out)
    return out


def pairwise_vjp(
    weights: Tensor, x1: Tensor, x2: Tensor | None, distances: Tensor | None, *rest: Any
) -> tuple[Tensor, Tensor]:
    p, allow_mm, squared, need1, need2, directions1, directions2 = rest
    backward = UNTRACED_OPS.pairwise_backward
    if directions1 is None:
        return backward(weights, x1, x2, distances, p, allow_mm, squared, need1, need2)
    terms = _checked_terms(x1, x2, distances, directions1, directions2, p, allow_mm, squared)
    if p == 2:
        # The power is constant, so this is the backward of the direction's own squared distances, or half of it.
        ((a, b),) = terms.directions
        grad1, grad2 = backward(weights, a, None if x2 is None else b, None, p, allow_mm, True, need1, need2)
        return (grad1, grad2) if squared else (grad1.mul_(0.5), grad2.mul_(0.5))
    grad1, grad2 = _allocate_gradients(*terms.points, need1, need2)
    if weights.numel() == 0 or x1.shape[-1] == 0:
        return grad1.zero_(), grad2.zero_()
    term_sums.vjp(terms, weights, (grad1 if need1 else None, grad2 if need2 else None))
    return grad1, grad2


def edge_jvp(x1: Tensor, x2: Tensor, *rest: Any) -> Tensor:
    distances, directions1, directions2, indices, p, squared = rest
    terms = _checked_terms(x1, x2, distances, directions1, directions2, p, False, squared, indices)
    out = allocate(x1, indices.shape)
    if p == 0 or out.numel() == 0 or x2.numel() == 0:
        return out.zero_()
    term_sums.jvp(terms, out)
    return out


def edge_vjp(x1: Tensor, x2: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    directions, lists, (p, squared, *needs) = rest[:2], (rest[2:5], rest[5:8]), rest[8:]
    if directions[0] is None:
        return OPS._search_backward(x1, x2, *rest[2:])
    if p == 2:
        # As in pairwise_vjp.
        ((a, b),) = _checked_terms(x1, x2, lists[0][1], *directions, p, False, squared).directions
        without_distances = (x for weights, _, indices in lists for x in (weights, None, indices))
        grad1, grad2 = OPS._search_backward(a, b, *without_distances, p, True, *needs)
        return (grad1, grad2) if squared else (grad1.mul_(0.5), grad2.mul_(0.5))
    points, gradients = (x1, x2), _allocate_gradients(x1, x2, *needs)
    incoming = []
    for own, other in ((0, 1), (1, 0)):
        weights, distances, indices = lists[own]
        if weights is None or p == 0 or indices.numel() == 0 or points[other].numel() == 0:
            gradients[own].zero_()
            continue
        tensors = points[own], points[other], distances, directions[own], directions[other]
        terms = _checked_terms(*tensors, p, False, squared, indices)
        term_sums.vjp(terms, weights, (gradients[own] if needs[own] else None, None))
        if needs[other]:
            incoming.append((terms, weights, gradients[other]))
    for job in incoming:
        scatter.subtract(*job)
    return gradients
