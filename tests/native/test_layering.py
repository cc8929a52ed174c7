"""Imports and includes go one way, and torch's internals stay in the files that are meant for them."""

import ast
import re
from importlib.util import resolve_name
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
PACKAGE, CSRC = ROOT / "torch_cdist_safe", ROOT / "csrc"

# From the top down. A part may use itself and the lines below its own, but not the other parts on its line.
PYTHON_LAYERS = """
    __main__
    __init__ distributed
    _pickled_names
    _distributed
    _api
    _ops
    _higher_order
    _checks _native
"""
NATIVE_LAYERS = """
    bindings
    ops
    cuda cpu
    cuda/pairwise cuda/backward cuda/search cuda/spatial cuda/reduce cuda/layout
    cuda/mainloop cuda/epilogue
    cuda/arch
    plan
    metrics
    simd
    core
"""


def assert_downward(uses, layers):
    """Each use is a file, its part, and the part that it uses."""
    level = {part: number for number, line in enumerate(layers.split("\n")) for part in line.split()}
    assert {part for _, *parts in uses for part in parts} == set(level), "the layers do not list the parts that exist"
    assert [(file, used) for file, own, used in uses if used != own and level[used] <= level[own]] == []


def python_nodes():
    for path in sorted(PACKAGE.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            yield path.relative_to(PACKAGE), node


def imported_names(file, node):
    """The full dotted name of everything that a statement imports."""
    if isinstance(node, ast.ImportFrom):
        module = resolve_name("." * node.level + (node.module or ""), ".".join((PACKAGE.name, *file.parent.parts)))
        return [f"{module}.{alias.name}" for alias in node.names]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


def includes():
    paths = sorted(path for path in CSRC.rglob("*") if path.suffix in (".h", ".cpp", ".cuh", ".cu"))
    for path in paths:
        for header in re.findall(r'^\s*#\s*include\s*[<"](.+?)[>"]', path.read_text(encoding="utf-8"), re.MULTILINE):
            yield path.relative_to(CSRC), Path(header)


def test_python_imports_go_one_way():
    parts = {path.stem for path in PACKAGE.iterdir()}
    uses = []
    for file, node in python_nodes():
        for package, name, *_ in (f"{dotted}.".split(".") for dotted in imported_names(file, node)):
            if package == PACKAGE.name:
                uses.append((str(file), file.parts[0].removesuffix(".py"), name if name in parts else "__init__"))
    assert_downward(uses, PYTHON_LAYERS)


def test_includes_go_one_way():
    own = [(file, header) for file, header in includes() if (CSRC / header).exists()]
    uses = [(str(file), file.parent.as_posix(), header.parent.as_posix()) for file, header in own]
    assert_downward(uses, NATIVE_LAYERS)
    # A path that starts anywhere but at csrc/ would escape these checks.
    assert [file for file, header in includes() if (CSRC / file.parent / header).exists()] == []


def test_cpu_and_cuda_do_not_see_each_other():
    crossings = [{"cpu", "cuda"}, {"cpu", "plan"}, {"cuda", "simd"}]
    assert [(file, header) for file, header in includes() if {file.parts[0], header.parts[0]} in crossings] == []


def test_only_the_bindings_include_torch_and_pybind11():
    def files_with(*libraries):
        return {file for file, header in includes() if header.parts[0] in libraries}

    assert files_with("torch", "ATen", "c10") == {Path("bindings/ops.cpp")}
    assert {file.parent for file in files_with("pybind11", "Python.h")} == {Path("bindings")}


def test_only_define_uses_private_names_of_torch():
    def is_private(dotted):
        # Under torch.ops, a name with an underscore is one of our own ops.
        return not dotted.startswith("torch.ops.") and re.search(r"\._(?!_)", dotted)

    of_torch, bound = [], {"torch"}
    for file, node in python_nodes():
        for place, name in enumerate(imported_names(file, node)):
            if name.split(".")[0] == "torch":
                of_torch.append((file, name))
                bound.add(node.names[place].asname or node.names[place].name)
    for file, node in python_nodes():
        if isinstance(node, ast.Attribute):
            owner = ast.unparse(node).split(".")[0]
            if owner in bound or (owner != "self" and node.attr[0] == "_" and hasattr(torch.Tensor, node.attr)):
                of_torch.append((file, ast.unparse(node)))
    found = [(file, name) for file, name in of_torch if is_private(name)]
    assert {file for file, _ in found} == {Path("_ops/define.py")}, found
