"""kernel_matmul and logsumexp under torch's features, and within the limits."""

import io

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from support.checks import needs_torchscript, points, tiny_limits
from support.formula import assert_matches, in_float64
from support.reductions import (
    assert_kernel_matmul,
    assert_logsumexp,
    both_passes,
    kernel_call,
    kernel_formula,
    logsumexp_call,
    logsumexp_formula,
)
from torch_cdist_safe import kernel_matmul, logsumexp

OPS = torch.ops.torch_cdist_safe

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)


class Model(torch.nn.Module):
    def forward(self, x1, x2, v, lengthscale):
        products = kernel_matmul(x1, x2, v, "matern32", lengthscale=lengthscale)
        return products + logsumexp(x1, x2, v, scale=0.5) + logsumexp(x1, x2, p=1)


def reference(x1, x2, v, lengthscale):
    products = kernel_formula(x1, x2, v, lengthscale, "matern32")
    return products + logsumexp_formula(x1, x2, v, 0.5) + logsumexp_formula(x1, x2, 0 * v, 1, 1, squared=False)


def inputs_of(device, m, n, d, dtype=torch.float32):
    return *points(device, m, n, d, dtype), torch.randn(n, device=device, dtype=dtype), torch.rand(d, device=device) + 1


def check_model(model, inputs):
    found = both_passes(model, inputs)
    assert_matches(found, both_passes(reference, *in_float64((inputs, found[1]))), torch.float32)


@pytest.mark.usefixtures("fresh_compiler")
def test_one_compiled_graph_serves_all_sizes(device):
    compiled = torch.compile(Model(), fullgraph=True, dynamic=True, backend="aot_eager")
    check_model(compiled, inputs_of(device, 5, 6, 3))
    with torch.compiler.set_stance("fail_on_recompile"):
        check_model(compiled, inputs_of(device, 40, 50, 21))


@pytest.mark.usefixtures("fresh_compiler")
def test_a_compiled_call_follows_a_number_that_changes(device):
    x1, x2 = points(device, 5, 6, 3)
    compiled = torch.compile(lambda scale: logsumexp(x1, x2, scale=scale), fullgraph=True, backend="aot_eager")
    for scale in (1.0, 2.0, 3.0):
        assert torch.equal(compiled(scale), logsumexp(x1, x2, scale=scale))


def test_a_saved_program_serves_all_sizes(device):
    m, n, d = (torch.export.Dim(name) for name in "mnd")
    shapes = {0: m, 1: d}, {0: n, 1: d}, {0: n}, {0: d}
    file = io.BytesIO()
    torch.export.save(torch.export.export(Model(), inputs_of(device, 5, 6, 3), dynamic_shapes=shapes), file)
    file.seek(0)
    check_model(torch.export.load(file).module(), inputs_of(device, 40, 50, 21))


@needs_torchscript
def test_jit_trace(device):
    check_model(torch.jit.trace(Model(), inputs_of(device, 5, 6, 3)), inputs_of(device, 40, 50, 21))


def test_symbolic_trace_and_checkpoint(device):
    traced = torch.fx.symbolic_trace(Model())
    assert {kernel_matmul, logsumexp} <= {node.target for node in traced.graph.nodes}
    check_model(lambda *x: checkpoint(traced, *x, use_reentrant=False), inputs_of(device, 5, 6, 3))


def test_subclasses_meta_tensors_and_inference_mode(device):
    class Marked(torch.Tensor):
        pass

    x1, *rest = inputs = inputs_of(device, 5, 6, 3)
    expected = Model()(*inputs)
    marked = Model()(x1.as_subclass(Marked), *rest)
    assert type(marked) is Marked and torch.equal(marked, expected)
    assert Model()(*(x.to("meta") for x in inputs)).shape == expected.shape
    with torch.inference_mode():
        assert torch.equal(Model()(*inputs), expected)


@pytest.mark.parametrize(("profile", "squared"), [(2, False), (4, True)])
def test_opcheck(device, profile, squared):
    x1, x2 = points(device, 4, 5, 3, batch=(2,))
    inputs = [x.requires_grad_() for x in (x1, x2, x1.new_ones(1, 1), x2[0, :, :1].clone())]
    options, tests = (profile, 2.0, squared), ("test_schema", "test_autograd_registration", "test_faketensor")
    result, normalisers = OPS._reduce(*inputs, *options)
    directions = x1.detach().unsqueeze(-3), None, None, None, None
    for op, arguments in (
        (OPS._reduce, (*inputs, *options)),
        (OPS._reduce_backward, (*inputs, result.detach(), normalisers, *options, 0b1101)),
        (OPS._reduce_derivative, (*inputs, result.detach(), *directions, *options, 0b10110)),
    ):
        assert set(torch.library.opcheck(op, arguments, test_utils=tests).values()) == {"SUCCESS"}


def test_autocast_gives_float32_also_in_a_program(device):
    x1, x2, v, lengthscale = halves = inputs_of(device, 5, 6, 3, torch.bfloat16)
    expected = reference(*in_float64(halves))
    program = torch.export.export(Model(), halves).module()
    assert program(*halves).dtype == torch.bfloat16
    with torch.autocast(device, torch.bfloat16):
        for found in (Model()(*halves), program(*halves), Model()(x1, x2.float(), v, lengthscale)):
            assert_matches(found, expected, torch.float32)
        assert_matches(Model()(*in_float64(halves)), expected, torch.float64)


@pytest.mark.parametrize("features", [3, 130])
def test_a_cuda_graph_replays_on_new_data(gpu, features):
    x1, x2, bias, _ = inputs_of(gpu, 300, 700, features)
    of_kernel = x1, x2, bias[:, None], x1.new_tensor(features**0.5)
    of_logsumexp = x1, x2, bias, x1.new_tensor(1 / features)

    def call():
        return both_passes(kernel_call, of_kernel), both_passes(logsumexp_call, of_logsumexp)

    graph = torch.cuda.CUDAGraph()
    with tiny_limits():
        call()
        with torch.cuda.graph(graph):
            found = call()
    for x in (x1, x2, bias):
        x.normal_()
    of_kernel[3].mul_(2)
    graph.replay()
    assert_kernel_matmul(found[0], of_kernel, "rbf")
    assert_logsumexp(found[1], of_logsumexp, 2, squared=True)
