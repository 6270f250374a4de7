// Causal convolutions of each channel by itself -> out [tokens, channels]. A state is [taps - 1, channels].
//
// An output sums its taps from the oldest input to the newest, and then adds the bias. A chunk takes some channels of
// one sequence through all of its rows, and copies their source first, because any row may store over the source.
// Limited by cache bandwidth.
#pragma once

#include "activation.h"
#include "states.h"

namespace phalanx {
namespace {

// The last inputs and the weights of this many channels stay in the level 1 cache.
constexpr int64_t kChunkChannels = 512;

// x is [tokens, width]. If Gated it has three parts, as in Ops.gated_convolve, and there is no activation.
template <bool Gated>
void convolve(Pool& pool, const float* x, int64_t width, const float* weight, const float* bias, int64_t taps,
              int64_t channels, float* state_data, int64_t sequences, const int32_t* query_starts,
              const int32_t* sources, const int32_t* stores, float* out) {
  const States states{state_data, (taps - 1) * channels, sequences, query_starts, sources, stores};
  const int64_t parts = ceil_div(channels, kChunkChannels);
  pool.for_each(sequences * parts, [&](int64_t chunk) {
    const int64_t s = chunk / parts, first = chunk % parts * kChunkChannels, end = query_starts[s + 1];
    if (query_starts[s] == end) return;
    const int64_t count = std::min(kChunkChannels, channels - first), bytes = count * sizeof(float);
    float* const ring = static_cast<float*>(__builtin_alloca_with_align(taps * 4 * kChunkChannels, 8 * kCacheLine));
    float** const window = static_cast<float**>(__builtin_alloca(taps * sizeof(float*)));  // oldest first
    for (int64_t tap = 0; tap < taps; ++tap) window[tap] = ring + tap * kChunkChannels;
    const float* const source = states.source(s, first);
    for (int64_t tap = 0; tap < taps - 1; ++tap) {
      if (source) std::memcpy(window[tap], source + tap * channels, bytes);
      else std::memset(window[tap], 0, bytes);
    }

    for (int64_t t = query_starts[s]; t < end; ++t) {
      const float *const row = x + t * width + first, *const ahead = t + 2 < end ? row + 2 * width : row;
      for (int64_t i = 0; i < count; i += kLanes) {
        const int64_t left = count - i;
        PHALANX_UNROLL for (int part = 0; part < (Gated ? 3 : 1); ++part) {
          __builtin_prefetch(ahead + part * channels + i, 0, 2);
        }
        Vec input = load(row + i, left), sum{};
        if constexpr (Gated) input *= load(row + 2 * channels + i, left);
        store(window[taps - 1] + i, input);
        for (int64_t tap = 0; tap < taps; ++tap) {
          sum = multiply_add(load(window[tap] + i, left), load(weight + tap * channels + first + i, left), sum);
        }
        if (bias) sum += load(bias + first + i, left);
        store(out + t * channels + first + i, sum * (Gated ? load(row + channels + i, left) : sigmoid(sum)), left);
      }
      float* const oldest = window[0];
      for (int64_t tap = 0; tap < taps - 1; ++tap) window[tap] = window[tap + 1];
      window[taps - 1] = oldest;
      if (float* const to = states.destination(t, first)) {
        for (int64_t tap = 0; tap < taps - 1; ++tap) std::memcpy(to + tap * channels, window[tap], bytes);
      }
    }
  });
}

}  // namespace
}  // namespace phalanx
