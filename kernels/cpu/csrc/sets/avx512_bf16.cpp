// AVX-512 with bfloat16 dot products: Zen 4, Sapphire Rapids and later.
#if defined(__x86_64__)
#include "prelude.h"

PHALANX_BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512bf16,avx512vbmi,avx512vbmi2,bmi2,fma,f16c")
#define PHALANX_PAIR_DOTS
#define PHALANX_BYTE_EXPAND
#include "avx512.h"

namespace phalanx {
namespace {

PHALANX_INLINE void dot_pairs(Vec& sum, Bits a, Bits b) {
  asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
}

// Subnormals become zero, as they would in dot_pairs.
PHALANX_INLINE void store(BFloat16* to, Vec v) { write(to, _mm512_cvtneps_pbh(v)); }
PHALANX_INLINE Bits pair_up(Vec a, Vec b) { return Bits(_mm512_cvtne2ps_pbh(b, a)); }

}  // namespace
}  // namespace phalanx

#include "../table.h"
PHALANX_END_TARGET

extern const phalanx::InstructionSet kAvx512Bf16{
    "avx512-bf16",
    [] {
      return __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bf16") &&
             __builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("avx512vbmi2");
    },
    phalanx::find};
#endif
