// The packed layout of a quantised matrix, as kernels/quantized.py defines one: [panels][groups][header, words].
//
// A panel is kStrip rows, and the last is padded with zeros. Words are [group_size / kPerWord][kStrip], and each holds
// the codes of kPerWord columns of one row, the first in its lowest bits. A product reads a panel front to back.
#pragma once

#include "element.h"

namespace phalanx {
namespace {

// A byte would hold a zero, but the words would then straddle cache lines.
struct Header {
  Float16 scales[kStrip], zeros[kStrip];
};

template <int Width>
struct Codes {
  static constexpr int kPerWord = 32 / Width;
  static constexpr uint32_t kLargest = (1 << Width) - 1;

  static constexpr int64_t group_bytes(int64_t group_size) { return sizeof(Header) + group_size * kStrip * Width / 8; }

  // Code j of each word, over weight_of(j). Masking a code where it lies saves a shift. The last is shifted instead,
  // because its top bit would be read as a sign.
  static PHALANX_INLINE Vec widen(Bits words, int j) {
    const Bits code = j == kPerWord - 1 ? words >> j * Width : words & kLargest << j * Width;
    return __builtin_convertvector(Mask(code), Vec);
  }
  static constexpr float weight_of(int j) { return j == kPerWord - 1 ? 1 : 1.f / (1 << j * Width); }

  // From one byte a code.
  static PHALANX_INLINE uint32_t word(const uint8_t* codes) {
    if constexpr (Width == 8) return read<uint32_t>(codes);
    uint64_t merged = read<uint64_t>(codes);
    merged = (merged | merged >> 4) & 0x00FF00FF00FF00FF;
    merged = (merged | merged >> 8) & 0x0000FFFF0000FFFF;
    return merged | merged >> 16;
  }
};

// Hides where a pointer points. GCC would otherwise keep words and offsets for later, and spill to make room for them.
// Small changes to the loop that uses it can cost a quarter of a prefill's speed, so measure each.
template <class T>
PHALANX_INLINE void conceal(T*& pointer) {
  asm volatile("" : "+r"(pointer));
}

// Limited by the page faults of its output.
template <int Width>
void pack_codes(Pool& pool, const uint8_t* codes, const uint8_t* zeros, const Float16* scales, int64_t rows,
                int64_t groups, int64_t group_size, char* packed) {
  constexpr int kPerWord = Codes<Width>::kPerWord;
  const int64_t group_bytes = Codes<Width>::group_bytes(group_size);
  for_each_row(pool, ceil_div(rows, kStrip), groups * group_size * kStrip, [&](int64_t panel) {
    const int64_t present = std::min<int64_t>(kStrip, rows - panel * kStrip);
    for (int64_t g = 0; g < groups; ++g) {
      Header* header = reinterpret_cast<Header*>(packed + (panel * groups + g) * group_bytes);
      uint32_t* words = reinterpret_cast<uint32_t*>(header + 1);
      if (present < kStrip) std::memset(header, 0, group_bytes);
      for (int i = 0; i < present; ++i) {
        const int64_t from = (panel * kStrip + i) * groups + g;
        header->scales[place<Float16>(i)] = scales[from];
        narrow(zeros[from], header->zeros[place<Float16>(i)]);
        for (int64_t w = 0; w < group_size / kPerWord; ++w) {
          words[w * kStrip + i] = Codes<Width>::word(codes + from * group_size + w * kPerWord);
        }
      }
    }
  });
}

}  // namespace
}  // namespace phalanx
