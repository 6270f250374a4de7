// AVX-512 with VNNI: Cascade Lake, Ice Lake and later. Every processor with VNNI has the BW, DQ and VL parts.
#if defined(__x86_64__)
#include "prelude.h"

PHALANX_BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma,f16c")
#include "avx512.h"

#include "../table.h"
PHALANX_END_TARGET

extern const phalanx::InstructionSet kAvx512{
    "avx512", [] { return __builtin_cpu_supports("avx512vnni") != 0; }, phalanx::find};
#endif
