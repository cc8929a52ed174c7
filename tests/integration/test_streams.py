"""Work goes on the current stream of the inputs' device, and never waits for the host."""

import functools

import pytest
import torch

from support import formula, oracle
from support.cards import is_hopper
from support.checks import assert_sample, both_passes, check, points, tiny_limits
from support.neighbours import assert_edge_gradients, assert_neighbours
from support.regimes import FAMILIES, regime_points
from torch_cdist_safe import cdist, explain, knn, limits, pdist


def assert_right(x1, x2, p, result, grad_output, gradients):
    oracle.assert_values(result, x1, x2, p)
    oracle.assert_gradients(gradients, x1, x2, grad_output, p)


@pytest.mark.parametrize("regime", FAMILIES)
def test_side_stream(gpu, regime):
    x1, x2 = regime_points(regime, gpu)
    late = torch.zeros_like(x1)
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        both_passes(late, x2)  # loading a kernel and growing the allocator's pool may synchronise
        torch.cuda._sleep(30_000_000)  # a launch on any other stream would now overtake the copy
        found = both_passes(late.copy_(x1), x2)
    torch.cuda.synchronize()
    assert_right(x1, x2, 2, *found)


@pytest.mark.parametrize(("dtype", "p"), [(torch.float32, 2), (torch.float16, 3)], ids=str)
@pytest.mark.parametrize("regime", ["narrow-shifted-stores", "few-rows", "long-rows"])
def test_graph_replays_on_new_data(gpu, regime, dtype, p):
    x1, x2 = regime_points(regime, gpu, dtype)
    grad_output = torch.randn_like(cdist(x1, x2))
    graph = torch.cuda.CUDAGraph()
    with tiny_limits():
        both_passes(x1, x2, p, grad_output)
        with torch.cuda.graph(graph):
            found = both_passes(x1, x2, p, grad_output)
    # Data that needs rescaling shows that the choice is made on the device, at each replay.
    for scale in (1, 1e-25 if dtype == torch.float32 else 3):
        for x in (x1, x2):
            x.normal_().mul_(scale)
        graph.replay()
        assert_right(x1, x2, p, *found)


@pytest.mark.parametrize("shape", [(4099, 4101, 129), (200_003, 65, 127)], ids=str)
def test_overlapping_launches_all_end_before_later_work(gpu, shape):
    if not is_hopper():
        pytest.skip("these shapes overlap on sm_90")
    x1, x2 = points(gpu, *shape)
    # Pairs of these rows are redone, which makes the last blocks of the last launch but one the slowest.
    x1[-400:-270] *= 1e-25
    x2[::64] *= 1e-25
    grad_output, graph = torch.randn(shape[:2], device=gpu), torch.cuda.CUDAGraph()
    with limits(launch_ms=2):
        assert "overlapping" in str(explain(x1, x2, 3))
        eager = both_passes(x1, x2, 3, grad_output)
        with torch.cuda.graph(graph):
            captured = both_passes(x1, x2, 3, grad_output)
    graph.replay()
    assert_sample(x1, x2, 3, *eager)
    assert all(map(torch.equal, (eager[0], *eager[2]), (captured[0], *captured[2])))


@pytest.mark.parametrize("p", [2, 3])
@pytest.mark.parametrize(("ours", "reference", "sides"), [(cdist, formula.cdist, 2), (pdist, formula.pdist, 1)])
def test_graph_captures_second_derivatives(gpu, ours, reference, sides, p):
    ours, reference = functools.partial(ours, p=p), functools.partial(reference, p=p)
    inputs, directions = (points(gpu, 131, 150, 9)[:sides] for _ in range(2))
    arguments = inputs, torch.randn_like(ours(*inputs)), directions
    graph = torch.cuda.CUDAGraph()
    with tiny_limits():
        formula.second_order(ours, *arguments)
        with torch.cuda.graph(graph):
            found = formula.second_order(ours, *arguments)
    inputs[0].normal_()
    graph.replay()
    formula.assert_matches(found, formula.second_order(reference, *formula.in_float64(arguments)), torch.float32)


@pytest.mark.parametrize("k", [5, 140])
def test_graph_replays_a_search_on_new_lengths(gpu, k):
    x1, x2 = points(gpu, 70, 301, 3, batch=(2,))
    lengths, grad_output = torch.tensor([301, 301], device=gpu), torch.randn(2, 70, k, device=gpu)

    def run():
        leaves = x1.detach().requires_grad_(), x2.detach().requires_grad_()
        found = knn(*leaves, k, lengths2=lengths)
        return found, torch.autograd.grad(found.distances, leaves, grad_output)

    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found, gradients = run()
    x2.normal_()
    lengths.copy_(torch.tensor([3, 200]))
    graph.replay()
    assert_neighbours(found, x1, x2, k, lengths2=lengths)
    assert_edge_gradients(gradients, x1, x2, (grad_output, found.indices))


def test_inputs_on_another_gpu(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with torch.cuda.device(0):
        check(*points("cuda:1", 131, 70, 19))
        assert torch.cuda.current_device() == 0
