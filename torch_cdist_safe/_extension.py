"""Loads the compiled module, which needs torch's libraries to be loaded first."""

import importlib
from pathlib import Path
from typing import Any

import torch

try:
    C: Any = importlib.import_module("._C", __package__)
except ModuleNotFoundError as error:
    _package = Path(__file__).parent
    raise ImportError(
        f"torch_cdist_safe in {_package} has no compiled module for this Python. If that is a source checkout, it "
        f"hides any installed copy: run `pip install -e .` in {_package.parent}, or start Python from another folder."
    ) from error

# The bound calls, without the Python wrapper around them.
native_forward = torch.ops._torch_cdist_safe_native.forward.default._op
native_backward = torch.ops._torch_cdist_safe_native.backward.default._op
native_search = torch.ops._torch_cdist_safe_native.search.default._op
native_search_backward = torch.ops._torch_cdist_safe_native.search_backward.default._op
