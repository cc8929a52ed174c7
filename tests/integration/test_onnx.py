"""Both ONNX exporters take every function, through torch's own ops."""

import contextlib
import math

import pytest
import torch

from support import formula, oracle
from support.checks import NORMS, points
from support.neighbours import assert_neighbours
from torch_cdist_safe import (
    Index,
    cdist,
    chamfer_distance,
    kernel_matmul,
    knn,
    knn_graph,
    logsumexp,
    nearest_both,
    patch,
    pdist,
    radius,
)

pytest.importorskip("onnxscript")
onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


@pytest.fixture(params=["legacy", "dynamo"])
def export(request, tmp_path):
    """Gives a function that runs the exported model. With free_sizes, it takes any rows and width."""

    def exported(function, inputs, free_sizes=False):
        path, names = str(tmp_path / "model.onnx"), [f"input{place}" for place in range(len(inputs))]
        options = {"dynamo": request.param == "dynamo"}
        free = [[x.dim() - 2, x.dim() - 1] if x.is_floating_point() else [] for x in inputs]
        if free_sizes and options["dynamo"]:
            options["dynamic_shapes"] = (tuple(dict.fromkeys(dims, torch.export.Dim.DYNAMIC) for dims in free),)
        elif free_sizes:
            options["dynamic_axes"] = {
                name: {d: f"{name}_{d}" for d in dims} for name, dims in zip(names, free, strict=True)
            }
        torch.onnx.export(Calls(function).eval(), tuple(inputs), path, input_names=names, **options)
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

        def run(*inputs):
            feed = {name: x.numpy() for name, x in zip(names, inputs, strict=True)}
            return [torch.from_numpy(result) for result in session.run(None, feed)]

        return run

    return exported


def assert_nearest_both(found, x1, x2, lengths1=None, lengths2=None, **options):
    lists = [result.unsqueeze(-1) for result in found]
    assert_neighbours(lists[:2], x1, x2, 1, lengths1=lengths1, lengths2=lengths2, **options)
    assert_neighbours(lists[2:], x2, x1, 1, lengths1=lengths2, lengths2=lengths1, **options)


def test_cdist_gives_what_torch_cdist_gives(export):
    x1, x2 = points("cpu", 30, 31, 3)
    with patch():
        run = export(lambda a, b: (torch.cdist(a, b), cdist(a, b, squared=True)), (x1, x2))
    for found, squared in zip(run(x1, x2), (False, True), strict=True):
        torch.testing.assert_close(found.double(), oracle.distances(x1, x2, squared=squared), rtol=1e-3, atol=0)


def test_every_norm(export):
    x1, x2 = (x + 100 for x in points("cpu", 6, 7, 3))
    x2[5] = x2[2] = x1[0]
    run = export(
        lambda a, b: [x for p in NORMS for x in (*knn(a, b, 3, p), pdist(b, p), cdist(a, b, p, squared=p == 2))],
        (x1, x2),
    )
    found = iter(run(x1, x2))
    i, j = torch.triu_indices(7, 7, 1)
    for p in NORMS:
        assert_neighbours((next(found), next(found)), x1, x2, 3, p)
        oracle.assert_distances(next(found), oracle.distances(x2, x2, p)[i, j], p)
        oracle.assert_values(next(found), x1, x2, p, squared=p == 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16], ids=str)
def test_padded_batches_of_other_sizes(export, dtype):
    def model(x1, x2, lengths1, lengths2):
        options = {"lengths1": lengths1, "lengths2": lengths2, "squared": True}
        return *knn(x1, x2, 8, exclude_self=True, **options), *nearest_both(x1, x2, **options), pdist(x1)

    lengths = {"lengths1": torch.tensor([9, 2, 3]), "lengths2": torch.tensor([0, 4, 99], dtype=torch.int32)}
    run = export(model, (*points("cpu", 5, 6, 4, dtype, (3,)), *lengths.values()), free_sizes=True)
    for m, n in ((4, 5), (11, 20)):
        x1, x2 = points("cpu", m, n, 4, dtype, (3,))
        x2[1, 4:] = math.nan
        found = run(x1, x2, *lengths.values())
        assert_neighbours(found[:2], x1, x2, 8, squared=True, exclude_self=True, **lengths)
        assert_nearest_both(found[2:6], x1, x2, squared=True, **lengths)
        assert found[6].dtype == dtype
        oracle.assert_distances(found[6], formula.pdist(x1.double()))


def test_wide_rows_are_summed_in_slices(export, tmp_path):
    x1, x2 = points("cpu", 6, 7, 27)
    run = export(lambda a, b: knn(a, b, 3), (x1, x2))
    assert_neighbours(run(x1, x2), x1, x2, 3)
    graph = onnx.shape_inference.infer_shapes(onnx.load(tmp_path / "model.onnx")).graph
    sizes = [math.prod(dim.dim_value for dim in value.type.tensor_type.shape.dim) for value in graph.value_info]
    assert max(sizes) == 6 * 7 * 10


def test_free_width(export):
    run = export(lambda a, b: knn(a, b, 3), points("cpu", 6, 7, 27), free_sizes=True)
    for width in (2, 27, 40):
        x1, x2 = points("cpu", 5, 9, width)
        assert_neighbours(run(x1, x2), x1, x2, 3)


def test_nan_sorts_after_numbers_and_before_empty_slots(export):
    x1, x2 = points("cpu", 3, 5, 2)
    x2[1, 1], x2[3, 1] = math.nan, math.inf
    run = export(lambda a, b: [x for p in NORMS for x in knn(a, b, 6, p)], (x1, x2))
    found = iter(run(x1, x2))
    for p in NORMS:
        assert_neighbours((next(found), next(found)), x1, x2, 6, p)


def legacy_graph(model, path):
    torch.onnx.export(model, points("cpu", 5, 6, 3), str(path / "model.onnx"), dynamo=False)
    return onnx.load(path / "model.onnx").graph


class OwnNames(torch.nn.Module):
    def forward(self, queries, keys):
        return torch.cdist(queries, keys)


class OurNamesSwapped(torch.nn.Module):
    def forward(self, x2, x1):
        return torch.cdist(x2, x1)


class NoNames(torch.nn.Module):
    def forward(self, *inputs):
        return torch.cdist(*inputs)


@pytest.mark.parametrize("model", [OwnNames, OurNamesSwapped, NoNames])
def test_patch_leaves_the_legacy_graph_and_its_names_alone(model, tmp_path):
    graphs = []
    for scope in (contextlib.nullcontext, patch):
        with scope():
            graphs.append(legacy_graph(model(), tmp_path))
    assert graphs[0] == graphs[1]


@pytest.mark.parametrize("function", [cdist, knn, nearest_both, pdist])
def test_legacy_inputs_have_the_models_names(function, tmp_path):
    class Model(torch.nn.Module):
        def forward(self, queries, keys):
            return (pdist(queries), pdist(keys)) if function is pdist else function(queries, keys)

    assert [value.name for value in legacy_graph(Model(), tmp_path).input] == ["queries", "keys"]


def test_reductions(export):
    def both(x1, x2):
        products = kernel_matmul(x1, x2, x2, "matern52", lengthscale=2.0)
        return products, logsumexp(x1, x2, x2[:, 0], scale=0.5), logsumexp(x1, x2, p=1)

    run = export(both, points("cpu", 5, 6, 3), free_sizes=True)
    inputs = points("cpu", 7, 9, 4)
    formula.assert_matches(run(*inputs), both(*formula.in_float64(inputs)), torch.float32)


def test_spatial_searches(export):
    def searches(x, ptr, batch):
        batched = {"ptr1": ptr, "ptr2": ptr, "exclude_self": True}
        pairs = [*radius(x, x, 1.5, **batched)[:3], *radius(x, x, 2.0, 1, k=2, capacity=30)[:3]]
        return *pairs, *knn(x, x, 3, **batched), knn_graph(x, 2, batch), chamfer_distance(x, x.flip(-1))

    run = export(searches, (torch.randn(12, 2), torch.tensor([0, 5, 12]), torch.arange(12) // 5))
    inputs = torch.randn(12, 2), torch.tensor([0, 9, 12]), torch.arange(12) // 3
    torch.testing.assert_close(run(*inputs), list(searches(*inputs)))


def test_a_model_that_holds_an_index(tmp_path):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.index = Index(torch.randn(20, 3), metric="cosine")

        def forward(self, x):
            return self.index.knn(x, 3)

    model, x, path = Model().eval(), torch.randn(5, 3), str(tmp_path / "model.onnx")
    for dynamo in (False, True):
        torch.onnx.export(model, (x,), path, input_names=["x"], dynamo=dynamo)
        found = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, {"x": x.numpy()})
        torch.testing.assert_close(list(map(torch.from_numpy, found)), list(model(x)))


def test_named_metrics(export):
    def calls(x1, x2, labels):
        lists = knn(x1, x2, 3, metric="inner_product", labels1=labels[:5], labels2=labels)
        angles = knn(x1, x2, 2, metric="correlation").distances, pdist(x1, metric="cosine")
        return *lists, *angles, cdist(x1, x2, metric="cosine"), cdist(x1, x2, metric="hamming")

    run = export(calls, (*points("cpu", 5, 6, 4), torch.arange(6)))
    inputs = *points("cpu", 5, 6, 4), torch.arange(6) % 2
    inputs[0][1] = 0
    torch.testing.assert_close(run(*inputs), list(calls(*inputs)))
