// The operations that both AVX-512 sets have.
#pragma once

#define PHALANX_LANES 16
#define PHALANX_BYTE_DOTS
#define PHALANX_BYTE_SHUFFLES
#include "lanes.h"

namespace phalanx {
namespace {

// 24 sums of the 32 registers. A head of 64 is four panels.
constexpr int kTileRows = 8, kTilePanels = 3, kAttentionPanels = 4;
constexpr bool kSignedCodes = false;

PHALANX_INLINE Vec splat(float x) { return _mm512_set1_ps(x); }
PHALANX_INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
PHALANX_INLINE Vec larger(Vec a, Vec b) { return _mm512_max_ps(a, b); }
PHALANX_INLINE unsigned lanes_set(Mask mask) { return _mm512_movepi32_mask(__m512i(mask)); }
PHALANX_INLINE Vec widen(const Float16* from) { return _mm512_cvtph_ps(read<__m256i>(from)); }
PHALANX_INLINE void narrow(Vec v, Float16* to) { write(to, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }
PHALANX_INLINE Halves sign_extend(const void* from) { return Halves(_mm256_cvtepi8_epi16(read<__m128i>(from))); }
PHALANX_INLINE Vec look_up(Vec table, Bits indices) { return _mm512_permutexvar_ps(__m512i(indices), table); }

template <int N>
PHALANX_INLINE Octets repeat(const void* from) {
  if constexpr (N == 16) return Octets(_mm512_broadcast_i32x4(read<__m128i>(from)));
  else return Octets(_mm512_broadcast_i64x4(read<__m256i>(from)));
}
PHALANX_INLINE Octets shuffle(Octets table, Octets indices) {
  return Octets(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
}
PHALANX_INLINE Octets low_bytes(Bits a, Bits b) {
  return Octets(_mm512_packus_epi16(__m512i(a & 0x00FF00FF), __m512i(b & 0x00FF00FF)));
}
PHALANX_INLINE void interleave(Octets low, Octets high, Bits (&words)[2]) {
  words[0] = Bits(_mm512_unpacklo_epi8(__m512i(low), __m512i(high)));
  words[1] = Bits(_mm512_unpackhi_epi8(__m512i(low), __m512i(high)));
}
PHALANX_INLINE uint64_t top_bits(Octets bytes) { return _mm512_movepi8_mask(__m512i(bytes)); }

// Given the intrinsics instead, GCC copies sums between registers and spills some.
PHALANX_INLINE void accumulate(Vec& sum, Vec a, Vec b) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
}

PHALANX_INLINE void dot_bytes(Mask& sum, Bits codes, Bits digits) {
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(digits));
}

}  // namespace
}  // namespace phalanx
