"""A machine made of stand-in programs, for the build's choices."""

import os

import pytest

from build_support import nvidia, torch_root

_CAPABILITIES = {
    "11.8": (60, 70, 75, 80, 86, 87, 89, 90),
    "12.4": (60, 70, 75, 80, 86, 87, 89, 90),
    "12.9": (60, 70, 75, 80, 86, 87, 89, 90, 100, 101, 103, 120, 121),
    "13.0": (75, 80, 86, 87, 88, 89, 90, 100, 110, 103, 120, 121),
}
_VARIABLES = ("CUDACXX", "CUDA_HOME", "CUDA_PATH", "MAX_JOBS", "TORCH_CUDA_ARCH_LIST", "TORCH_CDIST_SAFE_CUDA")


class Machine:
    def __init__(self, root):
        self.root, self.programs, self.packages = root, root / "bin", root / "lib/python3.12/site-packages"
        self.programs.mkdir()

    def _program(self, path, option, answer, otherwise):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\ncase \"$1\" in {option}) echo '{answer}';; *) echo '{otherwise}';; esac\n")
        path.chmod(0o755)
        return path

    def add_cards(self, *capabilities, driver="13.0", label="CUDA Version"):
        banner = f"| NVIDIA-SMI 580.95.05    Driver Version: 580.95.05    {label}: {driver}    |"
        self._program(self.programs / "nvidia-smi", "--query-gpu=compute_cap", "\n".join(capabilities), banner)

    def add_nvcc(self, version, folder=None):
        known = "\n".join(f"compute_{number}" for number in _CAPABILITIES[version])
        about = f"nvcc: NVIDIA (R) Cuda compiler driver\nCuda compilation tools, release {version}, V{version}.88"
        return self._program((folder or self.programs) / "nvcc", "--list-gpu-arch", known, about)

    def add_pypi_nvcc(self):
        return self.add_nvcc("13.0", self.packages / "nvidia/cu13/bin")


def bare_machine(tmp_path, monkeypatch):
    """A machine with no card, nvcc or torch."""
    if os.name == "nt":
        pytest.skip("the stand-ins are shell scripts")
    machine = Machine(tmp_path)
    for name in (*_VARIABLES, "TORCH_CDIST_SAFE_TORCH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(machine.programs))
    monkeypatch.setattr(nvidia, "_DEFAULT_HOME", str(tmp_path / "usr/local/cuda"))
    for module in (nvidia, torch_root):
        folders = module.package_folders
        monkeypatch.setattr(module, "package_folders", lambda f=folders: [x for x in f() if tmp_path in x.parents])
    monkeypatch.setattr(torch_root, "find_spec", lambda name: None)
    return machine
