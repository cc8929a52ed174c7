"""An Index gives the results of knn and radius, whatever happens to it and to its rows."""

import copy
import io
import math
import pickle
from pathlib import Path

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from support.allocations import recorded_allocations
from support.cards import has_gemm
from support.checks import kernels_of, points, switch_planner, tiny_limits
from support.devices import native_ops_called
from support.spatial import assert_same_bits, offsets, tree
from torch_cdist_safe import Index, knn, limits, radius

SAVED = Path(__file__).parents[1] / "integration" / "format_2"
METRICS = ["euclidean", "cityblock", "hamming", "cosine", "correlation", "inner_product"]


@pytest.fixture(autouse=True)
def _with_trees():
    with tree(True):
        yield


def assert_is_knn(index, x1, **options):
    assert_same_bits(index.knn(x1, 4), knn(x1, index.x2, 4, **options))


@pytest.mark.sanitize
@pytest.mark.parametrize("d", [3, 16, 20])
@pytest.mark.parametrize("metric", METRICS)
def test_same_results_and_gradients(device, metric, d):
    x1, x2 = (x.requires_grad_() for x in points(device, 40, 300, d))
    labels1, labels2 = (torch.randint(3, (n,), device=device) for n in (40, 300))
    for ptr1, ptr2 in ((None, None), (offsets([30, 10], device), offsets([3, 297], device))):
        for rows in (x2, x2.detach()):
            index, batch = Index(rows, metric=metric, ptr2=ptr2, labels2=labels2), {"ptr1": ptr1, "ptr2": ptr2}
            found = index.knn(x1, 5, ptr1=ptr1, labels1=labels1)
            expected = knn(x1, rows, 5, metric=metric, labels1=labels1, labels2=labels2, **batch)
            assert_same_bits(found, expected)
            wanted, weights = [x for x in (x1, rows) if x.requires_grad], torch.rand_like(found.distances)
            assert_same_bits(*(torch.autograd.grad(lists.distances, wanted, weights) for lists in (found, expected)))
            if metric != "inner_product":
                r = found.distances[:, 1].median().item()
                assert_same_bits(index.radius(x1, r, ptr1=ptr1, k=7), radius(x1, rows, r, metric=metric, k=7, **batch))


def test_query_side_options(device):
    x2, cell = torch.rand(200, 2, device=device), torch.eye(2, device=device)
    index, x1 = Index(x2), torch.rand(3, 20, 2, device=device)
    assert_same_bits(index.knn(x2, 3, squared=True, exclude_self=True), knn(x2, x2, 3, squared=True, exclude_self=True))
    assert_same_bits(index.radius(x2, 0.2, cell=cell, capacity=900), radius(x2, x2, 0.2, cell=cell, capacity=900))
    lengths = torch.tensor([20, 0, 7], device=device)
    assert_same_bits(index.knn(x1, 3, lengths1=lengths), knn(x1, x2, 3, lengths1=lengths))
    for rows in (x2, x2[:0], x2.view(2, 1, 100, 2)):
        assert_is_knn(Index(rows, 3), x1, p=3)
    assert_same_bits(torch.vmap(lambda x: index.knn(x, 4).distances)(x1), knn(x1, x2, 4).distances)


def test_rows_are_prepared_once(device):
    x1, x2 = points(device, 2, 5000, 3)
    index = Index(x2, metric="cosine")
    with recorded_allocations() as made:
        index.knn(x1, 2)
    assert max(torch.Size(sizes).numel() for sizes, dtype in made if dtype != torch.uint8) <= 6
    assert sum(dtype == torch.uint8 and 60000 < sizes[0] < 100000 for sizes, dtype in made) == 0


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_it_follows_every_change_of_its_rows(device, metric):
    x1, x2 = points(device, 9, 100, 3)
    index = Index(x2, metric=metric)
    x2[:50].neg_()
    assert_is_knn(index, x1, metric=metric)
    index.x2 = x2[::2]
    assert_is_knn(index, x1, metric=metric)
    assert_is_knn(index.double(), x1.double(), metric=metric)
    assert_is_knn(index.cpu(), x1.double().cpu(), metric=metric)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_it_follows_an_optimiser(device, metric, fused):
    x1, x2 = points(device, 9, 100, 3)
    index = Index(torch.nn.Parameter(x2, requires_grad=False), metric=metric).requires_grad_()
    optimizer = torch.optim.SGD(index.parameters(), lr=0.5, fused=fused)
    for _ in range(2):
        index.knn(x1, 4).distances.sum().backward()
        optimizer.step()
        with torch.no_grad():
            assert_is_knn(index, x1, metric=metric)
    assert_is_knn(index.requires_grad_(False), x1, metric=metric)


def test_inference_mode(device):
    x1, x2 = points(device, 9, 100, 3)
    with torch.inference_mode():
        index, inside = Index(x2, metric="cosine"), Index(x2.clone(), metric="cosine")
        assert_is_knn(inside, x1, metric="cosine")
        inside.load_state_dict(Index(-x2, metric="cosine").state_dict())
        assert_is_knn(inside, x1, metric="cosine")
    assert torch.autograd.grad(index.knn(x1.requires_grad_()).distances.sum(), x1)[0].any()


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner_product"])
def test_float32_queries_against_half_rows(device, metric):
    x1, x2 = points(device, 9, 100, 3)
    index = Index(x2, metric=metric).half()
    assert_same_bits(index.knn(x1, 4), knn(x1, x2.half().float(), 4, metric=metric))
    assert_is_knn(index, x1.half(), metric=metric)


def test_only_the_arguments_are_stored(device):
    x1, x2 = points(device, 9, 3000, 3)
    index = Index(x2, metric="cosine", labels2=torch.zeros(3000, dtype=torch.uint8, device=device))
    assert list(index.state_dict()) == ["x2", "labels2", "_extra_state"]
    assert len(pickle.dumps(index)) < 3000 * 13 + 3000
    stored = io.BytesIO()
    torch.save(index.state_dict(), stored)
    other = Index(torch.zeros_like(x2), labels2=index.labels2.clone())
    other.load_state_dict(torch.load(io.BytesIO(stored.getvalue()), weights_only=True))
    for loaded in (other, pickle.loads(pickle.dumps(index)), copy.deepcopy(index)):
        assert_is_knn(loaded, x1, metric="cosine")
    with pytest.raises(ValueError, match="up to format 1, but this one has 2"):
        other.set_extra_state({"format": 2})


def test_the_options_are_stored_as_a_tensor():
    stored = torch.tensor(list(b'{"format": 1, "p": Infinity, "metric": null}'), dtype=torch.uint8)
    assert torch.equal(Index(torch.eye(2), math.inf).state_dict()["_extra_state"], stored)
    index = Index(torch.zeros(2, 2), metric="cosine")
    index.load_state_dict({"x2": torch.eye(2), "_extra_state": stored})
    assert index.knn(torch.tensor([[4.0, 2]])).distances.item() == 3


def test_what_an_earlier_release_saved_opens():
    whole, state = torch.load(SAVED / "index.pt", weights_only=False), torch.load(SAVED / "index_state.pt")
    restored = Index(state["x2"], ptr2=state["ptr2"], labels2=state["labels2"])
    restored.load_state_dict(state)
    for index in (whole, restored):
        assert index.x2.tolist() == [[1, 0], [1, 1], [0, 2], [-3, 0]] and "metric='cosine'" in repr(index)
        found = index.knn(torch.eye(2), 2, ptr1=torch.tensor([0, 1, 2]), labels1=torch.tensor([7, 9]))
        assert found.indices.tolist() == [[1, 2], [3, -1]]


def test_a_graph_holds_only_the_rows(device, fresh_compiler):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.index = Index(torch.randn(100, 3, device=device), metric="cosine")

        def forward(self, x):
            return self.index.knn(x, 4)

    model, x = Model(), torch.randn(9, 3, device=device)
    program = torch.export.export(model, (x,))
    assert not any(torch.is_tensor(constant) for constant in program.constants.values())
    for function in (program.module(), torch.compile(model, fullgraph=True, backend="aot_eager")):
        assert_same_bits(function(x), model(x))


def test_make_fx_keeps_nothing_of_its_example(device):
    x1, x2 = points(device, 4, 50, 3)
    index = Index(x2, metric="cosine")
    graph = make_fx(lambda x: index.knn(x, 4))(x1)
    x2.neg_()
    assert_same_bits(graph(x1), index.knn(x1, 4))
    graph = make_fx(lambda a, b: knn(a, b, 4, metric="cosine"))(x1, x2.expand(2, -1, -1))
    assert_same_bits(graph(x1, torch.stack([x2, -x2])), knn(x1, torch.stack([x2, -x2]), 4, metric="cosine"))


def test_symbolic_trace_records_the_searches(device):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.index = Index(torch.nn.Parameter(torch.randn(100, 3, device=device)))

        def forward(self, x):
            return self.index.knn(x, 4, squared=True).distances, self.index.radius(x, 0.8, k=3).edge_index

    model, x = Model(), torch.randn(9, 3, device=device)
    traced = torch.fx.symbolic_trace(model)
    for module in (traced, pickle.loads(pickle.dumps(traced))):
        assert_same_bits(module(x), model(x))


def test_an_error_names_the_shape_of_the_rows():
    with pytest.raises(RuntimeError, match=r"shapes \(3,\) and \(100, 3\)"):
        Index(torch.randn(100, 3), metric="cosine").knn(torch.randn(3))


def test_a_cuda_graph_replays_on_new_rows(gpu):
    x1, x2 = points(gpu, 40, 3000, 3)
    index, graph = Index(x2, metric="cosine"), torch.cuda.CUDAGraph()
    index.knn(x1, 4)
    x2.normal_()
    with torch.cuda.graph(graph):
        found = index.knn(x1, 4)
    assert_is_knn(index, x1, metric="cosine")  # a capture computes nothing, so it must leave nothing prepared
    with torch.cuda.graph(later := torch.cuda.CUDAGraph()):
        found_later = index.knn(x1, 4)
    x2.normal_()
    for replayed, lists in ((graph, found), (later, found_later)):
        replayed.replay()
        assert_same_bits(lists, knn(x1, x2, 4, metric="cosine"))


def test_a_search_waits_for_rows_that_another_stream_prepares(gpu):
    x1, x2 = points(gpu, 40, 3000, 3)
    index, streams = Index(x2, metric="cosine"), (torch.cuda.Stream(), torch.cuda.Stream())
    # The first round loads the kernels and grows the allocator's pools, which may synchronise.
    for _ in range(2):
        x2.normal_()
        torch.cuda.synchronize()
        with torch.cuda.stream(streams[0]):
            torch.cuda._sleep(100_000_000)
            index.knn(x1, 4)
        with torch.cuda.stream(streams[1]):
            found = index.knn(x1, 4)
        torch.cuda.synchronize()
        assert_same_bits(found, knn(x1, x2, 4, metric="cosine"))


def test_a_device_without_kernels(without_kernels):
    x1, x2 = points("cpu", 9, 100, 3)
    with native_ops_called() as called:
        assert_is_knn(Index(x2, metric="cosine"), x1, metric="cosine")
    assert not called


@pytest.mark.sanitize
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner_product"])
def test_packed_rows_give_the_same_results(device, metric):
    """With small limits, the rows are packed and searched in several chunks."""
    x1, x2 = points(device, 70, 2500, 70)
    x1, x2 = torch.stack([x1, x2[:70]]) + 5, x2 + 5
    x2[7], x2[900:1400] = math.nan, x2[3]
    lengths = torch.tensor([70, 31], device=device)
    switch_planner(prefers_gemm=True)
    for setting in (limits, tiny_limits):
        with setting():
            index = Index(x2, metric=metric)
            for k in (3, 140):
                found, expected = (
                    index.knn(x1, k, lengths1=lengths),
                    knn(x1, x2, k, lengths1=lengths, metric=metric),
                )
                torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner_product"])
@pytest.mark.parametrize(("m", "k"), [(1, 5), (1, 700), (19, 300)])
def test_few_queries_split_the_packed_rows(device, metric, m, k):
    x1, x2 = points(device, m, 50_021, 40)
    x2[-300:] = x2[:300]
    expected = knn(x1, x2, k, metric=metric)
    switch_planner(prefers_gemm=True, merges_runs=True)
    assert_same_bits(Index(x2, metric=metric).knn(x1, k), expected)


def test_a_search_packs_only_the_queries(gpu):
    x1, x2 = points(gpu, 300, 5000, 64)
    if not has_gemm():
        pytest.skip("the GEMM needs sm_80")
    switch_planner(prefers_gemm=True)
    index = Index(x2)
    plain, prepared = kernels_of(lambda: knn(x1, x2, 3)), kernels_of(lambda: index.knn(x1, 3))
    assert "find_centres" in plain and "find_centres" not in prepared and "group_min_gemm" in prepared
