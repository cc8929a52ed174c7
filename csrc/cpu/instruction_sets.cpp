// Chooses the instruction set.
#include <cstdlib>
#include <stdexcept>
#include <string>

#include "core/system.h"
#include "cpu/backend.h"
#include "cpu/gemm.h"
#include "cpu/reduction.h"
#include "cpu/spatial.h"

namespace cdist::cpu {
namespace {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
  const GemmKernels* gemm_kernels;
  const ReductionKernels* reduction_kernels;
  const SpatialKernels* spatial_kernels;
  bool supported;
};

InstructionSet choose_instruction_set() {
  const InstructionSet best_first[] = {
#ifdef CDIST_WITH_AVX
      {"avx512", &avx512::kKernels, &avx512::kGemmKernels, &avx512::kReductionKernels, &avx512::kSpatialKernels,
       has_avx512()},
      {"avx2", &avx2::kKernels, &avx2::kGemmKernels, &avx2::kReductionKernels, &avx2::kSpatialKernels, has_avx2()},
#endif
      {"baseline", &baseline::kKernels, &baseline::kGemmKernels, &baseline::kReductionKernels,
       &baseline::kSpatialKernels, true},
  };
  const char* variable = std::getenv("TORCH_CDIST_SAFE_CPU");
  const std::string wanted = variable ? variable : "";
  std::string choices;
  for (const InstructionSet& set : best_first) {
    if (!set.supported) continue;
    if (wanted.empty() || wanted == set.name) return set;
    choices += (choices.empty() ? "" : ", ") + std::string(set.name);
  }
  throw std::runtime_error("TORCH_CDIST_SAFE_CPU is '" + wanted + "', but the choices on this CPU are: " + choices);
}

const InstructionSet& in_use() {
  static const InstructionSet set = choose_instruction_set();
  return set;
}

}  // namespace

const char* instruction_set() { return in_use().name; }
const Kernels& kernels() { return *in_use().kernels; }
const GemmKernels& gemm_kernels() { return *in_use().gemm_kernels; }
const ReductionKernels& reduction_kernels() { return *in_use().reduction_kernels; }
const SpatialKernels& spatial_kernels() { return *in_use().spatial_kernels; }

}  // namespace cdist::cpu
