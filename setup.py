"""Builds torch_cdist_safe._C with CMake and Ninja. docs/install.md lists the variables that it reads."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT))

from build_support.cuda import CPU_SWITCH, CudaBuild, choose_cuda_build, cuda_requirements  # noqa: E402
from build_support.system import BuildError, job_options  # noqa: E402
from build_support.torch_root import TORCH_REQUIREMENT, find_torch  # noqa: E402


def cuda_options(cuda: CudaBuild | None) -> dict[str, str]:
    if cuda is None:
        return {"CDIST_CUDA_ARCHITECTURES": ""}
    return {"CDIST_CUDA_ARCHITECTURES": cuda.cmake_architectures, "CMAKE_CUDA_COMPILER": cuda.nvcc.path.as_posix()}


def cmake_environment(cuda: CudaBuild | None) -> dict[str, str]:
    environment = dict(os.environ)
    if cuda and cuda.nvcc.path.match("nvidia/cu*/bin/nvcc"):
        # PyPI's nvcc 13.0 looks in lib64 for the runtime, which its packages put in lib.
        folders = [str(cuda.nvcc.path.parents[1] / "lib"), environment.get("LIBRARY_PATH")]
        environment["LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
    return environment


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        cuda, jobs, torch_root = choose_cuda_build(), job_options(), find_torch()
        if torch_root is None:
            raise BuildError(f"The build needs the headers of {TORCH_REQUIREMENT}. Install torch, then try again.")
        import pybind11

        paths = {
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": Path(self.get_ext_fullpath(ext.name)).resolve().parent,
            "CMAKE_MAKE_PROGRAM": Path(shutil.which("ninja") or "ninja"),
            "Python_EXECUTABLE": Path(sys.executable),
            "pybind11_DIR": Path(pybind11.get_cmake_dir()),
            "TORCH_ROOT": torch_root,
        }
        options = {"CMAKE_BUILD_TYPE": "Release", **{name: path.as_posix() for name, path in paths.items()}}
        definitions = [f"-D{name}={value}" for name, value in (options | cuda_options(cuda)).items()]
        purpose = f"{cuda.cmake_architectures} with {cuda.nvcc.path} ({cuda.nvcc.version})" if cuda else "the CPU alone"
        print(f"torch_cdist_safe: building for {purpose}, against {torch_root}", flush=True)
        for arguments in (
            ["--fresh", "-G", "Ninja", "-S", str(ROOT), "-B", self.build_temp, *definitions],
            ["--build", self.build_temp, *jobs],
        ):
            if subprocess.run(["cmake", *arguments], env=cmake_environment(cuda)).returncode:
                raise BuildError(f"The build for {purpose} failed: see above. {CPU_SWITCH if cuda else ''}")


def build_requirements() -> list[str]:
    """Naming these in pyproject.toml would download gigabytes for every isolated build."""
    fetches_torch = find_torch() is None
    return [TORCH_REQUIREMENT] * fetches_torch + cuda_requirements(fetches_torch)


try:
    setup(
        ext_modules=[Extension("torch_cdist_safe._C", sources=[])],
        cmdclass={"build_ext": CMakeBuild},
        setup_requires=build_requirements(),
    )
except BuildError as error:
    sys.exit(f"torch_cdist_safe: {error}")
