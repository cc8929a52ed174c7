#include "core/system.h"

#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#include <sys/mman.h>
#endif

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace cdist {

void* find_loaded_function(const std::string& library, const char* name) {
#ifdef _WIN32
  const HMODULE handle = GetModuleHandleA((library + ".dll").c_str());
  return handle ? reinterpret_cast<void*>(GetProcAddress(handle, name)) : nullptr;
#else
  void* handle = dlopen(("lib" + library + ".so").c_str(), RTLD_LAZY | RTLD_NOLOAD);
  return handle ? dlsym(handle, name) : nullptr;
#endif
}

void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = (start + kHugePage - 1) / kHugePage, last = (start + bytes) / kHugePage;
  if (first < last) madvise(reinterpret_cast<void*>(first * kHugePage), (last - first) * kHugePage, MADV_HUGEPAGE);
#endif
}

#ifdef __x86_64__

// __builtin_cpu_supports would need a run-time library that clang-cl does not link.
static bool cpu_has(unsigned extended_features, unsigned saved_registers) {
  const auto has_all = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  unsigned a, b, c, d;
  if (!__get_cpuid(1, &a, &b, &c, &d) || !has_all(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return false;
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || !has_all(b, extended_features)) return false;
  asm volatile("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
  return has_all(a, saved_registers);
}

// The bits of XCR0 that say that the system saves these registers when it switches threads.
constexpr unsigned kYmmState = 0x06, kZmmState = 0xe6;

bool has_avx2() { return cpu_has(bit_AVX2, kYmmState); }
bool has_avx512() { return cpu_has(bit_AVX2 | bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL, kZmmState); }

#endif

}  // namespace cdist
