"""Arguments, autocast, tracing and compiling of knn and nearest_both."""

import io
import itertools
import math

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

from support import formula
from support.checks import HALF_TYPES, needs_torchscript, points
from support.neighbours import assert_edge_gradients, assert_neighbours, check_knn, check_nearest_both
from torch_cdist_safe import knn, limits, nearest_both

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.mark.parametrize("search", [knn, nearest_both])
def test_errors_name_the_bad_value(device, search):
    x1, x2 = points(device, 4, 5, 3, batch=(2,))
    lengths = torch.tensor([1, 2], device=device)
    for change, error, message in (
        ({"x2": [1.0]}, TypeError, "x2 .* list"),
        ({"x1": x1[0, 0]}, RuntimeError, r"\(3,\)"),
        ({"x2": x2[..., :2]}, RuntimeError, "3 and 2"),
        ({"x2": x2.double()}, RuntimeError, "float64"),
        ({"x2": x2.half()}, RuntimeError, "float16"),
        ({"x1": x1.long(), "x2": x2.long()}, RuntimeError, "int64"),
        ({"p": "2"}, TypeError, "'2'"),
        ({"p": -1}, RuntimeError, "-1"),
        ({"p": 3, "squared": True}, ValueError, "p is 3"),
        ({"lengths1": [1, 2]}, TypeError, "lengths1 .* list"),
        ({"lengths2": lengths.float()}, RuntimeError, "lengths2 .*float32"),
        ({"lengths2": lengths.bool()}, RuntimeError, "lengths2 .*bool"),
        ({"lengths1": lengths.repeat(2)}, RuntimeError, r"lengths1 .*\(4,\)"),
        ({"lengths2": lengths[None]}, RuntimeError, r"lengths2 .*\(1, 2\)"),
        ({"lengths1": lengths.to("meta")}, RuntimeError, "lengths1 .*meta"),
    ):
        with pytest.raises(error, match=message):
            search(**{"x1": x1, "x2": x2, **change})


def test_k_is_a_whole_number():
    x1, x2 = points("cpu", 4, 5, 3)
    assert_neighbours(knn(x1, x2, np.int32(2), np.float32(1)), x1, x2, 2, 1)
    for k, error in ((-1, ValueError), (2.0, TypeError), (True, TypeError), (None, TypeError)):
        with pytest.raises(error, match=f"but is {k}"):
            knn(x1, x2, k)
    with pytest.raises(torch.OutOfMemoryError):
        knn(x1, x2, 2**50)
    with pytest.raises(RuntimeError, match=f"k .*{2**63}"):
        knn(x1, x2, 2**63)


def test_fields_and_defaults():
    x1, x2 = torch.tensor([[0.0, 0.0]]), torch.tensor([[6.0, 8.0], [3.0, 4.0]])
    assert {name: x.tolist() for name, x in knn(x1, x2)._asdict().items()} == {"distances": [[5]], "indices": [[1]]}
    found = {name: x.tolist() for name, x in nearest_both(x1, x2)._asdict().items()}
    assert found == {"distances1": [5], "indices1": [1], "distances2": [10, 5], "indices2": [0, 0]}


@pytest.mark.parametrize("k", [3, 140])
def test_autocast_computes_in_float32(device, k):
    for dtypes in itertools.product((torch.float32, *HALF_TYPES), repeat=2):
        x1, x2 = (x.to(dtype).requires_grad_() for x, dtype in zip(points(device, 9, 150, 20), dtypes, strict=True))
        with torch.autocast(device):
            found = knn(x1, x2, k)
            assert nearest_both(x1, x2).distances2.dtype == torch.float32
            grad_output = torch.randn_like(found.distances)
            found.distances.backward(grad_output)
        assert_neighbours(found, x1.float(), x2.float(), k)
        assert_edge_gradients((x1.grad, None), x1, x2, (grad_output, found.indices))
    with torch.autocast(device):
        check_knn(*points(device, 9, 150, 20, torch.float64), k)


def test_subclasses_are_kept(device):
    class Tagged(torch.Tensor):
        pass

    x1, x2 = points(device, 5, 6, 3)
    found = knn(x1, x2.as_subclass(Tagged), 2, exclude_self=True)
    assert {type(x) for x in (*found, *nearest_both(x1.as_subclass(Tagged), x2))} == {Tagged}
    assert torch.equal(found.indices, knn(x1, x2, 2, exclude_self=True).indices)


def test_meta_and_fake_tensors(device):
    def assert_shapes(where):
        x1 = torch.empty(7, 1, 10**6, 3, device=where, dtype=torch.float16, requires_grad=True)
        x2 = torch.empty(2, 5, 3, device=where, dtype=torch.float16, requires_grad=True)
        found = *knn(x1, x2, 9), *nearest_both(x1, x2)
        assert [x.shape for x in found] == 2 * [(7, 2, 10**6, 9)] + 2 * [(7, 2, 10**6)] + 2 * [(7, 2, 5)]
        assert [x.dtype for x in found] == 3 * [torch.float16, torch.int64]
        sum(x.sum() for x in found[::2]).backward()
        assert (x1.grad.shape, x2.grad.shape) == (x1.shape, x2.shape)

    assert_shapes("meta")
    torch.zeros(1, device=device)  # backward needs the device's context, even on fake tensors
    with FakeTensorMode():
        assert_shapes(device)


def test_inference_mode(device):
    with torch.inference_mode():
        x1, x2 = points(device, 5, 150, 3)
        for k in (2, 140):
            assert_neighbours(knn(x1, x2, k), x1, x2, k)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_device_without_kernels_gets_torch_cdist(without_kernels, dtype):
    x1, x2 = points("cpu", 5, 6, 3, dtype, (3,))
    lengths = torch.tensor([0, 4, 9])
    x2[1, 4:] = math.nan
    for k in (0, 2, 8):
        check_knn(x1, x2, k, exclude_self=True, lengths2=lengths)
    found, _ = check_nearest_both(x1, x2, lengths1=lengths, lengths2=lengths)
    assert "NearestBoth" not in found.distances1.grad_fn.name()


def test_a_device_without_kernels_searches_in_chunks(without_kernels, monkeypatch):
    rows = []
    monkeypatch.setattr(
        "torch_cdist_safe._api.fallback.torch_cdist",
        lambda x1, *rest: rows.append(x1.shape[-2]) or torch.cdist(x1, *rest),
    )
    x1, x2 = points("cpu", 150, 160, 3, batch=(2,))
    with limits(workspace_bytes=2**20):
        check_knn(x1, x2, 3, exclude_self=True, lengths1=torch.tensor([150, 70]))
    assert max(rows) < sum(rows) == 150


class Model(torch.nn.Module):
    def forward(self, x1, x2, lengths):
        return knn(x1, x2, 3, lengths2=lengths), nearest_both(x1, x2, squared=True)


def model_inputs(device, m, n, d):
    return *points(device, m, n, d, batch=(2,)), torch.tensor([n, 4], device=device)


def check_model(model, x1, x2, lengths):
    def both_passes(function):
        leaves = x1.detach().requires_grad_(), x2.detach().requires_grad_()
        found = [x for result in function(*leaves, lengths) for x in result]
        return *found, *torch.autograd.grad(sum(x.sin().sum() for x in found[::2]), leaves)

    torch.testing.assert_close(both_passes(model), both_passes(Model()))


def test_inductor_makes_one_graph_for_all_sizes(device, fresh_compiler):
    compiled = torch.compile(Model(), fullgraph=True, dynamic=True)
    check_model(compiled, *model_inputs(device, 5, 6, 4))
    with torch.compiler.set_stance("fail_on_recompile"):
        check_model(compiled, *model_inputs(device, 40, 50, 21))


def test_one_graph_for_every_k(device, fresh_compiler):
    compiled = torch.compile(knn, fullgraph=True, dynamic=True, backend="aot_eager")
    x1, x2 = points(device, 5, 150, 3, torch.bfloat16)
    assert_neighbours(compiled(x1, x2, 4), x1, x2, 4)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_neighbours(compiled(x1, x2, 140), x1, x2, 140)


def test_compiled_hessian(device, fresh_compiler):
    x1, x2 = points(device, 3, 4, 2, torch.float64)
    ours = torch.func.hessian(lambda x: knn(x, x2, 2).distances.sin().sum())
    expected = torch.func.hessian(lambda x: formula.knn(x, x2, 2).sin().sum())(x1)
    formula.assert_matches(torch.compile(ours, fullgraph=True, backend="aot_eager")(x1), expected, torch.float64)


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_free_sizes_is_saved_loaded_and_differentiated(device, strict, fresh_compiler):
    m, n, d = (torch.export.Dim(name, min=3) for name in "mnd")
    sizes = {"x1": {1: m, 2: d}, "x2": {1: n, 2: d}, "lengths": None}
    program = torch.export.export(Model(), model_inputs(device, 5, 6, 4), dynamic_shapes=sizes, strict=strict)
    file = io.BytesIO()
    torch.export.save(program.run_decompositions(), file)
    check_model(torch.export.load(io.BytesIO(file.getvalue())).module(), *model_inputs(device, 40, 50, 21))


@needs_torchscript
def test_jit_trace_takes_new_shapes(device):
    traced = torch.jit.trace(Model(), model_inputs(device, 5, 6, 4))
    check_model(traced, *model_inputs(device, 9, 7, 2))
