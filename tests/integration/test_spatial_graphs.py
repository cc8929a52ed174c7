"""The spatial searches under autocast, vmap, compile, export and CUDA graphs."""

import io

import pytest
import torch

from support.spatial import assert_same_bits, offsets, tree
from torch_cdist_safe import chamfer_distance, knn, knn_graph, radius, radius_graph


class Searches(torch.nn.Module):
    def __init__(self, capacity=None):
        super().__init__()
        self.capacity = capacity

    def forward(self, x, cell, ptr):
        pairs = radius(x, x, 0.5, exclude_self=True, ptr1=ptr, ptr2=ptr, cell=cell, capacity=self.capacity)
        lists = knn(x, x, 3, ptr1=ptr, ptr2=ptr)
        energy = (-pairs.distances).exp().sum() + lists.distances.sum() + chamfer_distance(x, x + 0.1)
        return energy, pairs, lists.indices


class Graphs(torch.nn.Module):
    def forward(self, x, batch):
        return knn_graph(x, 3, batch), radius_graph(x, 0.4, batch, max_num_neighbors=4)


def inputs_of(device, sizes=(11, 20)):
    cell = (torch.eye(3, device=device) + 0.1 * torch.rand(len(sizes), 3, 3, device=device)).requires_grad_()
    return torch.rand(sum(sizes), 3, device=device, requires_grad=True), cell, offsets(sizes, device)


def with_gradients(function, x, cell, ptr):
    found = function(x, cell, ptr)
    return found, torch.autograd.grad(found[0], (x, cell))


@pytest.mark.parametrize(("capacity", "backend"), [(None, "aot_eager"), (700, "aot_eager"), (None, "inductor")])
def test_compile(device, fresh_compiler, capacity, backend):
    model = Searches(capacity)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(model, fullgraph=True, backend=backend)
        for sizes in [(11, 20)] if backend == "inductor" else [(11, 20), (5, 9, 8)]:
            inputs = inputs_of(device, sizes)
            torch.testing.assert_close(with_gradients(compiled, *inputs), with_gradients(model, *inputs))


def test_graphs_compile_and_export(device, fresh_compiler):
    inputs = torch.rand(30, 2, device=device), torch.arange(30, device=device) // 12
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_same_bits(torch.compile(Graphs(), fullgraph=True, backend="aot_eager")(*inputs), Graphs()(*inputs))
    assert_same_bits(torch.export.export(Graphs(), inputs).module()(*inputs), Graphs()(*inputs))


@pytest.mark.parametrize("capacity", [None, 900])
def test_a_saved_program_takes_other_sizes(device, capacity):
    rows = torch.export.Dim("rows", min=4)
    program = torch.export.export(Searches(capacity), inputs_of(device), dynamic_shapes=({0: rows}, None, None))
    saved = io.BytesIO()
    torch.export.save(program, saved)
    inputs = inputs_of(device, (30, 7))
    loaded = torch.export.load(io.BytesIO(saved.getvalue())).module()
    assert_same_bits(with_gradients(loaded, *inputs), with_gradients(Searches(capacity), *inputs))


def test_symbolic_trace():
    inputs = inputs_of("cpu")
    assert_same_bits(torch.fx.symbolic_trace(Searches())(*inputs), Searches()(*inputs))
    inputs = torch.rand(9, 2), torch.arange(9) // 5
    assert_same_bits(torch.fx.symbolic_trace(Graphs())(*inputs), Graphs()(*inputs))


@pytest.mark.parametrize("is_exported", [False, True])
def test_autocast_gives_the_results_of_float32(device, is_exported):
    x, cell, ptr = (tensor.detach() for tensor in inputs_of(device, (40, 50)))
    x = x.bfloat16()

    class Model(torch.nn.Module):
        def forward(self, x, y):
            return *radius(x, y, 0.5, cell=cell[0]), chamfer_distance(x, y), *knn(x, y, 2, ptr1=ptr, ptr2=ptr)

    model = torch.export.export(Model(), (x, x + 1)).module() if is_exported else Model()
    with torch.autocast(device, torch.bfloat16):
        found = model(x, x + 1)
    assert_same_bits(found, Model()(x.float(), (x + 1).float()))


def test_vmap(device):
    _, cell, ptr = inputs_of(device)
    xs = torch.rand(3, 31, 3, device=device)

    def with_forces(x):
        found = Searches(500)(x, cell, ptr)
        return found[0], *found[1], found[2], torch.func.grad(lambda x: Searches(500)(x, cell, ptr)[0])(x)

    expected = [torch.stack(parts) for parts in zip(*map(with_forces, xs), strict=True)]
    torch.testing.assert_close(list(torch.vmap(with_forces)(xs)), expected)
    assert torch.vmap(lambda x: radius(x, x, 1, capacity=9).distances)(xs[:0]).shape == (0, 9)
    with pytest.raises(RuntimeError, match="needs a capacity under vmap"):
        torch.vmap(lambda x: radius(x, x, 1).distances)(xs)


def test_meta_tensors_with_a_capacity():
    x = torch.empty(10**7, 3, device="meta", dtype=torch.float16)
    pairs = radius(x, x, 1, cell=torch.empty(3, 3, device="meta"), capacity=77)
    assert [tuple(part.shape) for part in pairs] == [(2, 77), (77,), (10**7 + 1,), (77, 3)]
    assert pairs.distances.dtype == torch.float16


def test_the_rules_of_the_op_agree(device):
    x, cell, ptr = inputs_of(device)
    args = (
        x,
        x.detach().clone(),
        cell.detach().double(),
        ptr,
        ptr,
        None,
        7,
        0.5,
        2.0,
        True,
        4,
        300,
        False,
        0,
        x.dtype,
        None,
    )
    # The check of compiled gradients cannot take an op whose first result is an integer. test_compile does its job.
    checks = "test_schema", "test_autograd_registration", "test_faketensor"
    torch.library.opcheck(torch.ops.torch_cdist_safe._radius.default, args, test_utils=checks)


def test_cuda_graphs_need_a_capacity(gpu):
    x, cell, ptr = (tensor.detach() for tensor in inputs_of(gpu, (3000, 500)))
    model, graph = Searches(2**23), torch.cuda.CUDAGraph()
    with tree(True):
        model(x, cell, ptr)
        with torch.cuda.graph(graph):
            found = model(x, cell, ptr)
            with pytest.raises(RuntimeError, match="Give radius a capacity"):
                radius(x, x, 0.1)
        x.uniform_()
        graph.replay()
        assert_same_bits(found, model(x, cell, ptr))
