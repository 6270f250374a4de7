// Products with 4-bit and 8-bit codes in float32: for minifloats, and where there is no dot product of bytes.
//
// In each group an output starts from -zero * (the sum of the group's inputs) and adds input * code for its columns in
// order. It sums scale * that over the groups in order, and a row's scale multiplies the total. One token is limited by
// memory bandwidth, and many by multiply_adds.
#pragma once

#include "codes.h"
#include "product.h"

namespace phalanx {
namespace {

template <int Width, bool IsFloat>
struct FloatProduct {
  using Code = Codes<Width, IsFloat>;
  static constexpr int kRows = kTileRows, kPanels = kTilePanels;

  char* arranged;
  const char* packed;
  int64_t groups, group_size;
  // Not a template parameter, which would double the code of minifloats to save a branch for each group.
  bool has_row_scales = false;
  int64_t stride = groups * (group_size + 1), token_bytes = stride * sizeof(float);
  int64_t panel_bytes = Code::panel_bytes(groups, group_size, has_row_scales);

  // Code j of each word, over weight_of(j). Masking a code where it lies saves a shift. The last is shifted instead,
  // because its top bit would be read as a sign.
  static PHALANX_INLINE Vec widen_code(Bits words, int j) {
#if PHALANX_LANES == 16
    constexpr Vec kValues{0, 0.5, 1, 1.5, 2, 3, 4, 6, -0., -0.5, -1, -1.5, -2, -3, -4, -6};
    if constexpr (IsFloat && Width == 4) return look_up(kValues, words >> Code::shift(j));
#endif
    if constexpr (IsFloat) return widen_minifloat(words << (32 - Width - Code::shift(j)));
    const Bits code = j == Code::kPerWord - 1 ? words >> Code::shift(j) : words & Code::kLargest << Code::shift(j);
    return __builtin_convertvector(Mask(code), Vec);
  }
  static constexpr float weight_of(int j) {
    return IsFloat || j == Code::kPerWord - 1 ? 1 : 1.f / (1 << Code::shift(j));
  }

  // Of the code at the top of each word. Read as a normal number, a subnormal is too large by as much as it lacks of
  // the least normal one. So no float32 is subnormal on the way, which some processors take a hundred cycles over.
  static PHALANX_INLINE Vec widen_minifloat(Bits words) {
    constexpr int kExponent = Width == 8 ? 4 : 2, kBias = (1 << (kExponent - 1)) - 1;
    constexpr uint32_t kFields = (Code::kLargest >> 1) << (32 - Width);
    const Vec normal = Vec(((words & kFields) >> (8 - kExponent)) + ((127 - kBias) << 23));
    const Vec negated = larger(-normal, multiply_add(normal, splat(-2), splat(2.f / (1 << kBias))));
    return Vec(Bits(negated) ^ (~words & 0x80000000u));
  }

  // Vector v of a group's scales.
  PHALANX_INLINE Vec group_scales(const char* header, int v) const {
    if constexpr (!IsFloat) return scales_of(header, v);
    if constexpr (Width == 8) return has_row_scales ? splat(1) : read<Vec>(header + v * sizeof(Vec));
    if (has_row_scales) return widen(reinterpret_cast<const Float8*>(header) + v * kLanes) * kUnit<Float8>;
    const Halves exponents = (sign_extend(header + v * kLanes) & 0xFF) << 7;
    return widen(reinterpret_cast<const BFloat16*>(&exponents));
  }

  // A token's inputs in the order of the stored columns, each times its weight_of, and then minus each group's sum.
  void arrange(int64_t token, const float* inputs, const int32_t* sources) const {
    float *const to = reinterpret_cast<float*>(arranged) + token * stride, weights[16];
    for (int j = 0; j < 16; ++j) weights[j] = weight_of(j % Code::kPerWord);
    for (int64_t g = 0; g < groups; ++g) {
      float gathered[kLargestGroup];
      const float* x = gather(inputs, sources, g * group_size, group_size, gathered);
      Vec sums{};
      for (int64_t k = 0; k < group_size; k += kLanes) {
        sums += load(x + k);
        store(to + g * group_size + k, load(x + k) * load(weights + k % 16));
      }
      to[groups * group_size + g] = -sum_lanes(sums);
    }
  }

  template <int Rows, int Panels>
  __attribute__((noinline)) void multiply(int64_t token, const Work<Panels>& work, float* totals) const {
    constexpr int kWidth = Panels * kVectors;
    int64_t apart[Panels];
    PHALANX_UNROLL for (int p = 0; p < Panels; ++p) apart[p] = (work.panels[p] - work.panels[0]) * panel_bytes;
    const char* from = packed + work.panels[0] * panel_bytes;
    const float* const x = reinterpret_cast<const float*>(arranged) + token * stride;
    const float *input_sums = x + groups * group_size, *inputs[Rows];
    PHALANX_UNROLL for (int r = 0; r < Rows; ++r) inputs[r] = x + r * stride;
    PHALANX_UNROLL for (int i = 0; i < Rows * kWidth; ++i) store(totals + i * kLanes, Vec{});
    for (int64_t g = 0; g < groups; ++g) {
      const char* const headers = from;
      Vec sums[Rows][kWidth];
      PHALANX_UNROLL for (int p = 0; p < Panels; ++p) __builtin_prefetch(headers + apart[p] + kLeadBytes);
      PHALANX_UNROLL for (int v = 0; v < kWidth; ++v) {
        const Vec zeros = IsFloat ? Vec{} : zeros_of(headers + apart[v / kVectors], v % kVectors);
        PHALANX_UNROLL for (int r = 0; r < Rows; ++r) sums[r][v] = zeros * input_sums[r * stride + g];
      }
      from += kPanelRows * header_bytes(Width, IsFloat, has_row_scales);
      for (const float* end = inputs[0] + group_size; inputs[0] < end; from += kVectors * sizeof(Bits)) {
        PHALANX_UNROLL for (int p = 0; p < Panels; ++p) __builtin_prefetch(from + apart[p] + kLeadBytes);
        PHALANX_UNROLL for (int j = 0; j < Code::kPerWord; ++j) {
          if constexpr (Rows > 1) conceal(from);
          PHALANX_UNROLL for (int p = 0; p < Panels; ++p) {
            Vec codes[kVectors];
            PHALANX_UNROLL for (int v = 0; v < kVectors; ++v) {
              codes[v] = widen_code(read<Bits>(from + apart[p] + v * sizeof(Bits)), j);
            }
            PHALANX_UNROLL for (int r = 0; r < Rows; ++r) {
              const Vec multiplier = splat(inputs[r][j]);
              PHALANX_UNROLL for (int v = 0; v < kVectors; ++v) {
                accumulate(sums[r][p * kVectors + v], multiplier, codes[v]);
              }
            }
          }
        }
        PHALANX_UNROLL for (int r = 0; r < Rows; ++r) conceal(inputs[r] += Code::kPerWord);
      }
      PHALANX_UNROLL for (int v = 0; v < kWidth; ++v) {
        const Vec scales = group_scales(headers + apart[v / kVectors], v % kVectors);
        PHALANX_UNROLL for (int r = 0; r < Rows; ++r) {
          float* total = totals + (r * kWidth + v) * kLanes;
          store(total, multiply_add(sums[r][v], scales, load(total)));
        }
      }
    }
    for (int i = 0; IsFloat && has_row_scales && i < Rows * kWidth; ++i) {
      const Vec scales = read<Vec>(from + apart[i % kWidth / kVectors] + i % kVectors * sizeof(Vec));
      store(totals + i * kLanes, load(totals + i * kLanes) * scales);
    }
  }
};

}  // namespace
}  // namespace phalanx
