// A multistage pipeline that streams packed tiles from the workspace into shared memory, for sm_80 and up.
//
// In each step, every warp calls acquire and refill, in either order, and then release. refill is best placed where the
// warp would wait anyway. From sm_90 on, bulk (TMA) copies fill the stages and the warps need no block-wide barrier, so
// one warp's arithmetic overlaps another's MMAs.
#pragma once

#include <cstddef>

#include "cuda/arch/memory.cuh"
#include "plan/gemm_shapes.h"

#if __CUDA_ARCH__ >= 800

// On sm_120, a bulk copy to shared::cluster is a system call, for which the driver reserves gigabytes. No nvcc that
// lacks shared::cta can compile for that card.
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
#define CDIST_BULK_COPY "cp.async.bulk.shared::cta.global"
#else
#define CDIST_BULK_COPY "cp.async.bulk.shared::cluster.global"
#endif

namespace cdist::cuda {

struct PipelineBarriers {
  uint64_t filled[plan::kMaxStages], emptied[plan::kMaxStages], departures[plan::kMaxStages];
};

struct InOrder {
  __device__ __forceinline__ int piece(int, int step) const { return step; }
};

// Each step loads `piece_bytes` from each source. The pieces of one source are contiguous in global memory, and
// order.piece(source, step) says which one a step takes. Of the first source, it loads only the `first_bytes` with
// which each piece starts.
template <int kSources, class Order = InOrder>
class Pipeline {
 public:
  // The whole block must construct it.
  __device__ __forceinline__ Pipeline(char* memory, PipelineBarriers& barriers, int stages, int steps,
                                      const char* const (&sources)[kSources], int piece_bytes, int first_bytes,
                                      int stage_bytes, Order order = {})
      : memory_(memory),
        order_(order),
        barriers_(uniform(shared_address(&barriers))),
        stages_(stages),
        steps_(steps),
        piece_bytes_(piece_bytes),
        first_bytes_(first_bytes),
        stage_bytes_(stage_bytes) {
#pragma unroll
    for (int s = 0; s < kSources; ++s) sources_[s] = sources[s];
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x == 0) {
#pragma unroll 1
      for (int stage = 0; stage < stages; ++stage) {
        initialise(filled(stage), 1);
        initialise(emptied(stage), plan::kGemmThreads);
        barriers.departures[stage] = 0;
      }
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#pragma unroll 1
      for (int step = 0; step < min(stages, steps); ++step) fill(step, step);
    }
    __syncthreads();
#else
    for (int step = 0; step < stages - 1; ++step) fill(step, step);
#endif
  }

  __device__ __forceinline__ const char* acquire(int step) {
#if __CUDA_ARCH__ >= 900
    wait(filled(stage_), phase_);
#else
    if (stages_ > 3) {
      wait_for_all_groups_but<2>();
    } else if (stages_ == 3) {
      wait_for_all_groups_but<1>();
    } else {
      wait_for_copies();
    }
    __syncthreads();
    fill(step + stages_ - 1, (stage_ == 0 ? stages_ : stage_) - 1);
#endif
    return memory_ + stage_ * stage_bytes_;
  }

  __device__ __forceinline__ void release() {
#if __CUDA_ARCH__ >= 900
    // Every lane arrives at the barrier, because racecheck cannot see that one lane arrives on behalf of its warp. Lane
    // 0 counts the warp's departure in PTX, because the compiler would warp-aggregate an atomicAdd and wait for its
    // result.
    asm volatile(
        "{\n.reg .pred first;\nsetp.eq.u32 first, %1, 0;\n"
        "mbarrier.arrive.shared::cta.b64 _, [%2];\n"
        "@first atom.shared.inc.u32 %0, [%3], %4;\n}"
        : "+r"(departure_)
        : "r"(threadIdx.x % plan::kWarp), "r"(emptied(stage_)),
          "r"(uint32_t(filled(stage_) + offsetof(PipelineBarriers, departures))), "n"(plan::kGemmWarps - 1)
        : "memory");
#endif
    if (++stage_ == stages_) {
      stage_ = 0;
      phase_ ^= 1;
    }
  }

  // The last warp to release the previous step's stage starts the next copy into it.
  __device__ __forceinline__ void refill([[maybe_unused]] int step) {
#if __CUDA_ARCH__ >= 900
    if (__any_sync(~0u, departure_ == plan::kGemmWarps - 1) && step - 1 + stages_ < steps_) {
      const int stage = (stage_ == 0 ? stages_ : stage_) - 1;
      wait(emptied(stage), phase_ ^ (stage_ == 0));
      if (threadIdx.x % plan::kWarp == 0) fill(step - 1 + stages_, stage);
    }
#endif
  }

 private:
#if __CUDA_ARCH__ >= 900
  __device__ __forceinline__ uint32_t filled(int stage) const { return barriers_ + stage * sizeof(uint64_t); }
  __device__ __forceinline__ uint32_t emptied(int stage) const {
    return filled(stage) + offsetof(PipelineBarriers, emptied);
  }

  static __device__ __forceinline__ void initialise(uint32_t barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
  }

  static __device__ __forceinline__ void wait(uint32_t barrier, int phase) {
    asm volatile(
        "{\n.reg .pred done;\nagain:\n"
        "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again;\n}" ::"r"(barrier),
        "r"(phase)
        : "memory");
  }

  // One thread calls this.
  __device__ __forceinline__ void fill(int step, int stage) const {
    const uint32_t barrier = filled(stage);
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier),
                 "r"(first_bytes_ + (kSources - 1) * piece_bytes_)
                 : "memory");
#pragma unroll
    for (int s = 0; s < kSources; ++s) {
      asm volatile(CDIST_BULK_COPY ".mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(destination(stage, s)),
                   "l"(source_of(s, step)), "r"(bytes_of(s)), "r"(barrier)
                   : "memory");
    }
  }
#else
  // The whole block calls this. Steps past the end commit an empty group, which keeps the group count that acquire
  // relies on.
  __device__ __forceinline__ void fill(int step, int stage) const {
#pragma unroll
    for (int s = 0; s < kSources && step < steps_; ++s) {
      const char* source = source_of(s, step);
#pragma unroll 4
      for (int first = 0; first < piece_bytes_; first += plan::kGemmThreads * 16) {
        const int at = first + threadIdx.x * 16;
        copy_chunk_async_if(at < bytes_of(s), destination(stage, s) + at, source + at);
      }
    }
    commit_copies();
  }
#endif

  __device__ __forceinline__ int bytes_of(int source) const { return source == 0 ? first_bytes_ : piece_bytes_; }
  __device__ __forceinline__ const char* source_of(int source, int step) const {
    return sources_[source] + int64_t{order_.piece(source, step)} * piece_bytes_;
  }
  __device__ __forceinline__ uint32_t destination(int stage, int source) const {
    return shared_address(memory_) + stage * stage_bytes_ + source * piece_bytes_;
  }

  char* memory_;
  Order order_;
  uint32_t barriers_;
  const char* sources_[kSources];
  int stages_, steps_, piece_bytes_, first_bytes_, stage_bytes_, stage_ = 0, phase_ = 0;
  unsigned departure_ = 0;
};

}  // namespace cdist::cuda

#undef CDIST_BULK_COPY

#endif
