// NEON with byte dot products: Graviton 2, Ampere Altra, Grace and later.
#if defined(__aarch64__)
#include "prelude.h"

PHALANX_BEGIN_TARGET("arch=armv8.2-a+dotprod")
#define PHALANX_LANES 4
#define PHALANX_BYTE_DOTS
#include "lanes.h"

namespace phalanx {
namespace {

// 24 sums of the 32 registers.
constexpr int kTileRows = 6, kTilePanels = 1, kAttentionPanels = 1;
constexpr bool kSignedCodes = true;

PHALANX_INLINE Vec splat(float x) { return vdupq_n_f32(x); }
PHALANX_INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
// Not vmaxq_f32, which gives NaN for a NaN in a.
PHALANX_INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }
PHALANX_INLINE unsigned lanes_set(Mask mask) { return vaddvq_u32(Bits(mask) & Bits{1, 2, 4, 8}); }
PHALANX_INLINE Vec widen(const Float16* from) { return vcvt_f32_f16(read<float16x4_t>(from)); }
PHALANX_INLINE void narrow(Vec v, Float16* to) { write(to, vcvt_f16_f32(v)); }
PHALANX_INLINE Halves sign_extend(const void* from) {
  return Halves(vget_low_s16(vmovl_s8(vcreate_s8(read<uint32_t>(from)))));
}

// Given the intrinsics instead, GCC loads every row's multiplier first, and spills sums to make room.
PHALANX_INLINE void accumulate(Vec& sum, Vec a, Vec b) {
  asm volatile("fmla %0.4s, %1.4s, %2.4s" : "+w"(sum) : "w"(a), "w"(b));
}

PHALANX_INLINE void dot_bytes(Mask& sum, Bits codes, Bits digits) {
  asm volatile("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(codes), "w"(digits));
}

}  // namespace
}  // namespace phalanx

#include "../table.h"
PHALANX_END_TARGET

extern const phalanx::InstructionSet kNeon{
    "neon", [] { return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; }, phalanx::find};
#endif
