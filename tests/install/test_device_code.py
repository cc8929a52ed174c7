"""No target makes a system call, for which the driver reserves gigabytes. The copies of the pipeline can become one."""

import subprocess
from pathlib import Path

import pytest

from build_support import architectures, nvidia

CSRC = Path(__file__).parents[2] / "csrc"
PROBE = """
#include "cuda/arch/pipeline.cuh"

__global__ void probe(const char* source, char* result, int steps) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ char memory[];
  __shared__ cdist::cuda::PipelineBarriers barriers;
  cdist::cuda::Pipeline<1> pipeline(memory, barriers, 3, steps, {source}, 4096, 4096);
  for (int step = 0; step < steps; ++step) {
    result[step] = *pipeline.acquire(step);
    pipeline.refill(step);
    pipeline.release();
  }
#endif
}
"""


@pytest.fixture(scope="module")
def nvcc():
    found = next((nvcc for nvcc in nvidia.installed_nvccs() if 120 in nvcc.capabilities), None)
    return found or pytest.skip("needs nvcc 12.8 or later")


def machine_code(nvcc, source, target, folder):
    (folder / "probe.cu").write_text(source)
    options = ["-std=c++17", f"-I{CSRC}", f"-arch=sm_{target}", "--cubin", "-o", "probe.cubin"]
    subprocess.run([nvcc.path, *options, "probe.cu"], cwd=folder, check=True)
    return (folder / "probe.cubin").read_bytes()


def test_no_target_makes_a_system_call(nvcc, tmp_path):
    names = architectures.for_cmake(architectures.all_targets(nvcc.capabilities)).split(";")
    for target in {name.partition("-")[0] for name in names}:
        code = machine_code(nvcc, PROBE, target, tmp_path)
        assert b"probe" in code and b"__cuda_syscall" not in code, target
