"""What nvcc makes of the device code, also for cards that are not at hand."""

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
  cdist::cuda::Pipeline<1> pipeline(memory, barriers, 3, steps, {source}, 4096, 4096, 4096);
  for (int step = 0; step < steps; ++step) {
    result[step] = *pipeline.acquire(step);
    pipeline.refill(step);
    pipeline.release();
  }
#endif
}
"""
SUMS = """
#include "metrics/metrics.h"

template <class T>
__global__ void probe(cdist::Euclidean<T> euclidean, cdist::InnerProduct<T> product, T* x) {
  x[0] = euclidean.accumulate(euclidean.accumulate(0, x[1], x[2]), x[3], x[4]);
  x[5] = product.accumulate(product.accumulate(0, x[6], x[7]), x[8], x[9]);
  x[10] = euclidean.scaled_accumulate(euclidean.scaled_accumulate(0, x[11], x[12], {1, 1}), x[13], x[14], {1, 1});
}
template __global__ void probe(cdist::Euclidean<float>, cdist::InnerProduct<float>, float*);
template __global__ void probe(cdist::Euclidean<double>, cdist::InnerProduct<double>, double*);
"""


@pytest.fixture(scope="module")
def nvcc():
    found = next((nvcc for nvcc in nvidia.installed_nvccs() if 120 in nvcc.capabilities), None)
    return found or pytest.skip("needs nvcc 12.8 or later")


def compiled(nvcc, source, target, folder, kind="cubin"):
    (folder / "probe.cu").write_text(source)
    options = ["-std=c++17", f"-I{CSRC}", f"-arch=sm_{target}", f"--{kind}", "-o", "probe.out"]
    subprocess.run([nvcc.path, *options, "probe.cu"], cwd=folder, check=True)
    return (folder / "probe.out").read_bytes()


def test_no_target_makes_a_system_call(nvcc, tmp_path):
    """The driver reserves gigabytes for one, and the copies of the pipeline can become one."""
    names = architectures.for_cmake(architectures.all_targets(nvcc.capabilities)).split(";")
    for target in {name.partition("-")[0] for name in names}:
        code = compiled(nvcc, PROBE, target, tmp_path)
        assert b"probe" in code and b"__cuda_syscall" not in code, target


@pytest.mark.parametrize("target", [90, 120])
def test_every_product_of_a_sum_is_fused(nvcc, tmp_path, target):
    """A product that is left to the compiler may be rounded in one kernel and not in another."""
    code = compiled(nvcc, SUMS, target, tmp_path, "ptx")
    assert (code.count(b"fma.rn.f32"), code.count(b"fma.rn.f64")) == (6, 6)
