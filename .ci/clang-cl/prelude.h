// Included before every file. It makes MinGW's C headers pass for Microsoft's.
#pragma once

// They need __GNUC__, but pybind11 must not take the compiler for g++.
#undef __GNUG__

#define ___mb_cur_max_l_func(locale) ___mb_cur_max_func()
#define _strtof_l _strtod_l
#define _strtold_l _strtod_l

// Their setjmp.h clashes with Clang's intrin.h, which needs only this name from it.
#define _INC_SETJMP
typedef void* jmp_buf;

#include <math.h>

using std::__math::isfinite;
using std::__math::isinf;
using std::__math::isnan;

inline long long abs(long long a) { return a < 0 ? -a : a; }
