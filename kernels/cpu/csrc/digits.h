// Products with 4-bit codes in AVX2's byte arithmetic: 15 instructions for 64 weights, where floats take 24.
//
// A span is a group, or half of a group of 128. A token's inputs to a span are rounded to multiples of a step, which is
// 2^-20 of the largest of them, and each is split into three digits in base 128. In each span an output sums
// input * code exactly, and then in float32 takes away zero * (the sum of the inputs). It sums scale * step * that over
// the spans in order. These instructions are the limit, a little short of memory bandwidth for one token. Inputs of 16
// bits would be a third faster, but move log-probabilities by up to 0.001.
#pragma once

#include "codes.h"
#include "product.h"

#ifdef PHALANX_AVX2_DIGITS
namespace phalanx {
namespace {

// Digits are from -64 to 64, so a 16-bit lane holds the 32 products that it gets from a span of this length.
constexpr int64_t kLongestSpan = 64;
constexpr int kDigits = 3;
// A stream is read a span at a time, so it is prefetched further ahead than in linear.h.
constexpr int64_t kDigitLeadBytes = 1536;

// A span's inputs are [span / 4][kDigits][4] bytes, and then a Trailer.
constexpr int64_t span_bytes(int64_t span) { return kDigits * span + sizeof(Trailer); }

PHALANX_INLINE char* split_span(const float* x, int64_t span, char* to) {
  const float step = largest_magnitude(x, span) * 0x1p-20f, per_step = 1 / step;
  const __m256i closed = _mm256_setr_epi32(0, 1, 2, 4, 5, 6, 3, 7);
  const __m256i by_digit = _mm256_broadcastsi128_si256(_mm_setr_epi32(0x0C080400, 0x0D090501, 0x0E0A0602, -1));
  Bits sums{};
  for (int64_t k = 0; k < span; k += kLanes, to += kDigits * kLanes) {
    const Bits steps = Bits(_mm256_cvtps_epi32(load(x + k) * per_step));
    sums += steps;
    // With 64 added to each, the digits are bit fields.
    const Bits raised = steps + (64 | 64 << 7 | 64 << 14);
    const Bits fields = (raised & 0x7F) | (raised << 1 & 0x7F00) | (raised << 2 & 0xFF0000);
    __m256i digits = _mm256_sub_epi8(__m256i(fields), _mm256_set1_epi8(64));
    digits = _mm256_shuffle_epi8(digits, by_digit);
    // The last 8 bytes are written over, by the next word's digits or by the trailer.
    store(reinterpret_cast<float*>(to), Vec(_mm256_permutevar8x32_epi32(digits, closed)));
  }
  write(to, Trailer{step, -float(int32_t(sum_lanes(sums)))});
  return to + sizeof(Trailer);
}

// One token's inputs in the order of the stored columns. They take less room than they would as floats.
inline void split_inputs(const float* x, const int32_t* sources, int64_t groups, int64_t group_size, char* to) {
  const int64_t span = std::min(group_size, kLongestSpan);
  for (int64_t first = 0; first < groups * group_size; first += span) {
    float gathered[kLongestSpan];
    to = split_span(gather(x, sources, first, span, gathered), span, to);
  }
}

// A value for each row of a panel.
struct Strip {
  Vec low, high;
};

PHALANX_INLINE Strip widen_strip(const Float16* from) { return {widen(from), widen(from + kLanes)}; }

// One token's sums for one digit and a panel, in 16-bit lanes.
struct DigitSums {
  __m256i low, high;

  // Of four digits at x, and four codes in each word of first and of second.
  PHALANX_INLINE void add(const char* x, Bits first, Bits second) {
    // Integer sums may be reordered, and GCC does so until they no longer fit in registers.
    Vec digits = splat(read<float>(x)), product;
    asm volatile("vpmaddubsw %2, %4, %3\n\tvpmaddubsw %2, %5, %2\n\tvpaddw %3, %0, %0\n\tvpaddw %2, %1, %1"
                 : "+&x"(low), "+&x"(high), "+&x"(digits), "=&x"(product)
                 : "x"(first), "x"(second));
  }
};

PHALANX_INLINE Vec join_digits(__m256i first, __m256i second, __m256i third) {
  const Mask sum = Mask(_mm256_madd_epi16(first, _mm256_set1_epi16(1))) +
                   Mask(_mm256_madd_epi16(second, _mm256_set1_epi16(1 << 7))) +
                   Mask(_mm256_madd_epi16(third, _mm256_set1_epi16(1 << 14)));
  return __builtin_convertvector(sum, Vec);
}

// Named members, because GCC leaves an array of them in memory.
struct TokenSums {
  DigitSums least, middle, most;

  PHALANX_INLINE void add(const char* x, Bits first, Bits second) {
    least.add(x, first, second);
    middle.add(x + 4, first, second);
    most.add(x + 8, first, second);
  }

  PHALANX_INLINE Strip join() const {
    return {join_digits(least.low, middle.low, most.low), join_digits(least.high, middle.high, most.high)};
  }
};

PHALANX_INLINE void add_scaled(Strip sums, const Strip& scales, const Strip& zeros, const char* trailer,
                               float* totals) {
  add_group(sums.low, scales.low, zeros.low, trailer, totals);
  add_group(sums.high, scales.high, zeros.high, trailer, totals + kLanes);
}

PHALANX_INLINE Bits nibbles(const char* words, int odd) { return read<Bits>(words) >> 4 * odd & 0x0F0F0F0F; }

// Adds one token's products to totals [Panels, kPanelRows], for panels that are `apart` bytes apart.
template <int Panels>
__attribute__((noinline)) void multiply_one(const char* x, const char* from, int64_t apart, int64_t groups,
                                            int64_t group_size, float* totals) {
  const int64_t span = std::min(group_size, kLongestSpan);
  for (int64_t g = 0; g < groups; ++g) {
    const char* const headers = from;
    from += sizeof(Header);
    for (int64_t k = 0; k < group_size; k += span, from += span * kPanelRows / 2, x += span_bytes(span)) {
      PHALANX_UNROLL for (int p = 0; p < Panels; ++p) {
        const Header* header = reinterpret_cast<const Header*>(headers + p * apart);
        const char *words = from + p * apart, *digits = x;
        __builtin_prefetch(headers + p * apart + kDigitLeadBytes);
        TokenSums sums{};
        do {
          __builtin_prefetch(words + kDigitLeadBytes);
          sums.add(digits, nibbles(words, 0), nibbles(words + sizeof(Bits), 0));
          sums.add(digits + 4 * kDigits, nibbles(words, 1), nibbles(words + sizeof(Bits), 1));
          words += 2 * sizeof(Bits);
        } while ((digits += 8 * kDigits) < x + kDigits * span);
        const Strip scales = widen_strip(header->scales), zeros = widen_strip(header->zeros);
        add_scaled(sums.join(), scales, zeros, digits, totals + p * kPanelRows);
      }
    }
  }
}

// Adds one panel's products to totals [tokens, kPanelRows], for inputs that are `stride` bytes apart. A span's codes
// are spread to bytes once for all the tokens, which take them two at a time.
template <int Span>
__attribute__((noinline)) void multiply_many(const char* x, int64_t stride, int64_t tokens, const char* from,
                                             int64_t groups, int64_t group_size, float* totals) {
  for (int64_t g = 0; g < groups; ++g) {
    const Header* header = reinterpret_cast<const Header*>(from);
    const Strip scales = widen_strip(header->scales), zeros = widen_strip(header->zeros);
    __builtin_prefetch(from + kDigitLeadBytes);
    from += sizeof(Header);
    for (int64_t k = 0; k < group_size; k += Span, x += span_bytes(Span)) {
      Bits spread[Span / 4][2];
      PHALANX_UNROLL for (int i = 0; i < Span / 4; ++i) {
        if (i % 2 == 0) __builtin_prefetch(from + kDigitLeadBytes);
        spread[i][0] = nibbles(from, i % 2), spread[i][1] = nibbles(from + sizeof(Bits), i % 2);
        if (i % 2) from += 2 * sizeof(Bits);
      }
      for (int64_t t = 0; t < tokens; t += 2) {
        const auto* codes = spread;
        conceal(codes);
        const char *first = x + t * stride, *second = first + stride;
        TokenSums one{}, two{};
        if (t + 1 == tokens) {
          for (int i = 0; i < Span / 4; ++i) one.add(first + 4 * kDigits * i, codes[i][0], codes[i][1]);
          add_scaled(one.join(), scales, zeros, first + kDigits * Span, totals + t * kPanelRows);
          break;
        }
        PHALANX_UNROLL for (int i = 0; i < Span / 4; ++i) {
          one.add(first + 4 * kDigits * i, codes[i][0], codes[i][1]);
          two.add(second + 4 * kDigits * i, codes[i][0], codes[i][1]);
        }
        add_scaled(one.join(), scales, zeros, first + kDigits * Span, totals + t * kPanelRows);
        add_scaled(two.join(), scales, zeros, second + kDigits * Span, totals + (t + 1) * kPanelRows);
      }
    }
  }
}

void linear_digits(Pool& pool, const float* x, int64_t tokens, int64_t columns, const int32_t* sources, char* digits,
                   const char* packed, int64_t groups, int64_t group_size, const Outputs& outputs) {
  constexpr int64_t kLongestBand = 32;
  const int64_t span = std::min(group_size, kLongestSpan), stride = groups * group_size / span * span_bytes(span);
  const int64_t panels = ceil_div(outputs.rows, kPanelRows), panel_bytes = groups * Codes<4>::group_bytes(group_size);
  for_each_row(pool, tokens, columns, [&](int64_t t) {
    split_inputs(x + t * columns, sources, groups, group_size, digits + t * stride);
  });

  if (tokens == 1) {
    const int64_t step = panels / kStreams;
    pool.for_each(step + panels % kStreams, [&](int64_t chunk) {
      const bool whole = chunk < step;
      const int64_t panel = whole ? chunk : chunk + (kStreams - 1) * step;
      alignas(kCacheLine) float totals[kStreams * kPanelRows];
      PHALANX_UNROLL for (int i = 0; i < kStreams * kPanelRows; i += kLanes) store(totals + i, Vec{});
      const auto multiply = whole ? multiply_one<kStreams> : multiply_one<1>;
      multiply(digits, packed + panel * panel_bytes, step * panel_bytes, groups, group_size, totals);
      for (int p = 0; p < (whole ? kStreams : 1); ++p) outputs.put(totals + p * kPanelRows, 0, 0, 1, panel + p * step);
    });
    return;
  }

  const int64_t band = std::clamp<int64_t>(kBandBytes / stride / 2 * 2, 8, kLongestBand);
  pool.for_each(ceil_div(tokens, band) * panels, [&](int64_t chunk) {
    const int64_t token = chunk / panels * band, height = std::min(band, tokens - token), panel = chunk % panels;
    alignas(kCacheLine) float totals[kLongestBand * kPanelRows];
    std::fill_n(totals, height * kPanelRows, 0.f);
    const auto multiply = span == kLongestSpan ? multiply_many<kLongestSpan> : multiply_many<kLongestSpan / 2>;
    multiply(digits + token * stride, stride, height, packed + panel * panel_bytes, groups, group_size, totals);
    outputs.put(totals, kPanelRows, token, height, panel);
  });
}

}  // namespace
}  // namespace phalanx
#endif
