#include "core/system.h"

#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#include <sys/mman.h>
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

}  // namespace cdist
