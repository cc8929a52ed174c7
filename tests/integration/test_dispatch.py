"""Every call goes through torch's dispatcher, so unusual tensors, modes and tracers work as with torch's own ops."""

import math

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from support import oracle
from support.checks import both_passes, check, points
from torch_cdist_safe import cdist, knn


def test_tensors_that_share_their_data(device):
    x, y, z = torch.randn(3, 40, 40, device=device)
    wide = torch.randn(40, 80, device=device)
    pairs = (x, x), (x, y), (y, y), (x, x.mT), (z.mT, y), (x, wide[:, 1:41]), (x.double(), y.double()), (x[:9], x)
    for x1, x2 in pairs:
        for p in (1, 2):
            check(x1, x2, p)
        check(x1, x2, squared=True)
        check(x1, x2, grad_output=x1.new_ones(()).expand(len(x1), 40))
        check(x1, x2, needs=(True, False))
    check(x, y, grad_output=x)
    check(x, y, grad_output=z)


def test_views_of_tensors_without_memory(device):
    x1, x2 = (x.requires_grad_() for x in points(device, 4, 5, 3))
    for loss in (torch.square, torch.sgn):  # the gradient of sgn is a zero tensor that has no memory
        gradients = torch.autograd.grad(loss(torch.cat([cdist(x1, x2), cdist(x1, x2)])).sum(), (x1, x2))
    assert not any(gradient.any() for gradient in gradients)

    x = torch.empty(9, 3, device="meta")
    assert cdist(x[1:], x[2:]).shape == (8, 7)
    assert knn(x[1:], x[1:], 2).indices.shape == (8, 2)


@pytest.mark.parametrize("options", [{}, {"pre_dispatch": True}], ids=str)
def test_a_tracer_records_the_op(device, options):
    x1, x2 = points(device, 4, 5, 3)
    graph = make_fx(lambda a, b: cdist(a, b), **options)(x1, x2)
    oracle.assert_values(graph(2 * x1, x2), 2 * x1, x2)


def test_inference_mode_records_no_gradient_even_if_asked(device):
    x1, x2 = (torch.nn.Parameter(x) for x in points(device, 4, 5, 3))
    with torch.inference_mode(), torch.enable_grad():
        for p in (1, 2, 2):
            assert not cdist(x1, x2, p).requires_grad


def test_lazily_negated_views_are_resolved(device):
    x1, x2 = points(device, 5, 7, 3)
    _, grad_output, _ = check(x1, x2)
    result, _, gradients = both_passes(x1._neg_view(), x2, grad_output=grad_output._neg_view())
    oracle.assert_values(result, -x1, x2)
    oracle.assert_gradients(gradients, -x1, x2, -grad_output)


def test_modes_and_the_profiler_see_the_ops(device):
    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function.name())
            return function(*args, **kwargs or {})

    def work():
        both_passes(x1, x2, math.inf)
        knn(x1, x2)

    x1, x2 = points(device, 5, 7, 3)
    seen, ops = [], {f"torch_cdist_safe::{name}" for name in ("cdist", "_cdist_backward", "_knn")}
    with Watcher():
        work()
    assert ops <= set(seen)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        work()
    assert ops <= {event.key for event in profile.key_averages()}
