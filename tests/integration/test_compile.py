"""torch.compile, torch.export and opcheck."""

import functools
import io

import pytest
import torch

from support import formula, oracle
from support.checks import check, needs_torchscript, points
from support.formula import assert_matches, in_float64
from torch_cdist_safe import cdist, pdist

OPS = torch.ops.torch_cdist_safe

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
    pytest.mark.usefixtures("fresh_compiler"),
]


class Model(torch.nn.Module):
    def __init__(self, cdist=cdist, pdist=pdist):
        super().__init__()
        self.cdist, self.pdist = cdist, pdist

    def forward(self, x1, x2):
        return self.cdist(2 * x1, x2) + self.cdist(x1, x2, 3.0), self.pdist(x1)


REFERENCE = Model(formula.cdist, formula.pdist)


def check_model(model, inputs):
    def both_passes(function, leaves, grad_output):
        results = function(*(x.requires_grad_() for x in leaves))
        return [x.detach().clone() for x in (*results, *torch.autograd.grad(results, leaves, grad_output))]

    grad_output = [torch.randn_like(result) for result in REFERENCE(*inputs)]
    expected = both_passes(REFERENCE, *in_float64((inputs, grad_output)))
    assert_matches(both_passes(model, inputs, grad_output), expected, torch.float32)


def test_inductor_makes_one_graph_for_all_sizes(device):
    compiled = torch.compile(Model(), fullgraph=True, dynamic=True)
    check_model(compiled, points(device, 5, 6, 3))
    with torch.compiler.set_stance("fail_on_recompile"):
        check_model(compiled, points(device, 40, 50, 21))


def test_reduce_overhead(gpu):
    compiled = torch.compile(Model(), fullgraph=True, mode="reduce-overhead")
    counters = torch._dynamo.utils.counters
    counters.clear()
    for _ in range(4):  # warm-up, recording, replays
        torch.compiler.cudagraph_mark_step_begin()
        check_model(compiled, points(gpu, 130, 150, 40))
    assert not counters["inductor"]["cudagraph_skips"]


def test_the_function_itself_compiles(device):
    compiled = torch.compile(cdist, fullgraph=True, dynamic=True, backend="aot_eager")
    for m, n in ((5, 6), (40, 50)):
        check(*points(device, m, n, 3), 3, function=compiled)


@pytest.mark.parametrize(
    "transform", [torch.func.grad, torch.func.jacfwd, torch.func.hessian], ids=lambda f: f.__name__
)
def test_compiled_transforms(device, transform):
    x1, x2 = points(device, 3, 4, 2, torch.float64)
    compiled = torch.compile(transform(lambda x: cdist(x, x2).sin().sum()), fullgraph=True, backend="aot_eager")
    assert_matches(compiled(x1), transform(lambda x: formula.cdist(x, x2).sin().sum())(x1), torch.float64)


def test_compiled_autocast(device):
    x1, x2 = (x.requires_grad_() for x in points(device, 5, 6, 3, torch.bfloat16))
    with torch.autocast(device):
        result = torch.compile(cdist, fullgraph=True, backend="aot_eager")(x1, x2)
    oracle.assert_values(result, x1.float(), x2.float())
    grad_output = torch.randn_like(result)
    oracle.assert_gradients(torch.autograd.grad(result, (x1, x2), grad_output), x1, x2, grad_output)


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_free_sizes_is_saved_loaded_and_differentiated(device, strict):
    m, n, d = (torch.export.Dim(name, min=3) for name in "mnd")
    sizes = {"x1": {0: m, 1: d}, "x2": {0: n, 1: d}}
    program = torch.export.export(Model(), points(device, 5, 6, 3), dynamic_shapes=sizes, strict=strict)
    file = io.BytesIO()
    torch.export.save(program.run_decompositions(), file)
    loaded = torch.export.load(io.BytesIO(file.getvalue()))
    targets = [node.target for node in loaded.graph.nodes]
    assert (targets.count(OPS.cdist.default), targets.count(OPS._pdist.default)) == (2, 1)
    module = loaded.module()
    for shape in ((3, 4, 5), (40, 50, 30)):
        check_model(module, points(device, *shape))
    formula.check_second_order(lambda *x: module(*x)[0], lambda *x: REFERENCE(*x)[0], points(device, 4, 5, 3))


def opcheck_samples(device):
    def leaf(*shape, dtype=torch.float32):
        return torch.randn(shape, device=device, dtype=dtype).abs().requires_grad_()

    x1, x2, pairs, condensed = (
        leaf(2, 4, 3),
        leaf(5, 3),
        functools.partial(leaf, 2, 4, 5),
        functools.partial(leaf, 2, 6),
    )
    along1, along2 = leaf(2, 1, 4, 3), leaf(1, 5, 3)
    halves = leaf(4, 3, dtype=torch.bfloat16), leaf(5, 3, dtype=torch.bfloat16)
    lengths = torch.tensor([4, 3], device=device)
    lists1, lists2 = ((leaf(2, m, 1), leaf(2, m, 1), torch.randint(4, (2, m, 1), device=device)) for m in (4, 5))
    return {
        "cdist": [(x1, x2.detach()), (x1.detach(), x2, 1.0)],
        "_cdist_widened": [(*halves, 3.0, True, False)],
        "_cdist_backward": [(pairs(), x1, x2, pairs(), 2.0, True, False, True, False)],
        "_pdist": [(x1, 3.0)],
        "_push": [(x1, x2, pairs(), along1, along2, 3.0, True, False)],
        "_pull": [(condensed(), x1, None, condensed(), 3.0, True, False, True, False, along1, None)],
        "_knn": [(x1, x2, None, lengths, 2, 2.0, False, True), (*halves, None, None, 2, 1.0, False, False)],
        "_nearest_both": [(x1, x2, lengths, None, 2.0, True)],
        "_search_backward": [
            (x1, x2, *lists1, None, None, None, 3.0, False, True, False),
            (
                x1,
                x2,
                *(x.detach()[..., 0].requires_grad_(x.requires_grad) for x in lists1 + lists2),
                2.0,
                False,
                True,
                True,
            ),
        ],
        "_rounded": [(x1, torch.bfloat16)],
        "_chosen_push": [(x1, x2, lists1[1], along1, along2, lists1[2], 3.0, False)],
        "_chosen_pull": [(x1, x2, None, None, *lists1, *lists2, 3.0, False, True, True)],
    }


@pytest.mark.parametrize("name", opcheck_samples("cpu"))
def test_opcheck(device, name):
    for arguments in opcheck_samples(device)[name]:
        assert set(torch.library.opcheck(getattr(OPS, name).default, arguments).values()) == {"SUCCESS"}


def test_functionalize_raises():
    x1, x2 = points("cpu", 3, 4, 2)
    with pytest.raises(RuntimeError, match="Functionalize"):
        torch.func.functionalize(cdist)(x1, x2)


@needs_torchscript
def test_jit_script_raises():
    with pytest.raises(torch.jit.frontend.FrontendError):
        torch.jit.script(cdist)
