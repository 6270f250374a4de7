// What a file in this folder includes before it changes the compiler's target. Otherwise the linker could keep that
// file's copy of an inline function, and run it on a processor that lacks its instructions.
//
// An instruction set is one file here and one line in sets.cpp. The file defines PHALANX_LANES, includes lanes.h,
// defines what lanes.h lists, and includes table.h, which compiles every kernel over those.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>

#include "../kernel.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#include <sys/auxv.h>
#endif

#define PHALANX_PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define PHALANX_BEGIN_TARGET(names) \
  PHALANX_PRAGMA(clang attribute push(__attribute__((target(names))), apply_to = function))
#define PHALANX_END_TARGET PHALANX_PRAGMA(clang attribute pop)
#else
#define PHALANX_BEGIN_TARGET(names) PHALANX_PRAGMA(GCC push_options) PHALANX_PRAGMA(GCC target(names))
#define PHALANX_END_TARGET PHALANX_PRAGMA(GCC pop_options)
#endif
