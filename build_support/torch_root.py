"""Finds the torch whose headers and library the build uses. It is never imported."""

import os
from importlib.util import find_spec
from pathlib import Path

from .system import BuildError, package_folders

TORCH_REQUIREMENT = "torch>=2.10"
_HEADER_NEW_IN_2_10 = "include/torch/csrc/stable/device.h"


def find_torch() -> Path | None:
    if named := os.environ.get("TORCH_CDIST_SAFE_TORCH"):
        if not Path(named, _HEADER_NEW_IN_2_10).exists():
            raise BuildError(f"TORCH_CDIST_SAFE_TORCH is {named!r}, which is not the folder of a {TORCH_REQUIREMENT}.")
        return Path(named).resolve()
    # An editable install of torch is in no package folder.
    spec = find_spec("torch")
    candidates = [Path(spec.origin).parent] if spec and spec.origin else []
    candidates += [folder / "torch" for folder in package_folders()]
    return next((path for path in candidates if (path / _HEADER_NEW_IN_2_10).exists()), None)
