// What differs between operating systems. Their headers stay in system.cpp, since windows.h defines names such as min.
#pragma once

#include <cstdint>
#include <string>

namespace cdist {

// A function of a library that the process has already loaded, or null. `library` has no prefix or extension.
void* find_loaded_function(const std::string& library, const char* name);

// Faulting in a fresh result 4 KiB at a time can take longer than computing it. NumPy gives the same advice.
void advise_huge_pages(void* data, int64_t bytes);

#ifdef __x86_64__
// Whether both the CPU and the system support AVX2 with FMA, and on top of that AVX-512 F, BW, DQ and VL.
bool has_avx2();
bool has_avx512();
#endif

}  // namespace cdist
