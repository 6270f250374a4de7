// The types that weights and the cache are stored in, and the strip: kStrip elements that widen to two vectors.
//
// Element i of a strip is stored at place<Element>(i). Where widening is done with integer instructions, the two
// vectors are interleaved, so that each is one half of every 32-bit word and no shuffle is needed.
#pragma once

#include "vector.h"

namespace phalanx {
namespace {

constexpr int kStrip = 2 * kLanes;

struct BFloat16 {
  uint16_t bits;
};

struct Float16 {
  uint16_t bits;
};

struct Strip {
  Vec low, high;
};

template <class Element>
constexpr int place(int i) {
#ifdef PHALANX_AVX2
  constexpr bool interleaved = std::is_same_v<Element, BFloat16>;
#else
  constexpr bool interleaved = sizeof(Element) == 2;
#endif
  return interleaved ? i % kLanes * 2 + i / kLanes : i;
}

// Narrowing rounds to nearest, ties to even, as torch does.

PHALANX_INLINE Strip widen(const float* strip) { return {load(strip), load(strip + kLanes)}; }
PHALANX_INLINE void narrow(float x, float& to) { to = x; }

PHALANX_INLINE Strip widen(const BFloat16* strip) {
  const Bits pairs = read<Bits>(strip);
  return {Vec(pairs << 16), Vec(pairs & 0xFFFF0000u)};
}

PHALANX_INLINE void narrow(float x, BFloat16& to) {
  const uint32_t bits = read<uint32_t>(&x);
  to.bits = x != x ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

#ifdef PHALANX_AVX2
PHALANX_INLINE Strip widen(const Float16* strip) {
  return {_mm256_cvtph_ps(read<__m128i>(strip)), _mm256_cvtph_ps(read<__m128i>(strip + kLanes))};
}

PHALANX_INLINE void narrow(float x, Float16& to) { to.bits = _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT); }
#else
// Of the float16 in the top half of each word.
PHALANX_INLINE Vec widen_top(Bits words) {
  const Bits magnitude = (words & 0x7FFF0000u) >> 3;
  // The product corrects the exponent's bias, for subnormals too.
  const Bits finite = Bits(Vec(magnitude) * 0x1p112f);
  const Bits infinite_or_nan = Bits(Mask(magnitude) >= 0x0F800000) & 0x7F800000u;
  return Vec(finite | infinite_or_nan | (words & 0x80000000u));
}

PHALANX_INLINE Strip widen(const Float16* strip) {
  const Bits pairs = read<Bits>(strip);
  return {widen_top(pairs << 16), widen_top(pairs)};
}

PHALANX_INLINE void narrow(float x, Float16& to) {
  const float magnitude = std::fabs(x);
  const uint32_t bits = read<uint32_t>(&magnitude);
  if (x != x) to.bits = 0x7E00;
  else if (magnitude >= 65520.f) to.bits = 0x7C00;
  else if (magnitude < 0x1p-14f) to.bits = std::lrint(magnitude * 0x1p24f);
  else to.bits = (bits - (112u << 23) + 0xFFF + (bits >> 13 & 1)) >> 13;
  to.bits |= std::signbit(x) << 15;
}
#endif

}  // namespace
}  // namespace phalanx
