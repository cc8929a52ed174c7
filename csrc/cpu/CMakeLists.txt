add_library(cdist_cpu STATIC backend.cpp build_tree.cpp gemm.cpp instruction_sets.cpp reduction.cpp schedule.cpp
  sort_edges.cpp spatial.cpp workers.cpp)
# Lattices are set up there, and the kernels must get the same bits from them.
set_source_files_properties(spatial.cpp PROPERTIES COMPILE_OPTIONS $<$<BOOL:${MSVC}>:/clang:>-ffp-contract=off)

# Only the kernels get an instruction set's flags. They fuse multiply-adds by name and never at the compiler's choice,
# so that every tile shape rounds alike.
function(add_kernels name)
  add_library(cdist_cpu_${name} OBJECT kernels.cpp gemm_kernels.cpp reduction_kernels.cpp spatial_kernels.cpp)
  target_compile_definitions(cdist_cpu_${name} PRIVATE CDIST_INSTRUCTION_SET=${name})
  set(flags -O2 -ffp-contract=off -fno-math-errno -fno-exceptions ${ARGN})
  if(MSVC)
    list(TRANSFORM flags PREPEND /clang:)
  endif()
  target_compile_options(cdist_cpu_${name} PRIVATE ${flags})
  target_sources(cdist_cpu PRIVATE $<TARGET_OBJECTS:cdist_cpu_${name}>)
endfunction()

add_kernels(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  add_kernels(avx2 -mavx2 -mfma -mf16c)
  add_kernels(avx512 -mavx2 -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  target_compile_definitions(cdist_cpu PRIVATE CDIST_WITH_AVX)
endif()
