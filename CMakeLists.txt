# Driven by setup.py, which finds torch and nvcc.
cmake_minimum_required(VERSION 3.24)

# On Windows only clang-cl will do: MSVC has no vector types, and torch cannot catch MinGW's exceptions.
if(CMAKE_HOST_WIN32 AND NOT DEFINED ENV{CXX})
  find_program(CMAKE_CXX_COMPILER clang-cl)
endif()
string(CONCAT needs_clang_cl
  "On Windows the build needs clang-cl. In the Visual Studio Installer, add \"Desktop development with C++\" and its "
  "component \"C++ Clang Compiler for Windows\". Then install from the x64 Native Tools Command Prompt, with CXX unset.")
if(CMAKE_CXX_COMPILER MATCHES "NOTFOUND$")
  message(FATAL_ERROR "${needs_clang_cl}")
endif()
project(torch_cdist_safe LANGUAGES CXX)
if(WIN32 AND NOT (MSVC AND CMAKE_CXX_COMPILER_ID MATCHES "Clang"))
  message(FATAL_ERROR "The C++ compiler is ${CMAKE_CXX_COMPILER}. ${needs_clang_cl}")
endif()

set(TORCH_ROOT "" CACHE PATH "The folder of the torch package")
set(CDIST_CUDA_ARCHITECTURES "" CACHE STRING "CMake CUDA architectures; empty for a build without CUDA")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
include_directories(csrc)

if(MSVC)
  # Without /permissive-, templates are parsed late, and torch's headers then take a list for an optional one.
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:/W4;/permissive->")
  # nvcc calls MSVC itself, which follows the standard only when asked to.
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=/permissive-,/Zc:preprocessor,/Zc:__cplusplus,/bigobj>")
  # With its constexpr constructor, std::mutex crashes in an older msvcp140.dll, which another package may have loaded.
  add_compile_definitions(NOMINMAX _CRT_SECURE_NO_WARNINGS _DISABLE_CONSTEXPR_MUTEX_CONSTRUCTOR)
else()
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
endif()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

file(GLOB host_sources CONFIGURE_DEPENDS csrc/core/*.cpp csrc/ops/*.cpp csrc/plan/*.cpp)
pybind11_add_module(_C NO_EXTRAS csrc/bindings/module.cpp csrc/bindings/plans.cpp csrc/bindings/python.cpp
  ${host_sources})

# Most of these files are short, and would spend half of their time on the standard headers.
target_precompile_headers(_C PRIVATE <algorithm> <cmath> <functional> <memory> <optional> <sstream> <variant> <vector>)

# Only the stable ABI is used, so the module loads beside any torch from 2.10 on. No other file may see torch's
# headers, since some releases ship a pybind11 among them that would hide ours.
add_library(cdist_torch OBJECT csrc/bindings/ops.cpp)
target_compile_definitions(cdist_torch PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
target_include_directories(cdist_torch SYSTEM PRIVATE ${TORCH_ROOT}/include)
target_link_libraries(_C PRIVATE cdist_torch)
target_link_directories(_C PRIVATE ${TORCH_ROOT}/lib)
target_link_libraries(_C PRIVATE torch_cpu ${CMAKE_DL_LIBS})
set_target_properties(_C PROPERTIES SKIP_BUILD_RPATH ON)
if(NOT APPLE AND NOT WIN32)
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
