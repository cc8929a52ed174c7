"""What the result of a neighbour search must satisfy, by the float64 oracle. For sizes whose matrix fits in memory."""

import math

import torch

from support import oracle
from support.checks import described, sample_of
from torch_cdist_safe import knn, nearest_both


def candidates(x1, x2, exclude_self=False, lengths1=None, lengths2=None):
    """Which pairs of (..., M, N) may be chosen."""
    batch = torch.broadcast_shapes(x1.shape[:-2], x2.shape[:-2])
    i, j = torch.arange(x1.shape[-2], device=x1.device)[:, None], torch.arange(x2.shape[-2], device=x1.device)
    allowed = ((i != j) | (not exclude_self)).expand(*batch, -1, -1)
    for rows, lengths in ((i, lengths1), (j, lengths2)):
        if lengths is not None:
            allowed = allowed & (rows < lengths[..., None, None])
    return allowed


def spread(lists, indices, cols):
    """The matrix (..., M, N) that holds each slot's value at its index, and 0 elsewhere."""
    matrix = lists.new_zeros(*indices.shape[:-1], cols + 1)
    return matrix.scatter_(-1, indices.masked_fill(indices < 0, cols), lists)[..., :cols]


def _earlier_twins(x):
    """For each row, the last row before it with the same coordinates, or -1."""
    twins = torch.full(x.shape[:-1], -1, device=x.device)
    if x.numel():
        # Equal rows have equal integer hashes, so sorting by these brings them together.
        bits = (
            x.detach().flatten().clone(memory_format=torch.contiguous_format).view(torch.int16).view(*x.shape[:-1], -1)
        )
        factors = torch.randint(2**30, bits.shape[-1:], generator=torch.Generator().manual_seed(0), device="cpu")
        order = (bits * factors.to(x.device)).sum(-1).argsort(stable=True)
        rows = bits.gather(-2, order.unsqueeze(-1).expand_as(bits))
        differs = (rows[..., 1:, :] != rows[..., :-1, :]).any(-1)
        twins.scatter_(-1, order[..., 1:], order[..., :-1].masked_fill(differs, -1))
    return twins


def _assert_ties_in_order(distances, indices, allowed, x2):
    if distances.dtype.itemsize >= 4:
        before, after = distances[..., :-1], distances[..., 1:]
        ties = ((before == after) | (before.isnan() & after.isnan())) & (indices[..., 1:] >= 0)
        assert not (ties & (indices[..., :-1] > indices[..., 1:])).any(), "equal distances must be in order of index"
    slots = torch.arange(1, indices.shape[-1] + 1, device=indices.device).expand_as(indices)
    places = spread(slots, indices, x2.shape[-2])
    twins = _earlier_twins(x2).unsqueeze(-2).expand_as(places)
    twin_is_due = (places > 0) & (twins >= 0) & allowed.gather(-1, twins.clamp(min=0))
    twin_places = places.gather(-1, twins.clamp(min=0))
    assert not (twin_is_due & ((twin_places == 0) | (twin_places > places))).any(), "equal rows go to the lowest index"


def _assert_nearest_first(of_edges, expected, allowed, indices, dtype, p):
    """Holds the true distances to the tolerance of the computing type, since the order is decided before rounding."""
    computing = torch.finfo(torch.promote_types(dtype, torch.float32))
    tolerance = 1e-12 if dtype == torch.float64 else 1e-5 / p if 0 < p < 1 else 1e-5
    filled = indices >= 0
    omitted = allowed & ~spread(filled, indices, expected.shape[-1])

    is_nan = of_edges.isnan() & filled
    assert not (is_nan[..., :-1] & ~is_nan[..., 1:] & filled[..., 1:]).any(), "NaN must follow all numbers"
    assert not (is_nan.any(-1) & (omitted & ~expected.isnan()).any(-1)).any(), "a number was omitted for a NaN"

    farthest = of_edges.masked_fill(is_nan | ~filled, 0).clamp(max=computing.max).cummax(-1).values
    floor = farthest * (1 - tolerance) - computing.smallest_normal
    assert not ((of_edges < floor) & filled).any(), "the lists are not nearest first"
    missed = omitted & (expected < floor[..., -1:])
    assert not missed.any(), f"{missed.sum()} nearer rows were omitted, the first at {missed.nonzero()[0].tolist()}"


def assert_neighbours(found, x1, x2, k, p=2.0, *, squared=False, dtype=None, **choice):
    """`found` is knn(x1, x2, k, p, squared=squared, **choice), with distances in `dtype`, by default that of x1."""
    distances, indices = (tensor.detach() for tensor in found)
    allowed = candidates(x1, x2, **choice)
    assert distances.shape == indices.shape == (*allowed.shape[:-1], k)
    assert (distances.dtype, indices.dtype) == (dtype or x1.dtype, torch.int64)
    assert distances.device == indices.device == x1.device
    assert distances.is_contiguous() and indices.is_contiguous()

    filled = torch.arange(k, device=x1.device) < allowed.sum(-1, keepdim=True)
    assert (indices[~filled] == -1).all() and (distances[~filled] == math.inf).all(), "empty slots hold inf and -1"
    assert ((indices >= 0) & (indices < x2.shape[-2]))[filled].all(), "a slot that has a neighbour holds no valid index"
    if not filled.any():
        return
    assert allowed.gather(-1, indices.clamp(min=0))[filled].all(), "padding, or the row itself, was chosen"
    assert spread(filled, indices, x2.shape[-2]).sum() == filled.sum(), "a row was chosen twice"

    expected = oracle.distances(x1, x2, p, squared=squared)
    of_edges = expected.gather(-1, indices.clamp(min=0)).masked_fill(~filled, math.inf)
    oracle.assert_distances(distances, of_edges, p)
    assert not distances[of_edges == 0].any(), "equal rows must give exactly 0"
    assert not (distances[..., :-1] > distances[..., 1:]).any(), "the distances are not sorted"
    _assert_nearest_first(of_edges, expected, allowed, indices, x1.dtype, p)
    _assert_ties_in_order(distances, indices, allowed, x2)


def assert_sampled_neighbours(found, x1, x2, k, p=2.0):
    """For inputs too large for the oracle: no poison is left, and some rows are right."""
    assert not found[0].amax().isnan() and found[1].amin() >= 0
    rows = sample_of(x1.shape[-2], x1.device)
    assert_neighbours([tensor[..., rows, :] for tensor in found], x1[..., rows, :], x2, k, p)


def assert_edge_gradients(gradients, x1, x2, lists1, lists2=None, p=2.0, *, squared=False):
    """Each of the lists is a pair of a grad_output and indices, of shape (..., rows, k), or None."""
    weights = x1.new_zeros(candidates(x1, x2).shape, dtype=torch.float64)
    sizes = weights.clone()
    for lists, transposed in ((lists1, False), (lists2, True)):
        if lists is not None:
            matrix = spread(lists[0].double(), lists[1], (x1 if transposed else x2).shape[-2])
            weights += matrix.mT if transposed else matrix
            sizes += matrix.mT.abs() if transposed else matrix.abs()
    # Padding has weight 0, which would not silence its NaN in the oracle.
    x1, x2 = (x.detach().nan_to_num(0, 0, 0) for x in (x1, x2))
    expected = oracle.gradients(x1, x2, weights, p, squared=squared)
    bounds = expected if lists2 is None else oracle.gradients(x1, x2, sizes, p, squared=squared)
    for name, gradient, true, bound in zip(("x1", "x2"), gradients, expected, bounds, strict=True):
        if gradient is not None:
            assert gradient.dtype == x1.dtype
            oracle.assert_gradient(gradient, oracle.Gradient(true.value, bound.size), p, f"gradient of {name}")


def _leaves(x1, x2):
    return x1.detach().requires_grad_(), x2.detach().requires_grad_()


def _hostile_grad_output(distances, indices):
    """Random, with NaN where no gradient may pass."""
    return torch.randn_like(distances).masked_fill(indices < 0, math.nan)


def check_knn(x1, x2, k, p=2.0, *, squared=False, **choice):
    """Holds both passes to the oracle. Returns the neighbours and the gradients."""
    with described(f"x1 {tuple(x1.shape)}, x2 {tuple(x2.shape)}, {x1.dtype}, k={k}, p={p}, {sorted(choice)}"):
        leaves = _leaves(x1, x2)
        found = knn(*leaves, k, p, squared=squared, **choice)
        assert_neighbours(found, x1, x2, k, p, squared=squared, **choice)
        grad_output = _hostile_grad_output(*found)
        gradients = torch.autograd.grad(found.distances, leaves, grad_output)
        assert_edge_gradients(gradients, x1, x2, (grad_output, found.indices), None, p, squared=squared)
    return found, gradients


def check_nearest_both(x1, x2, p=2.0, *, squared=False, lengths1=None, lengths2=None):
    with described(f"x1 {tuple(x1.shape)}, x2 {tuple(x2.shape)}, {x1.dtype}, p={p}"):
        leaves = _leaves(x1, x2)
        found = nearest_both(*leaves, p, squared=squared, lengths1=lengths1, lengths2=lengths2)
        of_x1, of_x2 = ([tensor.unsqueeze(-1) for tensor in side] for side in (found[:2], found[2:]))
        assert_neighbours(of_x1, x1, x2, 1, p, squared=squared, lengths1=lengths1, lengths2=lengths2)
        assert_neighbours(of_x2, x2, x1, 1, p, squared=squared, lengths1=lengths2, lengths2=lengths1)
        grad_output = _hostile_grad_output(*of_x1), _hostile_grad_output(*of_x2)
        gradients = torch.autograd.grad((of_x1[0], of_x2[0]), leaves, grad_output)
        assert_edge_gradients(
            gradients, x1, x2, (grad_output[0], of_x1[1]), (grad_output[1], of_x2[1]), p, squared=squared
        )
    return found, gradients
