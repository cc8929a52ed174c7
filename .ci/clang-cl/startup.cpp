// What a DLL takes from Visual Studio's static libraries: its entry point, and the helpers that compiled code calls.
#include <stdint.h>
#include <stdlib.h>

#include <thread>

using Initializer = void (*)();

// The linker sorts these sections by name, and the compiler puts the constructors of globals between the two.
__attribute__((section(".CRT$XCA"))) extern const Initializer kFirstInitializer[1]{};
__attribute__((section(".CRT$XCZ"))) extern const Initializer kLastInitializer[1]{};

// The states of the guard of a function's static variable.
constexpr int kFresh = 0, kBusy = -1, kDone = -2;

extern "C" {

void _initterm(const Initializer* first, const Initializer* last);

int _DllMainCRTStartup(void*, unsigned reason, void*) {
  constexpr unsigned kProcessAttach = 1;
  if (reason == kProcessAttach) _initterm(kFirstInitializer, kLastInitializer);
  return true;
}

// Python never unloads a module, so its globals need no destruction.
int atexit(Initializer) { return 0; }

thread_local int _Init_thread_epoch = kDone;

void _Init_thread_header(int* guard) {
  while (__sync_val_compare_and_swap(guard, kFresh, kBusy) == kBusy) std::this_thread::yield();
}
void _Init_thread_footer(int* guard) { __atomic_store_n(guard, kDone, __ATOMIC_RELEASE); }
void _Init_thread_abort(int* guard) { __atomic_store_n(guard, kFresh, __ATOMIC_RELEASE); }

int _fltused;
void* type_info_vtable[1] asm("??_7type_info@@6B@");

}  // extern "C"
