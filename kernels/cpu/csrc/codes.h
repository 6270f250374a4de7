// The packed layout of a quantised matrix, as kernels/quantized.py defines one: [panels][groups][header, words].
//
// A panel is 16 rows, and the last is padded with zeros. Words are [group_size / kPerWord][16], and each holds the
// codes of kPerWord columns of one row. Its bytes are four columns in order, and with 4-bit codes their upper halves
// are the next four. A product reads a panel front to back.
#pragma once

#include "element.h"

namespace phalanx {
namespace {

constexpr int kLargestGroup = 128;

enum Format { kDense, kInt4, kInt8, kFloat4, kFloat8 };

constexpr int width_of(Format coding) { return coding == kInt4 || coding == kFloat4 ? 4 : 8; }
constexpr bool is_float(Format coding) { return coding == kFloat4 || coding == kFloat8; }

// For minifloats it is 16 float32 scales instead. A byte would hold a zero, but the words would then straddle
// cache lines.
struct Header {
  Float16 scales[kPanelRows], zeros[kPanelRows];
};

// Vector v of the scales, and of the zeros, of the header at `at`.
PHALANX_INLINE Vec scales_of(const char* at, int v) {
  return widen(reinterpret_cast<const Header*>(at)->scales + v * kLanes);
}
PHALANX_INLINE Vec zeros_of(const char* at, int v) {
  return widen(reinterpret_cast<const Header*>(at)->zeros + v * kLanes);
}

template <int Width, bool IsFloat = false>
struct Codes {
  static constexpr int kPerWord = 32 / Width;
  static constexpr uint32_t kLargest = (1 << Width) - 1;
  // What is taken from each code and each zero, so that the codes fit signed bytes.
#ifdef PHALANX_BYTE_DOTS
  static constexpr uint32_t kOffset = Width == 8 && !IsFloat && kSignedCodes ? 128 : 0;
#else
  static constexpr uint32_t kOffset = 0;
#endif

  static constexpr int64_t group_bytes(int64_t group_size) {
    return sizeof(Header) + group_size * kPanelRows * Width / 8;
  }
  static constexpr int shift(int j) { return j % 4 * 8 + j / 4 * 4; }

  // From one byte a code.
  static PHALANX_INLINE uint32_t word(const uint8_t* codes) {
    if constexpr (Width == 8) return read<uint32_t>(codes) ^ kOffset * 0x01010101;
    return read<uint32_t>(codes) | read<uint32_t>(codes + 4) << 4;
  }
};

// Limited by the page faults of its output.
template <Format Coding>
void pack_codes(Pool& pool, const uint8_t* codes, const uint8_t* zeros, const void* scales, int64_t rows,
                int64_t groups, int64_t group_size, char* packed) {
  using Code = Codes<width_of(Coding), is_float(Coding)>;
  const int64_t group_bytes = Code::group_bytes(group_size);
  for_each_row(pool, ceil_div(rows, kPanelRows), groups * group_size * kPanelRows, [&](int64_t panel) {
    const int64_t present = std::min<int64_t>(kPanelRows, rows - panel * kPanelRows);
    for (int64_t g = 0; g < groups; ++g) {
      Header* header = reinterpret_cast<Header*>(packed + (panel * groups + g) * group_bytes);
      uint32_t* words = reinterpret_cast<uint32_t*>(header + 1);
      if (present < kPanelRows) std::memset(header, 0, group_bytes);
      float wide_zeros[kPanelRows] = {};
      for (int i = 0; i < present; ++i) {
        const int64_t from = (panel * kPanelRows + i) * groups + g;
        if (is_float(Coding)) reinterpret_cast<float*>(header)[i] = static_cast<const float*>(scales)[from];
        else header->scales[i] = static_cast<const Float16*>(scales)[from];
        wide_zeros[i] = float(zeros[from]) - Code::kOffset;
        for (int64_t w = 0; w < group_size / Code::kPerWord; ++w) {
          words[w * kPanelRows + i] = Code::word(codes + from * group_size + w * Code::kPerWord);
        }
      }
      for (int i = 0; !is_float(Coding) && i < kPanelRows; i += kLanes) {
        narrow(load(wide_zeros + i), header->zeros + i);
      }
    }
  });
}

// The inputs to `count` stored columns from `first`. They are copied to `buffer` if the columns are out of order.
PHALANX_INLINE const float* gather(const float* x, const int32_t* sources, int64_t first, int64_t count,
                                   float* buffer) {
  if (!sources) return x + first;
  for (int64_t k = 0; k < count; ++k) buffer[k] = x[sources[first + k]];
  return buffer;
}

// What follows inputs that were rounded to multiples of a step.
struct Trailer {
  float step, minus_sum;
};

// Magnitudes are compared as integers, so that a NaN wins and reaches the outputs. The floor keeps 1 / step finite.
PHALANX_INLINE float largest_magnitude(const float* x, int64_t count) {
  const auto greater = [](auto a, auto b) __attribute__((always_inline)) { return a > b ? a : b; };
  Mask magnitudes = Mask(splat(0x1p-100f));
  for (int64_t k = 0; k < count; k += kLanes) magnitudes = greater(read<Mask>(x + k) & 0x7FFFFFFF, magnitudes);
  const int32_t largest = fold(magnitudes, greater);
  return read<float>(&largest);
}

// total += scale * step * (sum - zero * the sum of the inputs)
PHALANX_INLINE void add_group(Vec sum, Vec scales, Vec zeros, const char* trailer, float* total) {
  const Vec step = splat(read<float>(trailer)), minus_sum = splat(read<float>(trailer + sizeof(float)));
  store(total, multiply_add(multiply_add(zeros, minus_sum, sum), scales * step, load(total)));
}

}  // namespace
}  // namespace phalanx
