"""ROCm, cards before sm_75 and other devices take torch's own ops, with one warning."""

import math
from types import SimpleNamespace

import pytest
import torch
import torch._dynamo  # it keeps the functions of torch.cuda that it finds, so it must not find the stand-ins
from torch._subclasses import FakeTensorMode

from support import formula, oracle
from support.checks import HALF_TYPES, NORMS, points
from support.devices import cpu_without_kernels, device_types, native_ops_called
from support.neighbours import check_knn, check_nearest_both
from torch_cdist_safe import __main__ as command
from torch_cdist_safe import cdist, cdist_chunks, explain, knn, limits, logsumexp, nearest_both, pdist, radius
from torch_cdist_safe._api import fallback

CALLS = {
    "cdist": cdist,
    "pdist": lambda x1, x2: pdist(x1),
    "batched pdist": lambda x1, x2: pdist(x1.expand(2, -1, -1)),
    "cdist_chunks": lambda x1, x2: torch.cat([block for _, block in cdist_chunks(x1, x2, max_bytes=64)]),
    "knn": lambda x1, x2: knn(x1, x2, 2).distances,
    "nearest_both": lambda x1, x2: nearest_both(x1, x2).distances2,
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@pytest.fixture
def machine(monkeypatch):
    """Installs cards of the given capabilities. Returns the list of the questions that they are asked."""

    def install(*capabilities, hip=None):
        questions = []

        def properties(device):
            questions.append(device)
            major, minor = capabilities[getattr(device, "index", device) or 0]
            return SimpleNamespace(name="Some GPU", major=major, minor=minor, total_memory=2**33)

        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(capabilities))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
        return questions

    with device_types("cpu", "meta"):
        yield install


def tensor_on(name):
    device = torch.device(name)
    return SimpleNamespace(device=device, is_cuda=device.type == "cuda", is_cpu=False)


@pytest.mark.parametrize(
    ("capability", "hip", "device", "reason"),
    [
        ((7, 0), None, "cuda:0", r"Some GPU \(sm_70\)"),
        ((6, 1), None, "cuda:0", r"Some GPU \(sm_61\)"),
        ((9, 4), "7.0", "cuda:0", "ROCm"),
        ((9, 0), None, "mps", "mps devices"),
    ],
)
def test_the_warning_names_the_device_and_comes_once(machine, capability, hip, device, reason):
    machine(capability, hip=hip)
    with pytest.warns(UserWarning, match=f"no kernels for {reason}") as caught:
        assert [fallback.is_needed(tensor_on(device)) for _ in range(3)] == [True] * 3
    assert len(caught) == 1


@pytest.mark.filterwarnings("error")
def test_supported_cards_are_asked_only_by_the_first_call(machine):
    questions = machine((7, 5), (12, 0))
    assert not fallback.is_needed(tensor_on("cuda:0"))
    assert len(questions) == 2
    assert not any(fallback.is_needed(tensor_on(name)) for name in ("cuda:0", "cuda:1"))
    assert len(questions) == 2


def test_an_old_card_beside_a_new_one(machine):
    machine((8, 6), (6, 1))
    assert not fallback.is_needed(tensor_on("cuda:0"))
    with pytest.warns(UserWarning, match="sm_61"):
        assert fallback.is_needed(tensor_on("cuda:1"))
    assert not fallback.is_needed(tensor_on("cuda:0"))


@pytest.mark.filterwarnings("error")
def test_fake_cuda_tensors_without_a_gpu_get_the_op(machine):
    machine()
    with FakeTensorMode(), native_ops_called() as called:
        x = torch.empty(4, 3, device="cuda")
        cdist(x, x)
    assert called == {"torch_cdist_safe::cdist"}


def test_the_command_does_not_advise_a_rebuild_for_an_old_card(machine, capsys, monkeypatch):
    machine((6, 1))
    monkeypatch.setattr(command.C, "cuda_version", "")
    assert command._describe_machine() == "cpu"
    output = capsys.readouterr().out
    assert "no kernels for Some GPU" in output and "rebuild" not in output


def test_explain_says_who_does_the_work(without_kernels):
    assert "handed to torch.cdist" in repr(explain(*points("cpu", 3, 4, 2)))


@every_call
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, *HALF_TYPES], ids=str)
def test_both_passes_match_the_kernels_and_use_none(call, dtype):
    inputs = points("cpu", 7, 6, 3, dtype)

    def both_passes():
        leaves = [x.detach().requires_grad_() for x in inputs]
        with native_ops_called() as called:
            result = call(*leaves)
            return (result, *torch.autograd.grad(result.sum(), leaves[0])), called

    expected, called = both_passes()
    assert called
    with device_types(), pytest.warns(UserWarning, match="no kernels") as caught:
        found, called = both_passes()
    assert (called, len(caught)) == (set(), 1)
    assert [x.dtype for x in found] == [dtype] * 2
    formula.assert_matches(found, formula.in_float64(expected), dtype)


@pytest.mark.parametrize("function", [cdist, knn, nearest_both])
def test_the_warning_points_at_the_caller(function):
    with device_types(), pytest.warns(UserWarning, match="no kernels") as caught:
        function(*points("cpu", 3, 4, 2))
    assert caught[0].filename == __file__


@pytest.mark.parametrize("function", [cdist, knn])
def test_mixed_types_are_still_refused(without_kernels, function):
    x1, x2 = points("cpu", 3, 4, 2)
    with pytest.raises(RuntimeError, match=r"same dtype.*float16"):
        function(x1.half(), x2)


@pytest.mark.parametrize("p", NORMS)
def test_searches_hold_to_the_oracle(without_kernels, p):
    x1, x2 = torch.randint(4, (2, 1, 9, 3)).double(), torch.randint(4, (3, 8, 3)).double()
    x2[1, 5:] = math.nan
    check_knn(x1, x2, 7, p, exclude_self=True, lengths2=torch.tensor([0, 5, 9]))
    check_nearest_both(x1, x2, p, lengths2=torch.tensor([0, 5, 9]))


@pytest.mark.parametrize("p", [0, 0.5, 1, 1.5, 2, 3, math.inf])
@pytest.mark.parametrize("name", ["knn", "radius", "logsumexp", "logsumexp by default"])
def test_second_derivatives_at_equal_rows_and_coordinates(name, p):
    x = torch.tensor([[0, 0, 0], [0.3, 0.1, 0.2], [0.3, 0.7, 0.7]], dtype=torch.float64, requires_grad=True)
    call = {
        "knn": lambda: knn(x, x, 3, p).distances,
        "radius": lambda: radius(x, x, 9, p).distances,
        "logsumexp": lambda: logsumexp(x, x, p=p, squared=False),
        "logsumexp by default": lambda: logsumexp(x, x, p=p),
    }[name]

    def derivatives():
        (gradient,) = torch.autograd.grad(call().sin().sum(), x, create_graph=True)
        return gradient, *torch.autograd.grad((gradient + x).square().sum(), x)

    with cpu_without_kernels():
        found = derivatives()
    torch.testing.assert_close(found, derivatives())


@pytest.mark.parametrize("p", NORMS)
def test_nan_is_last_and_zero_distances_pass_no_gradient(without_kernels, p):
    x1, x2 = torch.zeros(1, 2, requires_grad=True), torch.tensor([[math.nan, 0], [1, 1], [0, 0]])
    assert knn(x1, x2, 3, p).indices.tolist() == [[2, 1, 0]]
    assert radius(x1, x2, 0.5, p).edge_index.tolist() == [[0], [2]]
    assert not torch.autograd.grad(knn(x1, x2, 1, p).distances.sqrt().sum(), x1)[0].any()


def test_no_rows_and_no_features(without_kernels):
    x = torch.zeros(0, 4, requires_grad=True)
    assert torch.autograd.grad(pdist(x).sum(), x)[0].shape == (0, 4)
    torch.testing.assert_close(logsumexp(x.T, x.T, p=math.inf), torch.full((4,), math.log(4)))


@pytest.mark.parametrize("sizes", [(0, 4, 3), (4, 0, 3), (4, 5, 0)])
def test_empty_searches(without_kernels, sizes):
    check_knn(*points("cpu", *sizes, batch=(2,)), 2)


def test_a_search_does_not_save_the_matrix_for_backward(without_kernels):
    x1, x2 = (x.requires_grad_() for x in points("cpu", 300, 400, 3))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
        knn(x1, x2, 2)
    assert 0 < sum(saved) < 300 * 400 / 4


def test_batched_pdist_goes_in_chunks(without_kernels, monkeypatch):
    rows = []
    monkeypatch.setattr(fallback, "torch_cdist", lambda x1, *rest: rows.append(x1.shape[-2]) or torch.cdist(x1, *rest))
    x = torch.randn(2, 150, 3)
    with limits(workspace_bytes=2**20):
        oracle.assert_distances(pdist(x), formula.pdist(x.double()))
    assert max(rows) < sum(rows) == 150


@pytest.mark.parametrize("name", ["cdist", "knn"])
def test_compiled_calls_warn_and_stay_one_graph(name, fresh_compiler):
    x1, x2 = points("cpu", 7, 6, 3)
    expected = CALLS[name](x1, x2)
    compiled = torch.compile(CALLS[name], fullgraph=True, backend="aot_eager")
    with device_types(), pytest.warns(UserWarning, match="no kernels"):
        torch.testing.assert_close(compiled(x1, x2), expected)


def test_learning_about_the_cards_causes_no_recompile(fresh_compiler):
    x1, x2 = points("cpu", 7, 6, 3)
    compiled = torch.compile(cdist, fullgraph=True, backend="eager")
    with device_types("cpu"):
        expected = compiled(x1, x2)
    with device_types("cpu", "cuda"), torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(compiled(x1, x2), expected)
