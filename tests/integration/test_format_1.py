"""What the first release saved still loads and runs. The files in format_1 were written by it, with torch 2.10."""

import pickle
from pathlib import Path

import pytest
import torch
import torch.export.passes
from torch.utils._pytree import tree_leaves

import torch_cdist_safe
from torch_cdist_safe import distributed, knn, nearest_both

FOLDER = Path(__file__).parent / "format_1"
OPS = {"cdist", "_cdist_widened", "_cdist_backward", "_pdist", "_push", "_pull"}
OPS |= {"_knn", "_nearest_both", "_chosen_push", "_chosen_pull"}


@pytest.fixture
def saved():
    return pickle.loads((FOLDER / "results.pickle").read_bytes())


def test_a_program_with_every_op_gives_its_saved_results(saved, device):
    program = torch.export.load(FOLDER / "every_op.pt2")
    names = {str(node.target) for node in program.graph.nodes}
    assert {f"torch_cdist_safe.{name}.default" for name in OPS} <= names
    module = torch.export.passes.move_to_device_pass(program, device).module()
    found = module(*(x.to(device) for x in saved["inputs"]))
    assert [type(x) for x in found] == [type(x) for x in saved["outputs"]]
    torch.testing.assert_close([x.cpu() for x in tree_leaves(found)], tree_leaves(saved["outputs"]))


def test_pickled_results_are_of_todays_types(saved):
    x1, x2, lengths = saved["inputs"][:3]
    today = knn(x1, x2, 2, 3, lengths2=lengths), nearest_both(x1, x2)
    for old, new in zip(saved["outputs"][3:5], today, strict=True):
        assert type(old) is type(new)
        torch.testing.assert_close(old, new)
    assert (saved["limits"].launch_ms, saved["limits"].workspace_bytes) == (100, 2**28)
    assert str(saved["explanation"]).startswith("cdist of (2, 4, 3) and (2, 5, 3)")


def test_pickled_functions_are_todays(saved):
    """A pickled model may hold one as an attribute."""
    functions = saved["functions"]
    assert functions.pop("distributed.knn") is distributed.knn
    assert len(functions) == 8
    assert functions == {name: getattr(torch_cdist_safe, name) for name in functions}
