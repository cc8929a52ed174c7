# Driven by setup.py, which finds torch and nvcc.
cmake_minimum_required(VERSION 3.24)
project(torch_cdist_safe LANGUAGES CXX)

set(TORCH_ROOT "" CACHE PATH "The folder of the torch package")
set(CDIST_CUDA_ARCHITECTURES "" CACHE STRING "CMake CUDA architectures; empty for a build without CUDA")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
include_directories(csrc)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

file(GLOB host_sources CONFIGURE_DEPENDS csrc/core/*.cpp csrc/ops/*.cpp csrc/plan/*.cpp)
pybind11_add_module(_C NO_EXTRAS csrc/bindings/module.cpp csrc/bindings/plans.cpp csrc/bindings/python.cpp
  ${host_sources})

# Only the stable ABI is used, so the module loads beside any torch from 2.10 on. No other file may see torch's
# headers, since some releases ship a pybind11 among them that would hide ours.
add_library(cdist_torch OBJECT csrc/bindings/ops.cpp)
target_compile_definitions(cdist_torch PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
target_include_directories(cdist_torch SYSTEM PRIVATE ${TORCH_ROOT}/include)
target_link_libraries(_C PRIVATE cdist_torch)
target_link_directories(_C PRIVATE ${TORCH_ROOT}/lib)
target_link_libraries(_C PRIVATE torch_cpu ${CMAKE_DL_LIBS})
set_target_properties(_C PROPERTIES SKIP_BUILD_RPATH ON)
if(NOT APPLE)
  target_link_options(_C PRIVATE LINKER:--exclude-libs,ALL)
endif()

add_subdirectory(csrc/cpu)
target_link_libraries(_C PRIVATE cdist_cpu)

if(CDIST_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES ${CDIST_CUDA_ARCHITECTURES})
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  enable_language(CUDA)
  file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS csrc/cuda/*.cu)
  add_library(cdist_cuda STATIC ${cuda_sources})
  set_target_properties(cdist_cuda PROPERTIES CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden)
  target_compile_options(cdist_cuda PRIVATE -Xfatbin=-compress-all)
  target_link_libraries(_C PRIVATE cdist_cuda)
else()
  target_sources(_C PRIVATE csrc/cuda/not_built.cpp)
endif()

string(REPLACE ";" " " architectures "${CDIST_CUDA_ARCHITECTURES}")
set_source_files_properties(csrc/bindings/module.cpp PROPERTIES COMPILE_DEFINITIONS
  "CDIST_CUDA_VERSION=\"${CMAKE_CUDA_COMPILER_VERSION}\";CDIST_CUDA_ARCHITECTURES=\"${architectures}\"")
