"""Builds torch_cdist_safe._C with CMake and Ninja. It reads torch's headers but never imports torch.

TORCH_CDIST_SAFE_CUDA  1: a missing nvcc is an error. 0: build for the CPU alone. Unset: use nvcc if there is one.
TORCH_CUDA_ARCH_LIST   such as "8.0;9.0+PTX". Unset: the visible cards, or else a short list from 7.5 up.
MAX_JOBS               how many compilers run at once.
"""

import importlib.util
import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
TORCH_REQUIREMENT = "torch>=2.10"
OLDEST_ARCHITECTURE = 75
DEFAULT_ARCHITECTURES = "7.5;8.0;9.0+PTX"
NAMED_ARCHITECTURES = {
    "Turing": "7.5+PTX",
    "Ampere": "8.0;8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0;12.0+PTX",
}


def find_torch() -> Path | None:
    """Finds a torch of 2.10 or later. Build isolation hides the user's from imports, but leaves it readable."""
    spec = importlib.util.find_spec("torch")
    folders = [sysconfig.get_path("platlib"), *site.getsitepackages(), site.getusersitepackages()]
    candidates = [Path(spec.origin).parent] if spec and spec.origin else []
    candidates += [Path(folder) / "torch" for folder in folders]
    # uv and build run this in an environment of their own, where only PATH still leads to the user's.
    for programs in os.get_exec_path():
        candidates += Path(programs).parent.glob("lib/python3*/site-packages/torch")
    return next((path for path in candidates if (path / "include/torch/csrc/stable/device.h").exists()), None)


def find_nvcc() -> str | None:
    wanted = os.environ.get("TORCH_CDIST_SAFE_CUDA", "")
    if wanted not in ("", "0", "1"):
        sys.exit(f"TORCH_CDIST_SAFE_CUDA must be 0 or 1, but is {wanted!r}")
    if wanted == "0":
        return None
    homes = [os.environ[name] for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    candidates = [os.environ.get("CUDACXX", ""), *(f"{home}/bin/nvcc" for home in homes), "nvcc"]
    nvcc = next(filter(None, map(shutil.which, [*candidates, "/usr/local/cuda/bin/nvcc"])), None)
    if nvcc is None and wanted == "1":
        sys.exit("TORCH_CDIST_SAFE_CUDA=1, but nvcc is not on PATH, under CUDA_HOME or in /usr/local/cuda")
    return nvcc


def output_of(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def visible_architectures(nvcc: str) -> str:
    """The cards of this machine. One that is newer than nvcc runs the PTX of the default list."""
    known = re.findall(r"compute_(\d+)", output_of(nvcc, "--list-gpu-arch"))
    cards = re.findall(r"(\d+)\.(\d)", output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"))
    cards = [(major, minor) for major, minor in cards if int(major + minor) >= OLDEST_ARCHITECTURE]
    if any(major + minor not in known for major, minor in cards):
        return ""
    return ";".join(f"{major}.{minor}" for major, minor in cards)


def cmake_architectures(nvcc: str) -> str:
    wanted = os.environ.get("TORCH_CUDA_ARCH_LIST") or visible_architectures(nvcc) or DEFAULT_ARCHITECTURES
    for name, numbers in NAMED_ARCHITECTURES.items():
        wanted = wanted.replace(name, numbers)
    targets = []
    for entry in wanted.replace(";", " ").split():
        match = re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", entry)
        if not match:
            sys.exit(f"TORCH_CUDA_ARCH_LIST has the entry {entry!r}; expected the like of 8.6 or 9.0+PTX")
        number = int(match[1] + match[2])
        if number < OLDEST_ARCHITECTURE:
            print(f"torch_cdist_safe: skipping architecture {entry}; the kernels need 7.5 or later", file=sys.stderr)
            continue
        # Hopper's own tensor-core instructions exist only in the target 90a.
        targets.append("90a-real" if number == 90 else f"{number}-real")
        if match[3]:
            targets.append(f"{number}-virtual")
    if not targets:
        sys.exit(f"TORCH_CUDA_ARCH_LIST is {wanted!r}, but the kernels need 7.5 or later")
    return ";".join(dict.fromkeys(targets))


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        import pybind11

        torch_root = find_torch()
        if torch_root is None:
            sys.exit(f"The build needs the headers of {TORCH_REQUIREMENT}. Install torch, then try again.")
        nvcc = find_nvcc()
        options = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": Path(self.get_ext_fullpath(ext.name)).resolve().parent,
            "CMAKE_MAKE_PROGRAM": shutil.which("ninja") or "ninja",
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
            "TORCH_ROOT": torch_root,
            "CDIST_CUDA_ARCHITECTURES": cmake_architectures(nvcc) if nvcc else "",
        }
        if nvcc:
            options["CMAKE_CUDA_COMPILER"] = nvcc
        else:
            print("torch_cdist_safe: building for the CPU alone, without nvcc", file=sys.stderr)
        definitions = [f"-D{name}={value}" for name, value in options.items()]
        jobs = os.environ.get("MAX_JOBS") or str(os.cpu_count() or 1)
        configure = ["cmake", "--fresh", "-G", "Ninja", "-S", str(ROOT), "-B", self.build_temp, *definitions]
        subprocess.run(configure, check=True)
        subprocess.run(["cmake", "--build", self.build_temp, "--parallel", jobs], check=True)


setup(
    ext_modules=[Extension("torch_cdist_safe._C", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
    # Naming torch in pyproject.toml would download gigabytes for every isolated build.
    setup_requires=[] if find_torch() else [TORCH_REQUIREMENT],
)
