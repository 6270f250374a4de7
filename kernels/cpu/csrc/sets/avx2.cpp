// AVX2, FMA and F16C: x86-64 servers since Haswell and Zen.
#if defined(__x86_64__)
#include "prelude.h"

PHALANX_BEGIN_TARGET("avx2,fma,f16c")
#define PHALANX_LANES 8
#define PHALANX_AVX2_DIGITS
#define PHALANX_BYTE_SHUFFLES
#include "lanes.h"

namespace phalanx {
namespace {

// Twelve sums, a column of a panel, a multiplier and a mask fill the sixteen registers.
constexpr int kTileRows = 6, kTilePanels = 1, kAttentionPanels = 1;

PHALANX_INLINE Vec splat(float x) { return _mm256_set1_ps(x); }
PHALANX_INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
PHALANX_INLINE Vec larger(Vec a, Vec b) { return _mm256_max_ps(a, b); }
PHALANX_INLINE unsigned lanes_set(Mask mask) { return _mm256_movemask_ps(Vec(mask)); }
PHALANX_INLINE Vec widen(const Float16* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
PHALANX_INLINE void narrow(Vec v, Float16* to) { write(to, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }
PHALANX_INLINE Halves sign_extend(const void* from) {
  return Halves(_mm_cvtepi8_epi16(__m128i{read<long long>(from)}));
}

template <int N>
PHALANX_INLINE Octets repeat(const void* from) {
  static_assert(N == 16);
  return Octets(_mm256_broadcastsi128_si256(read<__m128i>(from)));
}
PHALANX_INLINE Octets shuffle(Octets table, Octets indices) {
  return Octets(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
}
PHALANX_INLINE Octets low_bytes(Bits a, Bits b) {
  return Octets(_mm256_packus_epi16(__m256i(a & 0x00FF00FF), __m256i(b & 0x00FF00FF)));
}
PHALANX_INLINE void interleave(Octets low, Octets high, Bits (&words)[2]) {
  words[0] = Bits(_mm256_unpacklo_epi8(__m256i(low), __m256i(high)));
  words[1] = Bits(_mm256_unpackhi_epi8(__m256i(low), __m256i(high)));
}
PHALANX_INLINE uint64_t top_bits(Octets bytes) { return uint32_t(_mm256_movemask_epi8(__m256i(bytes))); }

// With no register to spare, GCC spills the sums if it is free to choose these instructions' forms and order.
PHALANX_INLINE void accumulate(Vec& sum, Vec a, Vec b) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
}

}  // namespace
}  // namespace phalanx

#include "../table.h"
PHALANX_END_TARGET

// Every processor with both has F16C, which older compilers cannot ask about.
extern const phalanx::InstructionSet kAvx2{
    "avx2", [] { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }, phalanx::find};
#endif
