add_library(cdist_cpu STATIC reference.cpp)
target_include_directories(cdist_cpu SYSTEM PRIVATE ${TORCH_ROOT}/include)
