// The kernels for AVX2, FMA and F16C.
//
// Whatever other files also use is included before the target changes. Otherwise the linker could keep this file's
// copy of an inline function, and run it on a processor without AVX2.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "kernel.h"

#if defined(__x86_64__)
#include <immintrin.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define PHALANX_AVX2
#include "table.h"

const phalanx::Kernel* phalanx::find_avx2(std::string_view dtype, std::string_view name) { return find(dtype, name); }

#if defined(__clang__)
#pragma clang attribute pop
#endif

#else
const phalanx::Kernel* phalanx::find_avx2(std::string_view, std::string_view) { return nullptr; }
#endif
