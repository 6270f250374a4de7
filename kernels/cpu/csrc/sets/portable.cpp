// Any processor, on vectors of 16 bytes and with no fused multiply-add.
#include "prelude.h"

#define PHALANX_LANES 4
#include "lanes.h"

namespace phalanx {
namespace {

constexpr int kTileRows = 3, kTilePanels = 1, kAttentionPanels = 1;

PHALANX_INLINE Vec splat(float x) { return Vec{x, x, x, x}; }
PHALANX_INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return a * b + c; }
PHALANX_INLINE void accumulate(Vec& sum, Vec a, Vec b) { sum = multiply_add(a, b, sum); }
PHALANX_INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }
PHALANX_INLINE unsigned lanes_set(Mask mask) { return (mask[0] & 1) | (mask[1] & 2) | (mask[2] & 4) | (mask[3] & 8); }
PHALANX_INLINE Halves sign_extend(const void* from) { return __builtin_convertvector(read<Bytes>(from), Halves); }

PHALANX_INLINE Vec widen(const Float16* from) {
  const Bits halves = __builtin_convertvector(read<Halves>(from), Bits), magnitude = (halves & 0x7FFF) << 13;
  // The product corrects the exponent's bias, for subnormals too.
  const Bits finite = Bits(Vec(magnitude) * 0x1p112f);
  const Bits infinite_or_nan = Bits(Mask(magnitude) >= 0x0F800000) & 0x7F800000u;
  return Vec(finite | infinite_or_nan | (halves & 0x8000) << 16);
}

PHALANX_INLINE void narrow(Vec v, Float16* to) {
  for (int i = 0; i < kLanes; ++i) {
    const float magnitude = std::fabs(v[i]);
    const uint32_t bits = read<uint32_t>(&magnitude);
    if (magnitude != magnitude) to[i].bits = 0x7E00;
    else if (magnitude >= 65520.f) to[i].bits = 0x7C00;
    else if (magnitude < 0x1p-14f) to[i].bits = std::lrint(magnitude * 0x1p24f);
    else to[i].bits = (bits - (112u << 23) + 0xFFF + (bits >> 13 & 1)) >> 13;
    to[i].bits |= std::signbit(v[i]) << 15;
  }
}

}  // namespace
}  // namespace phalanx

#include "../table.h"

extern const phalanx::InstructionSet kPortable{"portable", [] { return true; }, phalanx::find};
