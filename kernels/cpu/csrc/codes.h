// The packed layout of a quantised matrix, as kernels/quantized.py defines one: [panels][groups][header, words].
// With row scales, a panel ends with its 16, in float32. sizes.py has the same sizes.
//
// A panel is 16 rows, and the last is padded with zeros. Words are [group_size / kPerWord][16], and each holds the
// codes of kPerWord columns of one row. Its bytes are four columns in order, and with 4-bit codes their upper halves
// are the next four. A product reads a panel front to back.
#pragma once

#include "element.h"

namespace phalanx {
namespace {

constexpr int kLargestGroup = 128;

enum Format { kDense, kInt4, kInt8, kFloat4, kFloat8, kRowFloat4, kRowFloat8 };

constexpr int width_of(Format coding) { return coding == kInt4 || coding == kFloat4 || coding == kRowFloat4 ? 4 : 8; }
constexpr bool has_row_scales(Format coding) { return coding == kRowFloat4 || coding == kRowFloat8; }
constexpr bool is_float(Format coding) { return coding == kFloat4 || coding == kFloat8 || has_row_scales(coding); }

// What one row has in a header. Minifloats have a scale alone: float32's exponent for kFloat4 (MXFP4), E4M3 for
// kRowFloat4 (NVFP4), float32 for kFloat8, and none for kRowFloat8.
constexpr int header_bytes(int width, bool is_float, bool has_row_scales) {
  return !is_float ? 4 : width == 4 ? 1 : has_row_scales ? 0 : 4;
}

// The header of integer codes. A byte would hold a zero, but the words would then straddle cache lines.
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

  static constexpr int64_t group_bytes(int64_t group_size, bool has_row_scales = false) {
    return kPanelRows * (header_bytes(Width, IsFloat, has_row_scales) + group_size * Width / 8);
  }
  static constexpr int64_t panel_bytes(int64_t groups, int64_t group_size, bool has_row_scales) {
    return groups * group_bytes(group_size, has_row_scales) + has_row_scales * kPanelRows * sizeof(float);
  }
  static constexpr int shift(int j) { return j % 4 * 8 + j / 4 * 4; }

  // From one byte a code.
  static PHALANX_INLINE uint32_t word(const uint8_t* codes) {
    if constexpr (Width == 8) return read<uint32_t>(codes) ^ kOffset * 0x01010101;
    return read<uint32_t>(codes) | read<uint32_t>(codes + 4) << 4;
  }
};

// Minifloats' scales come as a header holds them. Limited by the page faults of its output.
template <Format Coding>
void pack_codes(Pool& pool, const uint8_t* codes, const uint8_t* zeros, const char* scales, const float* row_scales,
                int64_t rows, int64_t groups, int64_t group_size, char* packed) {
  using Code = Codes<width_of(Coding), is_float(Coding)>;
  constexpr bool kByRow = has_row_scales(Coding);
  constexpr int kHeader = header_bytes(width_of(Coding), is_float(Coding), kByRow);
  constexpr int kScale = is_float(Coding) ? kHeader : sizeof(Float16);
  const int64_t panel_bytes = Code::panel_bytes(groups, group_size, kByRow);
  for_each_row(pool, ceil_div(rows, kPanelRows), groups * group_size * kPanelRows, [&](int64_t panel) {
    const int64_t present = std::min<int64_t>(kPanelRows, rows - panel * kPanelRows);
    char* header = packed + panel * panel_bytes;
    if (present < kPanelRows) std::memset(header, 0, panel_bytes);
    for (int64_t g = 0; g < groups; ++g, header += Code::group_bytes(group_size, kByRow)) {
      uint32_t* words = reinterpret_cast<uint32_t*>(header + kPanelRows * kHeader);
      float wide_zeros[kPanelRows] = {};
      for (int i = 0; i < present; ++i) {
        const int64_t from = (panel * kPanelRows + i) * groups + g;
        if constexpr (kScale > 0) std::memcpy(header + i * kScale, scales + from * kScale, kScale);
        if constexpr (!is_float(Coding)) wide_zeros[i] = float(zeros[from]) - Code::kOffset;
        for (int64_t w = 0; w < group_size / Code::kPerWord; ++w) {
          words[w * kPanelRows + i] = Code::word(codes + from * group_size + w * Code::kPerWord);
        }
      }
      for (int i = 0; !is_float(Coding) && i < kPanelRows; i += kLanes) {
        narrow(load(wide_zeros + i), reinterpret_cast<Header*>(header)->zeros + i);
      }
    }
    if constexpr (kByRow) std::memcpy(header, row_scales + panel * kPanelRows, present * sizeof(float));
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
