"""patch() routes torch's functions here, and always gives them back."""

import pytest
import torch
import torch.nn.functional as F

from support import formula, oracle
from support.checks import points
from torch_cdist_safe import cdist, patch, pdist

THEIRS, OURS = (torch.cdist, torch.pdist, F.pdist), (cdist, pdist, pdist)


def in_torch():
    return torch.cdist, torch.pdist, F.pdist


def test_code_that_calls_torch_gets_our_results(device):
    x = torch.randn(30, 8, device=device) + 3e4
    with patch():
        oracle.assert_values(torch.cdist(x1=x, x2=x, p=2, compute_mode="use_mm_for_euclid_dist"), x, x)
        for function in (torch.pdist, F.pdist):
            oracle.assert_distances(function(x[None], p=3), formula.pdist(x[None].double(), 3))
    assert in_torch() == THEIRS


def test_nesting():
    with patch():
        with patch():
            assert in_torch() == OURS
        assert in_torch() == OURS
    assert in_torch() == THEIRS


def test_undoing_in_any_order_and_twice():
    first, second = patch(), patch()
    first.undo()
    first.undo()
    between = in_torch()
    second.undo()
    assert (between, in_torch()) == (OURS, THEIRS)
    with patch():
        second.undo()
        assert in_torch() == OURS


def test_an_error_undoes_it():
    with pytest.raises(ZeroDivisionError), patch():
        raise ZeroDivisionError
    assert in_torch() == THEIRS


def test_someone_elses_replacement_comes_back(monkeypatch):
    monkeypatch.setattr(torch, "cdist", print)
    with patch():
        assert torch.cdist is cdist
    assert torch.cdist is print


@pytest.mark.usefixtures("without_kernels")
def test_fallbacks_do_not_recurse():
    x = torch.randn(2, 5, 3, dtype=torch.float64, requires_grad=True)
    with patch():
        found = torch.cdist(x, x, 3), torch.pdist(x[0], 3), torch.pdist(x, 3)
    assert [result.grad_fn.name() for result in found] == ["CdistBackward0", "PdistBackward0", "CatBackward0"]
    expected = formula.cdist(x, x, 3), formula.pdist(x[0], 3), formula.pdist(x, 3)
    formula.assert_matches(found, expected, torch.float64)


def test_subclass_that_sees_the_call(device):
    class Tagged(torch.Tensor):
        pass

    x = torch.randn(5, 3, device=device).as_subclass(Tagged)
    with patch():
        assert type(torch.cdist(x, x)) is type(torch.pdist(x)) is Tagged


def test_compiled_code_follows_the_patch(device):
    torch.compiler.reset()
    graphs = []

    def record(graph, inputs):
        graphs.append(graph.code)
        return graph

    compiled = torch.compile(lambda a, b: (torch.cdist(a, b), F.pdist(a)), backend=record, fullgraph=True)
    x1, x2 = (x + 3e4 for x in points(device, 30, 31, 8))
    compiled(x1, x2)
    with patch():
        oracle.assert_values(compiled(x1, x2)[0], x1, x2)
    assert [code.count("torch.ops.torch_cdist_safe") for code in graphs] == [0, 2]
