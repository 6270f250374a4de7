// out [tokens, rows] = x [tokens, columns] @ weight.T + bias, with the weight packed as in codes.h.
//
// All arithmetic is float32. In each group an output starts from -zero * (the sum of the group's inputs) and adds
// input * code for its columns in order. It sums scale * that over the groups in order, and then adds the bias.
// One token is limited by memory bandwidth, and many by multiply_adds. With AVX2, 4-bit codes are multiplied as
// digits.h says instead.
#pragma once

#include "codes.h"
#include "digits.h"
#include "linear.h"

namespace phalanx {
namespace {

// One token's inputs in the order of the stored columns, each times its weight_of, and then minus each group's sum.
template <int Width>
void arrange(const float* x, const int32_t* sources, int64_t groups, int64_t group_size, float* to) {
  float weights[8];
  for (int j = 0; j < 8; ++j) weights[j] = Codes<Width>::weight_of(j % Codes<Width>::kPerWord);
  if (sources) {
    for (int64_t k = 0; k < groups * group_size; ++k) to[k] = x[sources[k]];
    x = to;
  }
  for (int64_t g = 0; g < groups; ++g) {
    Vec sums{};
    for (int64_t k = g * group_size; k < (g + 1) * group_size; k += kLanes) {
      const Vec inputs = load(x + k);
      sums += inputs;
      store(to + k, inputs * load(weights + k % 8));
    }
    to[groups * group_size + g] = -sum_lanes(sums);
  }
}

template <int Width>
struct QuantizedProduct {
  using Code = Codes<Width>;

  const float* arranged;
  const char* packed;
  const float* bias;
  int64_t rows, groups, group_size;
  float* out;
  int64_t stride = groups * (group_size + 1), panel_bytes = groups * Code::group_bytes(group_size);

  // Adds to totals [Rows, Panels, kStrip], for panels that are `apart` bytes apart.
  template <int Rows, int Panels>
  __attribute__((noinline)) void multiply(const float* x, const char* from, int64_t apart, float* totals) const {
    const float *input_sums = x + groups * group_size, *inputs[Rows];
    PHALANX_UNROLL for (int r = 0; r < Rows; ++r) inputs[r] = x + r * stride;
    for (int64_t g = 0; g < groups; ++g) {
      const char* const header = from;
      Tile<Rows, Panels> tile;
      PHALANX_UNROLL for (int p = 0; p < Panels; ++p) {
        __builtin_prefetch(header + p * apart + kLeadBytes);
        const Strip zeros = widen(reinterpret_cast<const Header*>(header + p * apart)->zeros);
        PHALANX_UNROLL for (int r = 0; r < Rows; ++r) {
          tile.low[r][p] = zeros.low * input_sums[r * stride + g];
          tile.high[r][p] = zeros.high * input_sums[r * stride + g];
        }
      }
      from += sizeof(Header);
      for (const float* end = inputs[0] + group_size; inputs[0] < end; from += 2 * sizeof(Bits)) {
        PHALANX_UNROLL for (int p = 0; p < Panels; ++p) __builtin_prefetch(from + p * apart + kLeadBytes);
        PHALANX_UNROLL for (int j = 0; j < Code::kPerWord; ++j) {
          if constexpr (Rows > 1) conceal(from);
          PHALANX_UNROLL for (int p = 0; p < Panels; ++p) {
            const char* words = from + p * apart;
            const Strip codes{Code::widen(read<Bits>(words), j), Code::widen(read<Bits>(words + sizeof(Bits)), j)};
            PHALANX_UNROLL for (int r = 0; r < Rows; ++r) {
              add_product(inputs[r] + j, codes, tile.low[r][p], tile.high[r][p]);
            }
          }
        }
        PHALANX_UNROLL for (int r = 0; r < Rows; ++r) conceal(inputs[r] += Code::kPerWord);
      }
      PHALANX_UNROLL for (int p = 0; p < Panels; ++p) {
        const Strip scales = widen(reinterpret_cast<const Header*>(header + p * apart)->scales);
        PHALANX_UNROLL for (int r = 0; r < Rows; ++r) {
          float* total = totals + (r * Panels + p) * kStrip;
          store(total, multiply_add(tile.low[r][p], scales.low, load(total)));
          store(total + kLanes, multiply_add(tile.high[r][p], scales.high, load(total + kLanes)));
        }
      }
    }
  }

  // The outputs of Rows tokens from `token`, and of Panels panels from `panel` that are `step` panels apart.
  template <int Rows, int Panels>
  void compute(int64_t token, int64_t panel, int64_t step = 0) const {
    alignas(kCacheLine) float totals[Rows * Panels * kStrip];
    PHALANX_UNROLL for (int i = 0; i < Rows * Panels * kStrip; i += kLanes) store(totals + i, Vec{});
    multiply<Rows, Panels>(arranged + token * stride, packed + panel * panel_bytes, step * panel_bytes, totals);
    for (int p = 0; p < Panels; ++p) {
      const int64_t row = (panel + p * step) * kStrip;
      finish(totals + p * kStrip, Panels * kStrip, Rows, std::min<int64_t>(kStrip, rows - row),
             bias ? bias + row : nullptr, out + token * rows + row, rows);
    }
  }
};

// `arranged` is scratch, [tokens, groups * (group_size + 1)].
template <int Width>
void linear_codes(Pool& pool, const float* x, int64_t tokens, int64_t columns, const int32_t* sources, float* arranged,
                  const char* packed, const float* bias, int64_t rows, int64_t groups, int64_t group_size, float* out) {
  const QuantizedProduct<Width> product{arranged, packed, bias, rows, groups, group_size, out};
  const int64_t panels = ceil_div(rows, kStrip);
  for_each_row(pool, tokens, product.stride, [&](int64_t t) {
    arrange<Width>(x + t * columns, sources, groups, group_size, arranged + t * product.stride);
  });

  if (tokens <= kFewTokens) {
    // Panels are short, so each stream has its own part of the matrix, and runs on from one chunk into the next.
    const int64_t step = panels / kStreams;
    pool.for_each(step + panels % kStreams, [&](int64_t chunk) {
      with_rows<kFewTokens>(tokens, [&](auto height) {
        constexpr int kRows = decltype(height)::value;
        if (chunk < step) product.template compute<kRows, kStreams>(0, chunk, step);
        else product.template compute<kRows, 1>(0, chunk + (kStreams - 1) * step);
      });
    });
    return;
  }

  const Bands bands(tokens, product.stride);
  pool.for_each(bands.count * panels, [&](int64_t chunk) {
    const int64_t band = chunk / panels, panel = chunk % panels;
    for (int64_t tile = bands.first_tile(band), end = bands.first_tile(band + 1); tile < end; ++tile) {
      with_rows(bands.height(tile), [&](auto height) {
        product.template compute<decltype(height)::value, 1>(bands.first_token(tile), panel);
      });
    }
  });
}

#ifdef PHALANX_AVX2
template <>
void linear_codes<4>(Pool& pool, const float* x, int64_t tokens, int64_t columns, const int32_t* sources,
                     float* arranged, const char* packed, const float* bias, int64_t rows, int64_t groups,
                     int64_t group_size, float* out) {
  constexpr int64_t kLongestBand = 32;
  const int64_t span = std::min(group_size, kLongestSpan), stride = groups * group_size / span * span_bytes(span);
  const int64_t panels = ceil_div(rows, kStrip), panel_bytes = groups * Codes<4>::group_bytes(group_size);
  char* const digits = reinterpret_cast<char*>(arranged);
  for_each_row(pool, tokens, columns, [&](int64_t t) {
    split_inputs(x + t * columns, sources, groups, group_size, digits + t * stride);
  });
  const auto put = [&](const float* totals, int64_t token, int64_t height, int64_t panel) {
    const int64_t row = panel * kStrip;
    finish(totals, kStrip, height, std::min<int64_t>(kStrip, rows - row), bias ? bias + row : nullptr,
           out + token * rows + row, rows);
  };

  if (tokens == 1) {
    const int64_t step = panels / kStreams;
    pool.for_each(step + panels % kStreams, [&](int64_t chunk) {
      const bool whole = chunk < step;
      const int64_t panel = whole ? chunk : chunk + (kStreams - 1) * step;
      alignas(kCacheLine) float totals[kStreams * kStrip];
      PHALANX_UNROLL for (int i = 0; i < kStreams * kStrip; i += kLanes) store(totals + i, Vec{});
      const auto multiply = whole ? multiply_one<kStreams> : multiply_one<1>;
      multiply(digits, packed + panel * panel_bytes, step * panel_bytes, groups, group_size, totals);
      for (int p = 0; p < (whole ? kStreams : 1); ++p) put(totals + p * kStrip, 0, 1, panel + p * step);
    });
    return;
  }

  const int64_t band = std::clamp<int64_t>(kBandBytes / stride / 2 * 2, 8, kLongestBand);
  pool.for_each(ceil_div(tokens, band) * panels, [&](int64_t chunk) {
    const int64_t token = chunk / panels * band, height = std::min(band, tokens - token), panel = chunk % panels;
    alignas(kCacheLine) float totals[kLongestBand * kStrip];
    std::fill_n(totals, height * kStrip, 0.f);
    const auto multiply = span == kLongestSpan ? multiply_many<kLongestSpan> : multiply_many<kLongestSpan / 2>;
    multiply(digits + token * stride, stride, height, packed + panel * panel_bytes, groups, group_size, totals);
    put(totals, token, height, panel);
  });
}
#endif

}  // namespace
}  // namespace phalanx
