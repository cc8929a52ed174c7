"""The broadcast formula, for torch to differentiate to any order in float64, and the check that compares with it.

It follows the package's rules at singular points: a zero difference, and a zero distance, pass no derivative.
"""

import math

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

METRICS = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, math.inf, "squared")
TOLERANCE = {torch.float64: 1e-11, torch.float32: 1e-5, torch.float16: 2**-9, torch.bfloat16: 2**-6}


def options_of(metric):
    return {"squared": True} if metric == "squared" else {"p": metric}


def _norm(t, p, squared):
    if squared:
        return t.square().sum(-1)
    if p == 0:
        return (t.sign().abs() + 0 * t).sum(-1)  # stays in the graph
    if p == 1:
        return t.abs().sum(-1)
    if p == math.inf:
        largest = t.abs().amax(-1, keepdim=True)
        ties = t.abs() == largest  # each gets the whole derivative
        return largest.detach().squeeze(-1) + ((t.abs() - largest.detach()) * ties).sum(-1)
    zero = t == 0
    equal = zero.all(-1)
    powers = t ** int(p) if p % 2 == 0 else t.masked_fill(zero, 1).abs().pow(p).masked_fill(zero, 0)
    return powers.sum(-1).masked_fill(equal, 1).pow(1 / p).masked_fill(equal, 0)


def cdist(x1, x2, p=2.0, *, squared=False):
    return _norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, squared)


def pdist(x, p=2.0):
    i, j = torch.triu_indices(x.shape[-2], x.shape[-2], 1, device=x.device)
    return _norm(x[..., i, :] - x[..., j, :], p, squared=False)


def knn(x1, x2, k=1, p=2.0, *, squared=False):
    """The distances alone, for k up to N."""
    return cdist(x1, x2, p, squared=squared).sort(stable=True).values[..., :k]


def in_float64(tree):
    return tree_map_only(torch.Tensor, lambda x: x.detach().double(), tree)


def assert_matches(actual, expected, dtype):
    """Each tensor, to the dtype's tolerance of its largest entry. One past the dtype's range must be inf."""
    for found, true in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert found.dtype == dtype
        overflows = true.to(dtype).isinf()
        allowed = TOLERANCE[dtype] * true.masked_fill(overflows, 0).abs().max().item() if true.numel() else 0
        true = true.where(~overflows, true * math.inf)
        torch.testing.assert_close(found.double(), true, rtol=0, atol=allowed)


def second_order(function, points, grad_output, directions):
    """By double backward: the derivative along the directions, then the Hessian's product with them."""
    leaves = [x.detach().requires_grad_() for x in (grad_output, *points)]
    gradients = torch.autograd.grad(function(*leaves[1:]), leaves[1:], leaves[0], create_graph=True)
    return torch.autograd.grad(gradients, leaves, directions, materialize_grads=True)


def second_order_forward(function, points, grad_output, directions):
    """The same, by forward mode over backward."""

    def both_passes(*inputs):
        result, vjp = torch.func.vjp(function, *inputs)
        return result, *vjp(grad_output)

    return torch.func.jvp(both_passes, tuple(points), tuple(directions))[1]


def check_second_order(ours, reference, points, grad_output=None, directions=None):
    if grad_output is None:
        grad_output = torch.randn_like(ours(*points))
    arguments = points, grad_output, directions or [torch.randn_like(x) for x in points]
    expected = second_order(reference, *in_float64(arguments))
    for route in (second_order, second_order_forward):
        assert_matches(route(ours, *arguments), expected, points[0].dtype)
