"""A type's own `__torch_function__` rule for torch.cdist or torch.pdist runs, as it does in torch."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

from support import formula, oracle
from support.checks import NO_MM, points
from torch_cdist_safe import cdist, cdist_chunks, knn, nearest_both, patch, pdist

TORCH_CDIST, TORCH_PDIST = torch.cdist, torch.pdist


@pytest.fixture(params=["direct", "patched"])
def functions(request):
    with patch() if request.param == "patched" else contextlib.nullcontext():
        yield (torch.cdist, F.pdist) if request.param == "patched" else (cdist, pdist)


def subclass(rules, base=torch.Tensor):
    """`rules` maps a function to a rule, which gets the default behaviour and then the arguments."""

    class WithRules(base):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            def default(*args, **kwargs):
                return super(WithRules, cls).__torch_function__(function, types, args, kwargs)

            if function in rules:
                return rules[function](default, *args, **kwargs or {})
            return default(*args, **kwargs or {})

    return WithRules


def answer(value):
    return lambda *args, **kwargs: value


def plain(x):
    return x.as_subclass(torch.Tensor)


def far_points(device):
    """torch's matrix product misses the bound on these, so a right result shows that our kernels ran."""
    return [x + 3e4 for x in points(device, 30, 31, 8)]


def test_the_rule_gets_the_arguments(functions):
    def cdist_rule(_, x1, x2, p=2.0, compute_mode=None):
        return "cdist", p, compute_mode

    x = torch.zeros(2, 3)
    own = x.as_subclass(subclass({TORCH_CDIST: cdist_rule, TORCH_PDIST: lambda _, input, p=2.0: ("pdist", p)}))
    for pair in ((own, x), (x, own), (own, own)):
        assert functions[0](*pair, 3, NO_MM) == ("cdist", 3, NO_MM)
    assert functions[1](own, 3) == ("pdist", 3)


def test_a_rule_that_is_looked_up_under_patch_runs():
    class Late(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function in (torch.cdist, torch.pdist):
                return "own"
            return super().__torch_function__(function, types, args, kwargs)

    x = torch.zeros(2, 3).as_subclass(Late)
    with patch():
        assert torch.cdist(x, x) == torch.pdist(x) == "own"


def test_a_rule_for_our_function_runs(functions):
    x = torch.zeros(2, 3).as_subclass(subclass({cdist: answer("cdist"), pdist: answer("pdist")}))
    assert (functions[0](x, x), functions[1](x), cdist(x, x, squared=True)) == ("cdist", "pdist", "cdist")


def test_a_rule_that_hands_the_work_back_runs_once_and_gets_our_kernels(device, functions):
    def doubled(default, *args, **kwargs):
        return 2 * default(*args, **kwargs)

    kind = subclass({TORCH_CDIST: doubled, TORCH_PDIST: doubled})
    x1, x2 = far_points(device)
    found = functions[0](x1.as_subclass(kind), x2), functions[1](x1[None].as_subclass(kind))
    assert [type(result) for result in found] == [kind, kind]
    oracle.assert_values(plain(found[0]) / 2, x1, x2)
    oracle.assert_distances(plain(found[1]) / 2, formula.pdist(x1[None].double()))


def test_a_rule_that_unwraps_and_calls_torch(device, functions):
    class Wrapper:
        def __init__(self, tensor):
            self.tensor = tensor

        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function not in (TORCH_CDIST, TORCH_PDIST):
                return NotImplemented
            return cls(function(*(getattr(arg, "tensor", arg) for arg in args), **kwargs))

    x1, x2 = far_points(device)
    oracle.assert_values(functions[0](Wrapper(x1), x2).tensor, x1, x2)
    oracle.assert_distances(functions[1](Wrapper(x1[None]), 3).tensor, formula.pdist(x1[None].double(), 3))


def test_a_subclass_with_other_rules_gets_our_kernels_and_gradients(device, functions):
    kind = subclass({torch.sin: answer("sin")})
    x1, x2 = (x.requires_grad_() for x in far_points(device))
    result = functions[0](x1.as_subclass(kind), x2)
    assert type(result) is kind
    oracle.assert_values(plain(result), x1, x2)
    grad_output = torch.randn(30, 31, device=device)
    oracle.assert_gradients(torch.autograd.grad(plain(result), (x1, x2), grad_output), x1, x2, grad_output)


def test_types_are_asked_in_the_order_of_torch(functions):
    parent = subclass({TORCH_CDIST: answer("parent")})
    child = subclass({TORCH_CDIST: answer("child")}, parent)
    stranger, declines = (subclass({TORCH_CDIST: answer(value)}) for value in ("stranger", NotImplemented))
    for kinds in ((parent, child), (child, parent), (stranger, parent), (parent, stranger), (declines, parent)):
        pair = [torch.zeros(2, 3).as_subclass(kind) for kind in kinds]
        assert functions[0](*pair) == TORCH_CDIST(*pair)


def test_the_rule_runs_inside_a_mode(functions):
    x = torch.zeros(2, 3).as_subclass(subclass({TORCH_CDIST: answer("cdist"), TORCH_PDIST: answer("pdist")}))
    with torch.device("cpu"):
        assert (functions[0](x, x), functions[1](x)) == ("cdist", "pdist")


def test_chunks_use_the_rule():
    x = torch.zeros(2, 3).as_subclass(subclass({TORCH_CDIST: answer("own")}))
    assert [block for _, block in cdist_chunks(x, x)] == ["own"]


def test_what_torch_has_no_function_for_skips_the_rule(device):
    x1, x2 = points(device, 5, 6, 3)
    own = x1.as_subclass(subclass({TORCH_CDIST: answer("own")}))
    oracle.assert_values(plain(cdist(own, x2, squared=True)), x1, x2, squared=True)
    for search in (knn, nearest_both):
        for found, expected in zip(search(own, x2), search(x1, x2), strict=True):
            assert type(found) is type(own)
            assert torch.equal(plain(found), expected)
