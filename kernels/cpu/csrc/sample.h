// logits [rows, vocabulary] -> one token a row, as ReferenceOps.sample defines it.
//
// A token's depth is (largest logit - its logit) / temperature. Each filter keeps the tokens down to some depth, which
// is found by radix selection with no sort. Masses are summed as integers, so their order does not matter.
// Greedy rows are limited by cache bandwidth, and others by a hash and a histogram entry for each plausible token.
#pragma once

#include "vector.h"

namespace phalanx {
namespace {

constexpr float kDeepest = std::numeric_limits<float>::max();
constexpr uint64_t kGolden = 0x9E3779B97F4A7C15;

// The SplitMix64 finaliser.
inline uint64_t scramble(uint64_t x) {
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

// The lowest id among the largest logits. NaN counts as minus infinity.
inline int64_t argmax(const float* logits, int64_t vocabulary) {
  Vec low = splat(-kInfinity), high = low;
  for (int64_t i = 0; i < vocabulary; i += 2 * kLanes) {
    low = larger(load(logits + i, vocabulary - i, -kInfinity), low);
    high = larger(load(logits + i + kLanes, vocabulary - i - kLanes, -kInfinity), high);
  }
  const float largest = largest_lane(larger(low, high));
  if (largest == -kInfinity) return 0;
  for (int64_t i = 0; i < vocabulary; i += kLanes) {
    const unsigned lanes = lanes_set(load(logits + i, vocabulary - i, -kInfinity) == largest);
    if (lanes) return i + __builtin_ctz(lanes);
  }
  return 0;
}

struct Depths {
  const float* logits;
  int64_t vocabulary;
  float largest, temperature;

  // Past the end, and for a NaN, a depth that is within no finite limit.
  Vec at(int64_t i) const { return (largest - load(logits + i, vocabulary - i, -kInfinity)) / temperature + 0.f; }
};

inline Vec count_of(Vec) { return splat(1); }

// In units of 2^-40 of the largest logit's mass, so it truncates to zero past kMassless.
inline Vec mass_of(Vec depth) { return exp_nonpositive(-depth) * 0x1p40f; }
constexpr float kMassless = 28;

// The least depth by which the tokens within `limit` add up to goal(their total); Weigh gives each token's share.
template <Vec (*Weigh)(Vec), class Goal>
float select_depth(const Depths& depths, float limit, const Goal& goal) {
  // Depths are not negative, so their bits are in the same order as their values.
  uint32_t low = 0, high = read<uint32_t>(&limit);
  uint64_t wanted = 0;
  for (int shift = 20; shift >= 0; shift -= 10) {
    uint64_t bins[2048] = {};
    for (int64_t i = 0; i < depths.vocabulary; i += kLanes) {
      const Vec depth = depths.at(i);
      unsigned lanes = lanes_set((depth >= read<float>(&low)) & (depth <= read<float>(&high)));
      if (!lanes) continue;
      const Bits bin = (Bits(depth) - low) >> shift;
      const Vec weights = Weigh(depth);
      for (; lanes; lanes &= lanes - 1) bins[bin[__builtin_ctz(lanes)]] += int64_t(weights[__builtin_ctz(lanes)]);
    }
    if (shift == 20) {
      uint64_t total = 0;
      for (uint64_t weight : bins) total += weight;
      wanted = std::clamp<uint64_t>(goal(total), 1, total);
    }
    uint32_t bin = 0;
    while (bin < 2047 && bins[bin] < wanted) wanted -= bins[bin++];
    low += bin << shift;
    high = std::min(high, low + (1u << shift) - 1);
  }
  return read<float>(&low);
}

// The token within `limit` that has the most noise - depth. Few need their hash, and very few their logarithms.
inline int64_t gumbel_max(const Depths& depths, float limit, uint64_t key, int64_t favourite) {
  constexpr float kLn2 = 0.6932f;  // rounded up, since it makes upper bounds
  const auto bits_of = [&](int64_t token) { return uint32_t(scramble(key + (token + 1) * kGolden) >> 41); };
  const auto noise = [](uint32_t bits) { return -std::log(-std::log((bits + 0.5f) * 0x1p-23f)); };
  int64_t winner = favourite;
  float best = noise(bits_of(favourite));
  for (int64_t i = 0; i < depths.vocabulary; i += kLanes) {
    const Vec depth = depths.at(i);
    for (unsigned lanes = lanes_set(depth <= std::min(limit, 24 * kLn2 - best)); lanes; lanes &= lanes - 1) {
      const int lane = __builtin_ctz(lanes);
      const uint32_t bits = bits_of(i + lane);
      // The noise of a uniform u is below -ln(1 - u), and 1 - u is this odd number over 2^24.
      const uint32_t odd = (1u << 24) - 2 * bits - 1;
      if ((__builtin_clz(odd) - 7) * kLn2 - depth[lane] < best) continue;
      const float score = noise(bits) - depth[lane];
      if (score > best || (score == best && i + lane < winner)) best = score, winner = i + lane;
    }
  }
  return winner;
}

// out [rows]: each row's largest logit, or NaN if the row has one.
void largest_logits(Pool& pool, const float* logits, int64_t rows, int64_t vocabulary, int64_t row_stride, float* out) {
  for_each_row(pool, rows, vocabulary, [&](int64_t r) {
    Vec largest = splat(-kInfinity);
    unsigned nans = 0;
    for (int64_t i = 0; i < vocabulary; i += kLanes) {
      const Vec values = load(logits + r * row_stride + i, vocabulary - i, -kInfinity);
      largest = larger(values, largest);
      nans |= lanes_set(values != values);
    }
    out[r] = nans ? std::numeric_limits<float>::quiet_NaN() : largest_lane(largest);
  });
}

void sample(Pool& pool, const float* logits, int64_t rows, int64_t vocabulary, int64_t row_stride,
            const float* temperatures, const int32_t* top_ks, const float* top_ps, const float* min_ps,
            const uint64_t* seeds, const int32_t* positions, int32_t* out) {
  for_each_row(pool, rows, vocabulary, [&](int64_t r) {
    const float* row = logits + r * row_stride;
    const int64_t favourite = out[r] = argmax(row, vocabulary);
    if (!(temperatures[r] > 0) || !std::isfinite(row[favourite])) return;

    const Depths depths{row, vocabulary, row[favourite], temperatures[r]};
    float limit = kDeepest;
    if (0 < top_ks[r] && top_ks[r] < vocabulary) {
      limit = select_depth<count_of>(depths, limit, [&](uint64_t) { return top_ks[r]; });
    }
    if (top_ps[r] < 1) {
      const auto share = [&](uint64_t total) { return int64_t(std::ceil(double(top_ps[r]) * total)); };
      limit = select_depth<mass_of>(depths, std::min(limit, kMassless), share);
    }
    limit = std::min(limit, -std::log(min_ps[r]));
    const uint64_t key = scramble(scramble(seeds[r] + kGolden) + (positions[r] + 1ull) * kGolden);
    out[r] = gumbel_max(depths, limit, key, favourite);
  });
}

}  // namespace
}  // namespace phalanx
