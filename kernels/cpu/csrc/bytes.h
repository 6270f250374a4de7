// Products with 4-bit and 8-bit codes, by dot products of bytes.
//
// A token's inputs to a group are rounded to multiples of a step, and each is split into digits in base 256. With two
// digits the step is 2^-14 of the largest of them, and with three 2^-22. In each group an output sums input * code
// exactly, and then in float32 takes away zero * (the sum of the inputs). It sums scale * step * that over the groups
// in order. A few tokens are limited by memory bandwidth, and many by the dot products.
#pragma once

#include "codes.h"
#include "product.h"

#ifdef PHALANX_BYTE_DOTS
namespace phalanx {
namespace {

template <int Width, int Digits>
struct ByteProduct {
  static constexpr int kPanels = kTilePanels, kRows = kTileRows / Digits;
  // A group's inputs are [group_size / kRun][Digits][kRun] bytes, and then a Trailer.
  static constexpr int kRun = 32;

  char* arranged;
  const char* packed;
  int64_t groups, group_size;
  int64_t token_bytes = groups * (Digits * group_size + sizeof(Trailer));
  int64_t panel_bytes = groups * Codes<Width>::group_bytes(group_size);

  void arrange(int64_t token, const float* inputs, const int32_t* sources) const {
    // Added to the lower digits, this makes them bit fields.
    constexpr uint32_t kRaise = Digits == 2 ? 0x80 : 0x8080;
    char* to = arranged + token * token_bytes;
    for (int64_t first = 0; first < groups * group_size; first += group_size) {
      float gathered[kLargestGroup];
      const float* x = gather(inputs, sources, first, group_size, gathered);
      const float step = largest_magnitude(x, group_size) / (1 << (8 * Digits - 2)), per_step = 1 / step;
      Bits sums{};
      for (int64_t k = 0; k < group_size; k += kLanes) {
        // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits.
        const Bits steps = Bits(multiply_add(load(x + k), splat(per_step), splat(0x1.8p23f))) - 0x4B400000;
        sums += steps;
        const Bits digits = (steps + kRaise) ^ kRaise;
        PHALANX_UNROLL for (int d = 0; d < Digits; ++d) {
          write(to + (k / kRun * Digits + d) * kRun + k % kRun, __builtin_convertvector(digits >> 8 * d, Bytes));
        }
      }
      to += Digits * group_size;
      write(to, Trailer{step, -float(int32_t(sum_lanes(sums)))});
      to += sizeof(Trailer);
    }
  }

  template <int Rows, int Panels>
  __attribute__((noinline)) void multiply(int64_t token, const Work<Panels>& work, float* totals) const {
    constexpr int kWidth = Panels * kVectors, kLine = kPanelRows * 4;
    int64_t apart[Panels];
    PHALANX_UNROLL for (int p = 0; p < Panels; ++p) apart[p] = (work.panels[p] - work.panels[0]) * panel_bytes;
    const int64_t stride = token_bytes, ahead_step = ceil_div(kLine, work.shares);
    const char *from = packed + work.panels[0] * panel_bytes, *x = arranged + token * stride;
    const char* ahead = from + work.lead;
    const auto next_line = [&]() __attribute__((always_inline)) {
      PHALANX_UNROLL for (int p = 0; p < Panels; ++p) __builtin_prefetch(ahead + apart[p]);
      from += kLine, ahead += ahead_step;
    };
    PHALANX_UNROLL for (int i = 0; i < Rows * kWidth; ++i) store(totals + i * kLanes, Vec{});

    for (int64_t g = 0; g < groups; ++g, x += sizeof(Trailer)) {
      const char* const headers = from;
      next_line();
      Mask sums[Rows][Digits][kWidth] = {};
      const char* const end = x + Digits * group_size;
      do {
        PHALANX_UNROLL for (int k = 0; k < kRun; k += 4) {
          const bool is_high = Width == 4 && k % 8;
          Bits codes[kWidth];
          conceal(from);
          PHALANX_UNROLL for (int v = 0; v < kWidth; ++v) {
            const Bits words = read<Bits>(from + apart[v / kVectors] + v % kVectors * sizeof(Bits));
            codes[v] = Width == 8 ? words : words >> 4 * is_high & 0x0F0F0F0F;
          }
          PHALANX_UNROLL for (int r = 0; r < Rows; ++r) {
            PHALANX_UNROLL for (int d = 0; d < Digits; ++d) {
              const Bits digits = Bits(splat(read<float>(x + r * stride + d * kRun + k)));
              PHALANX_UNROLL for (int v = 0; v < kWidth; ++v) dot_bytes(sums[r][d][v], codes[v], digits);
            }
          }
          if (Width == 8 || is_high) next_line();
        }
      } while ((x += Digits * kRun) < end);

      PHALANX_UNROLL for (int v = 0; v < kWidth; ++v) {
        const char* const header = headers + apart[v / kVectors];
        const Vec scales = scales_of(header, v % kVectors), zeros = zeros_of(header, v % kVectors);
        PHALANX_UNROLL for (int r = 0; r < Rows; ++r) {
          Vec sum = __builtin_convertvector(sums[r][0][v] + sums[r][1][v] * 256, Vec);
          if (Digits == 3) sum = multiply_add(__builtin_convertvector(sums[r][Digits - 1][v], Vec), splat(65536), sum);
          add_group(sum, scales, zeros, x + r * stride, totals + (r * kWidth + v) * kLanes);
        }
      }
    }
  }
};

}  // namespace
}  // namespace phalanx
#endif
