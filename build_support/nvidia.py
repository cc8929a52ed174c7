"""The NVIDIA cards, driver and compilers of this machine."""

import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .system import BuildError, output_of, package_folders

_DEFAULT_HOME = "/usr/local/cuda"


class Version(NamedTuple):
    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


class Nvcc(NamedTuple):
    path: Path
    version: Version
    capabilities: frozenset[int]


def _version_after(label: str, text: str) -> Version | None:
    match = re.search(rf"{label}\s*(\d+)\.(\d+)", text)
    return Version(int(match[1]), int(match[2])) if match else None


def visible_cards() -> list[int]:
    report = output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    return sorted({int(major + minor) for major, minor in re.findall(r"^(\d+)\.(\d)\s*$", report, re.MULTILINE)})


def driver_version() -> Version | None:
    """The newest CUDA that the driver supports. Drivers from 610 on call it the UMD version."""
    return _version_after("CUDA (?:UMD )?Version:", output_of("nvidia-smi"))


def _nvcc_at(command: str) -> Nvcc | None:
    path = shutil.which(command)
    version = _version_after("release", output_of(path, "--version")) if path else None
    if path is None or version is None:
        return None
    capabilities = re.findall(r"compute_(\d+)", output_of(path, "--list-gpu-arch"))
    return Nvcc(Path(path).absolute(), version, frozenset(map(int, capabilities)))


def named_nvcc() -> Nvcc | None:
    command = os.environ.get("CUDACXX")
    nvcc = _nvcc_at(command) if command else None
    if command and nvcc is None:
        raise BuildError(f"CUDACXX is {command!r}, which is not a working nvcc.")
    return nvcc


def installed_nvccs() -> Iterator[Nvcc]:
    """Toolkits first, then PyPI's packages."""
    name = "nvcc.exe" if os.name == "nt" else "nvcc"
    folders = [Path(os.environ[home], "bin") for home in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(home)]
    folders += [*map(Path, os.get_exec_path()), Path(_DEFAULT_HOME, "bin")]
    folders += [programs for packages in package_folders() for programs in packages.glob("nvidia/cu[0-9]*/bin")]
    return filter(None, (_nvcc_at(str(folder.absolute() / name)) for folder in dict.fromkeys(folders)))
