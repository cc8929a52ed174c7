"""Beyond inputs, output and gradients, a call takes only its workspace and one copy of each input that needs one."""

import functools
import gc
import itertools
import math

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from support import formula, reductions
from support.checks import GIB, MIB, assert_sample, both_passes, check, pdist_passes, points, require_gpu_memory
from support.neighbours import assert_sampled_neighbours
from support.reductions import kernel_call, logsumexp_call
from torch_cdist_safe import Index, cdist, knn, limits, nearest_both, pdist


@pytest.fixture(autouse=True)
def _nothing_freed_late():
    """Earlier tensors that the collector or autograd's thread frees during a call would hide some of its memory."""
    gc.disable()
    with torch.autograd.set_multithreading_enabled(False):
        yield
    gc.enable()


def peak_bytes(call, device):
    """Returns the most memory that the call held at once, and its result."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        result = call()
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before, result
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as profiler:
        result = call()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]")), result


def check_memory(x1, x2, p, copies=0):
    """With the grad_output that .sum() gives, which must never be materialised."""
    device, allowed = x1.device.type, limits().workspace_bytes + copies
    peak, result = peak_bytes(lambda: cdist(x1, x2, p), device)
    assert result.nbytes <= peak <= result.nbytes + allowed, f"forward, p={p}"
    grad_output = x1.new_ones(()).expand(result.shape)
    peak, found = peak_bytes(lambda: both_passes(x1, x2, p, grad_output), device)
    assert peak <= result.nbytes + x1.nbytes + x2.nbytes + allowed, f"backward, p={p}"
    return found


@pytest.mark.parametrize(
    ("shape1", "shape2"),
    [
        ((1100, 3), (1000, 3)),
        ((700, 20), (600, 20)),
        ((3, 12), (100003, 12)),
        ((4, 200003), (5, 200003)),
        ((200, 1, 128), (200, 128)),
        ((40, 1, 5, 64), (50, 4, 64)),
    ],
    ids=str,
)
def test_smallest_workspace(device, shape1, shape2):
    x1, x2 = torch.randn(shape1, device=device), torch.randn(shape2, device=device)
    with limits(workspace_bytes=MIB):
        for p in (1, 2, math.inf):
            check_memory(x1, x2, p)


def test_one_copy_of_inputs_that_need_one(device):
    x1, x2 = points(device, 7, 30011, 24)
    with limits(workspace_bytes=MIB):
        check_memory(x1, x2.mT.contiguous().mT, 2, copies=x2.nbytes)
        for p in (1, 2):
            check_memory(x1.half(), x2.half(), p, copies=x1.nbytes + x2.nbytes)


def test_half_types_hold_no_float32_matrix(device):
    x1, x2 = points(device, 1100, 1000, 3, torch.float16)
    with limits(workspace_bytes=MIB):
        check_memory(x1, x2, 2, copies=2 * (x1.nbytes + x2.nbytes))


def test_expanded_input_is_cast_without_its_repeats(device):
    x1, x2 = points(device, 1, 2000, 128, torch.float16)
    with limits(workspace_bytes=MIB):
        peak, result = peak_bytes(lambda: cdist(x1, x2.expand(20, -1, -1)), device)
    assert peak <= result.nbytes + 2 * (x1.nbytes + x2.nbytes) + MIB


def test_broadcast_input_that_torch_expands(device):
    """torch.cdist takes 197 MiB for this result of 1.5 MiB."""
    x1, x2 = torch.randn(200, 1, 128, device=device), torch.randn(2000, 128, device=device)
    assert peak_bytes(lambda: cdist(x1, x2, 1), device)[0] < 16 * MIB


@pytest.mark.huge
@pytest.mark.parametrize(("shape", "p"), [((8192, 8192, 512), 1), ((133, 972800, 12), 2)], ids=str)
def test_backward_for_which_torch_takes_gigabytes(gpu, shape, p):
    require_gpu_memory(4 * GIB)
    x1, x2 = points(gpu, *shape)
    assert_sample(x1, x2, p, *check_memory(x1, x2, p))


def test_knowledge_graph_scores_take_under_300_mib(gpu):
    x1, x2 = points(gpu, 512, 14541, 200)
    peak, _ = peak_bytes(lambda: both_passes(x1, x2, 1), gpu)
    assert peak < 300 * MIB


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_pdist_holds_no_square_matrix(device, dtype):
    x = torch.randn(1500, 3, device=device, dtype=dtype)
    grad_output = x.new_ones(()).expand(math.comb(1500, 2))
    with limits(workspace_bytes=MIB):
        peak, (result, _, _) = peak_bytes(lambda: pdist_passes(x, 2, grad_output), device)
    assert peak <= result.nbytes + 3 * x.nbytes + MIB


@pytest.mark.parametrize("p", [1.5, 2.0])
@pytest.mark.parametrize("shapes", [((300, 40), (301, 40)), ((9, 1, 20, 64), (7, 30, 64)), ((400, 8),)], ids=str)
def test_jvps_and_vjps_keep_to_the_workspace(device, shapes, p):
    inputs = [torch.randn(shape, device=device) for shape in shapes]
    distances = cdist(*inputs, p) if len(inputs) == 2 else pdist(*inputs, p)
    x, along = ([*sides, None][:2] for sides in (inputs, [x.unsqueeze(-3) for x in inputs]))
    ops, grad_output = torch.ops.torch_cdist_safe, distances.new_ones(()).expand(distances.shape)
    jvp = functools.partial(ops._push, *x, distances, *along, p, True, False)
    vjp = functools.partial(ops._pull, grad_output, *x, distances, p, True, False, True, len(inputs) == 2, *along)
    with limits(workspace_bytes=MIB):
        jvp()  # cuBLAS takes scratch of its own on first use
        assert peak_bytes(jvp, device)[0] <= distances.nbytes + MIB
        assert peak_bytes(vjp, device)[0] <= sum(x.nbytes for x in inputs) + MIB


def check_penalty_memory(x1, x2, p):
    grad_output, directions = x1.new_ones(()).expand(len(x1), len(x2)), (torch.randn_like(x1), torch.randn_like(x2))
    function = functools.partial(cdist, p=p)
    peak, found = peak_bytes(lambda: formula.second_order(function, (x1, x2), grad_output, directions), x1.device.type)
    assert peak <= 5 * found[0].nbytes + 4 * (x1.nbytes + x2.nbytes) + limits().workspace_bytes
    rows = [0, len(x1) // 2, len(x1) - 1]
    sample = formula.in_float64(((x1[rows], x2), grad_output[rows], (directions[0][rows], directions[1])))
    expected = formula.second_order(functools.partial(formula.cdist, p=p), *sample)
    formula.assert_matches([x[rows] for x in found[:2]], expected[:2], torch.float32)


@pytest.mark.parametrize("p", [2, 3])
def test_gradient_penalty_takes_a_few_outputs(p):
    with limits(workspace_bytes=MIB):
        check_penalty_memory(*points("cpu", 500, 501, 16), p)


@pytest.mark.huge
@pytest.mark.parametrize("p", [1, 2, 3])
def test_large_gradient_penalty_takes_a_few_outputs(gpu, p):
    require_gpu_memory(4 * GIB)
    check_penalty_memory(*points(gpu, 8192, 8192, 512), p)


def check_search_memory(x1, x2, k, copies=0):
    x1, x2 = x1.requires_grad_(), x2.requires_grad_()
    device, allowed = x1.device.type, limits().workspace_bytes + copies
    peak, found = peak_bytes(lambda: knn(x1, x2, k), device)
    assert peak <= found.distances.nbytes + found.indices.nbytes + allowed, "forward"
    grad_output = x1.new_ones(()).expand(found.indices.shape)
    peak, gradients = peak_bytes(lambda: torch.autograd.grad(found.distances, (x1, x2), grad_output), device)
    assert peak <= x1.nbytes + x2.nbytes + allowed, "backward"
    return found, gradients


@pytest.mark.parametrize(
    ("shape1", "shape2", "k", "dtype"),
    [
        ((1500, 3), (1000, 3), 16, torch.float32),
        ((50_000, 1), (3, 1), 1, torch.float64),
        ((2, 12), (100_003, 12), 100, torch.float32),
        ((100, 2), (1500, 2), 200, torch.float32),
        ((1, 2), (30_000, 2), 12_000, torch.float64),
        ((40, 1, 2, 64), (5, 100, 64), 3, torch.float32),
        ((100, 64), (9000, 64), 4, torch.float16),
    ],
    ids=str,
)
def test_search_in_the_smallest_workspace(device, shape1, shape2, k, dtype):
    x1, x2 = (torch.randn(shape, device=device, dtype=dtype) for shape in (shape1, shape2))
    with limits(workspace_bytes=MIB):
        check_search_memory(x1, x2, k, copies=2 * x1.nbytes if dtype == torch.float16 else 0)


@pytest.mark.parametrize("batch", [(), (3,)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("metric", ["euclidean", "correlation", "inner_product"])
def test_the_gradient_of_few_queries_copies_no_half_rows(device, metric, dtype, batch):
    x1 = torch.randn(*batch, 5, 64, device=device, dtype=dtype, requires_grad=True)
    x2 = torch.randn(9000, 64, device=device, dtype=torch.float16).expand(*batch, -1, -1)
    lengths, weights = torch.tensor(4, device=device), torch.randn(*batch, 5, 7, device=device, dtype=dtype)

    def peak_and_gradient(rows):
        distances = Index(rows, metric=metric).knn(x1, 7, lengths1=lengths).distances
        return peak_bytes(lambda: torch.autograd.grad(distances, x1, weights)[0], device)

    (peak, found), (_, expected) = map(peak_and_gradient, (x2, x2.detach().requires_grad_()))
    assert peak < 9000 * 64
    assert found[..., :4, :].all() and torch.equal(found, expected)


def _second_derivative(distances, leaves):
    gradient = torch.autograd.grad(distances.sum(), leaves[0], create_graph=True)[0]
    return torch.autograd.grad(gradient.square().sum(), leaves[0])


USES_OF_HALF_ROWS = {
    "forward": lambda search, x1, x2: search(x1),
    "backward": lambda search, x1, x2: torch.autograd.grad(search(x1).sum(), x1),
    "backward of both": lambda search, x1, x2: torch.autograd.grad(search(x1).sum(), (x1, x2)),
    "compiled backward": lambda search, x1, x2: torch.autograd.grad(search(x1).sum(), x1),
    "second derivative": lambda search, x1, x2: _second_derivative(search(x1), [x1]),
    "forward mode": lambda search, x1, x2: torch.func.jvp(search, (x1,), (x1,)),
    "torch.func.grad": lambda search, x1, x2: torch.func.grad(lambda x: search(x).sum())(x1),
}


@pytest.mark.parametrize("use", USES_OF_HALF_ROWS)
@pytest.mark.parametrize("metric", ["euclidean", "cityblock", "correlation"])
@pytest.mark.parametrize("name", ["knn", "ragged", "radius"])
def test_half_rows_are_never_copied(device, fresh_compiler, name, metric, use):
    x1 = torch.randn(5, 256, device=device, requires_grad=True)
    x2 = torch.randn(12_000, 256, device=device, dtype=torch.bfloat16, requires_grad=use == "backward of both")
    ptr1, ptr2 = (torch.tensor([0, 2, len(x)], device=device) if name == "ragged" else None for x in (x1, x2))
    index = Index(x2, metric=metric, ptr2=ptr2)

    def search(x):
        return (index.radius(x, 1e9, k=7, capacity=35) if name == "radius" else index.knn(x, 2, ptr1=ptr1)).distances

    search = torch.compile(search, backend="aot_eager", fullgraph=True) if use == "compiled backward" else search
    with limits(workspace_bytes=MIB):
        USES_OF_HALF_ROWS[use](search, x1, x2)
        peak = peak_bytes(lambda: USES_OF_HALF_ROWS[use](search, x1, x2), device)[0]
    assert peak < x2.nbytes * x2.requires_grad + 1.5 * MIB


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("shape", [(300_000, 16), (40, 100_000)], ids=str)
def test_narrow_and_very_wide_half_rows_are_not_copied(device, shape, metric):
    x1, x2 = points(device, 1, *shape)
    index = Index(x2.half(), metric=metric)
    with limits(workspace_bytes=MIB):
        for search in (lambda: index.knn(x1, 3), lambda: index.radius(x1, 1e9, k=3)):
            assert peak_bytes(search, device)[0] < 2 * MIB


def test_cosine_does_not_expand_a_batch(device):
    x1, x2 = points(device, 4, 1000, 64)
    x1, repeated = x1.repeat(50, 1, 1), x2.expand(50, -1, -1)
    for call in (functools.partial(knn, k=3), lambda *x, metric: (cdist(*x, metric=metric),)):
        with limits(workspace_bytes=MIB):
            peak, found = peak_bytes(functools.partial(call, x1, repeated, metric="cosine"), device)
        assert peak < 3 * MIB
        torch.testing.assert_close(found, call(x1, x2, metric="cosine"))


@pytest.mark.parametrize("batch", [(), (4,)], ids=str)
@pytest.mark.parametrize("workspace", [16 * MIB, 8 * MIB], ids=["whole", "in-parts"])
def test_search_whose_sort_just_fits(gpu, batch, workspace):
    with limits(workspace_bytes=workspace * math.prod(batch)):
        check_search_memory(*points(gpu, 15000, 40000, 8, batch=batch), 8)


def test_chamfer_loss_holds_no_matrix(device):
    x1, x2 = (x.requires_grad_() for x in points(device, 3000, 3001, 3, batch=(2,)))

    def step():
        found = nearest_both(x1, x2)
        (found.distances1.mean() + found.distances2.mean()).backward()

    with limits(workspace_bytes=MIB):
        assert peak_bytes(step, device)[0] < 2 * MIB


@pytest.mark.huge
@pytest.mark.parametrize(
    ("shape", "k"), [((10**6, 10**6, 3), 16), ((1, 10**7, 3), 10), ((2, 10**7, 32), 3000)], ids=str
)
def test_searches_whose_matrix_is_large(gpu, shape, k):
    require_gpu_memory(24 * GIB)
    x1, x2 = points(gpu, *shape)
    found, gradients = check_search_memory(x1, x2, k)
    assert_sampled_neighbours(found, x1, x2, k)
    directions = torch.nn.functional.normalize(x1.detach().double()[:, None] - x2.detach()[found.indices], dim=-1)
    choosers = found.indices.flatten()
    of_x2 = torch.zeros_like(x2, dtype=torch.float64).index_add_(0, choosers, directions.flatten(0, 1), alpha=-1)
    assert ((gradients[0] - directions.sum(1)).abs() <= 1e-5 * k).all()
    assert ((gradients[1] - of_x2).abs() <= 1e-5 * choosers.bincount(minlength=len(x2))[:, None]).all()


def test_output_too_large_is_refused_and_the_process_goes_on(device):
    point = torch.zeros(1, 3, device=device)
    with pytest.raises(torch.OutOfMemoryError):
        cdist(point.expand(2**24, 3), point.expand(2**24, 3))
    with pytest.raises(RuntimeError, match="overflow"):
        cdist(point.expand(2**40, 3), point.expand(2**40, 3))
    check(*points(device, 5, 6, 3))


@pytest.mark.parametrize("shape", [(1000, 1100, 3), (600, 700, 17), (5, 100_003, 2), (2, 3, 50_003)], ids=str)
def test_reductions_hold_no_matrix(device, shape):
    x1, x2 = points(device, *shape)
    v, one = torch.randn_like(x2[:, 0]), x1.new_ones(())
    for call, scale in ((kernel_call, one), (kernel_call, torch.ones_like(x1[0])), (logsumexp_call, one)):
        inputs = x1, x2, v, scale
        with limits(workspace_bytes=MIB):
            peak, found = peak_bytes(
                functools.partial(reductions.both_passes, call, inputs, one.expand(len(x1))), device
            )
        # Each pass of logsumexp also keeps two numbers for each row.
        assert peak <= MIB + 5 * found[0].nbytes + sum(x.nbytes for x in inputs)


@pytest.mark.parametrize("shape", [(100, 110, 1), (1, 2, 10_007)], ids=str)
def test_second_derivatives_of_reductions_hold_no_matrix(device, shape):
    x1, x2 = points(device, *shape)
    inputs = x1, x2, torch.randn_like(x2[:, 0]), x1.new_ones(())
    for call in (kernel_call, functools.partial(logsumexp_call, p=3, squared=False)):
        with limits(workspace_bytes=MIB):
            peak, _ = peak_bytes(functools.partial(formula.second_order, call, inputs, x1[:, 0], inputs), device)
        # The gradients, the stacked directions, and the result with its float64 totals.
        assert peak <= MIB + 5 * sum(x.nbytes for x in inputs)
