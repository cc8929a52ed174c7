"""A repeated call skips the dispatcher, the checks and the planner, and nothing but its speed may show that."""

import functools
import math

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from support import oracle
from support.checks import HALF_TYPES, MIB, both_passes, check, check_pdist, points, switch_planner, tiny_limits
from support.neighbours import check_knn, check_nearest_both
from support.regimes import FAMILIES, regime_points
from torch_cdist_safe import _native, _replay, cdist, knn, limits


@pytest.fixture
def planned(monkeypatch):
    """Grows with every native call that is not a replay."""
    calls, run = [], _native._run
    monkeypatch.setattr(_native, "_run", lambda *args: calls.append(args[0]) or run(*args))
    return calls


def assert_replayed(planned, make_inputs, checker):
    # The first inputs live on, so that the second have other addresses.
    first = make_inputs()
    checker(*first)
    assert planned
    planned.clear()
    checker(*make_inputs())
    assert not planned


@pytest.mark.parametrize("p", [1, 2, 3])
@pytest.mark.parametrize("regime", FAMILIES)
def test_both_passes_are_replayed_on_new_tensors(device, planned, regime, p):
    assert_replayed(planned, lambda: regime_points(regime, device), lambda x1, x2: check(x1, x2, p))
    with tiny_limits():
        assert_replayed(planned, lambda: regime_points(regime, device), lambda x1, x2: check(x1, x2, p))


def test_the_product_is_replayed(gpu, planned):
    switch_planner(prefers_gemm=True)
    try:
        assert_replayed(planned, lambda: points(gpu, 300, 333, 70), check)
    finally:
        switch_planner()


def test_other_calls_are_replayed(device, planned):
    assert_replayed(planned, lambda: points(device, 20, 1, 5)[:1], check_pdist)
    assert_replayed(planned, lambda: points(device, 20, 30, 5), lambda *x: check(*x, needs=(False, True)))


@pytest.mark.parametrize("search", [functools.partial(check_knn, k=3), check_nearest_both], ids=["knn", "both"])
def test_searches_are_replayed_with_new_lengths(device, planned, search):
    def inputs():
        return *points(device, 70, 90, 3, batch=(4,)), torch.randint(90, (4,), device=device)

    assert_replayed(planned, inputs, lambda x1, x2, lengths: search(x1, x2, lengths2=lengths))


def test_a_replay_gives_the_same_bits(device):
    x1, x2 = points(device, 130, 170, 40)
    result, upstream, gradients = both_passes(x1, x2)
    again, _, gradients_again = both_passes(x1.clone(), x2.clone(), upstream=upstream.clone())
    assert all(map(torch.equal, (result, *gradients), (again, *gradients_again)))


def test_calls_that_differ_in_more_than_data_are_told_apart(device):
    x, y, z = torch.randn(3, 40, 40, device=device)
    wide = torch.randn(40, 80, device=device)
    pairs = (x, x), (x, y), (y, y), (x, x.mT), (z.mT, y), (x, wide[:, 1:41]), (x.double(), y.double()), (x[:9], x)
    for x1, x2 in 2 * pairs:
        for p in (1, 2):
            check(x1, x2, p)
        check(x1, x2, squared=True)
        check(x1, x2, upstream=x1.new_ones(()).expand(len(x1), 40))
        check(x1, x2, needs=(True, False))
    check(x, y, upstream=x)
    check(x, y, upstream=z)


def test_calls_that_need_more_than_native_ops_are_not_replayed(device):
    for _ in range(2):
        for dtype in HALF_TYPES:
            check(*points(device, 20, 30, 5, dtype), 3)
            check_nearest_both(*points(device, 20, 30, 5, dtype))
        check_knn(*points(device, 5, 300, 3), 200)
        check_knn(*points(device, 5, 30, 3, batch=(2,)), 3, lengths2=torch.randint(30, (1,), device=device))


def test_new_limits_are_planned_for(device, planned):
    x1, x2 = points(device, 5, 7, 3)
    for setting in ({}, {"launch_ms": 7}, {"workspace_bytes": 3 * MIB}):
        planned.clear()
        with limits(**setting):
            cdist(x1, x2)
        assert planned


def test_a_new_thread_count_is_planned_for(planned):
    x1, x2 = points("cpu", 5, 7, 3)
    threads = torch.get_num_threads()
    cdist(x1, x2)
    planned.clear()
    torch.set_num_threads(threads + 1)
    try:
        cdist(x1, x2)
    finally:
        torch.set_num_threads(threads)
    assert planned


@pytest.mark.parametrize("first_row", [0, 2])
def test_a_tensor_whose_storage_was_freed_is_refused(device, first_row):
    x1, x2 = (x[first_row:] for x in points(device, 5, 7, 3))
    cdist(x1, x2)
    x2.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage"):
        cdist(x1, x2)


def test_views_of_tensors_without_memory_take_the_usual_way(device):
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
    cdist(x1, x2)
    graph = make_fx(lambda a, b: cdist(a, b), **options)(x1, x2)
    oracle.assert_values(graph(2 * x1, x2), 2 * x1, x2)


def test_inference_mode_records_no_gradient_even_if_asked(device):
    x1, x2 = (torch.nn.Parameter(x) for x in points(device, 4, 5, 3))
    with torch.inference_mode(), torch.enable_grad():
        for p in (1, 2, 2):
            assert not cdist(x1, x2, p).requires_grad


def test_ever_new_shapes_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(_replay, "_MOST_REMEMBERED", 8)
    for rows in range(1, 30):
        cdist(*points("cpu", rows, 2, 3))
    assert 0 < len(_replay._replays) <= 8


def test_lazily_negated_views_are_resolved(device):
    x1, x2 = points(device, 5, 7, 3)
    _, upstream, _ = check(x1, x2)
    result, _, gradients = both_passes(x1._neg_view(), x2, upstream=upstream._neg_view())
    oracle.assert_values(result, -x1, x2)
    oracle.assert_gradients(gradients, -x1, x2, -upstream)


def test_modes_and_the_profiler_still_see_the_ops(device):
    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function.name())
            return function(*args, **kwargs or {})

    def work():
        both_passes(x1, x2, math.inf)
        knn(x1, x2)

    x1, x2 = points(device, 5, 7, 3)
    seen, ops = [], {f"torch_cdist_safe::{name}" for name in ("cdist", "_cdist_backward", "_knn")}
    work()
    with Watcher():
        work()
    assert ops <= set(seen)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        work()
    assert ops <= {event.key for event in profile.key_averages()}
