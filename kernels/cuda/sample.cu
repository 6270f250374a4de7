// Draws a token from each row of logits, as ReferenceOps.sample defines it.
//
// Shapes:  logits is float32 [R, vocabulary], with row_stride elements between rows and any alignment; the settings
//          and tokens are [R]. The vocabulary is below 2^24.
// Launch:  one thread block for each row. Its size is a power of two, and at least a warp.
// Order:   probabilities are summed as 40-bit fixed-point integers, so no order of the atomics changes a sum.
// Speed:   one multiprocessor's passes over a row that sits in L2: one pass for greedy, two to sample, and three
//          more for each of top-k and top-p, whose cut-offs come from a radix select and not from a sort.
#include "reduce.cuh"
#include "scalar.cuh"

constexpr int BINS = 2048;
constexpr unsigned INFINITY_BITS = 0x7f800000u, SIGN_BIT = 0x80000000u;
constexpr float MASS_OF_BEST = 0x1p40f;
// The noise lies between -2.9 and 16.7, so a token this far below the best cannot win.
constexpr float HOPELESS = -20;
constexpr u64 GOLDEN = 0x9E3779B97F4A7C15ull;

__device__ inline u64 mix(u64 x) {
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9ull;
  x = (x ^ x >> 27) * 0x94D049BB133111EBull;
  return x ^ x >> 31;
}

__device__ inline float gumbel_noise(u64 key, int token) {
  const unsigned bits = mix(key + (token + 1ull) * GOLDEN) >> 41;
  return -logf(-logf((bits + 0.5f) * 0x1p-23f));
}

struct Row {
  const float32* logits;
  int size;

  // Calls visit(token, logit) for this thread's share of the row, with minus infinity for NaN.
  template <class Visit>
  __device__ void for_each(Visit visit) const {
    constexpr int N = VECTOR_BYTES / sizeof(float);
    const auto clean = [](float logit) { return logit == logit ? logit : -__uint_as_float(INFINITY_BITS); };
    const int thread = threadIdx.x;
    const int unaligned = (0 - reinterpret_cast<u64>(logits)) % VECTOR_BYTES / sizeof(float);
    const int start = unaligned < size ? unaligned : size, stop = size - (size - start) % N;
    if (thread < start) visit(thread, clean(logits[thread].value));
    for (int token = start + thread * N; token < stop; token += blockDim.x * N) {
      const Vector<N, float32> vector = load<N>(logits + token);
#pragma unroll
      for (int i = 0; i < N; ++i) visit(token + i, clean(vector[i]));
    }
    if (stop + thread < size) visit(stop + thread, clean(logits[stop + thread].value));
  }
};

// A score and a token as one integer, which is greater for a higher score and then for a lower id.
__device__ inline u64 contender(float score, int token) {
  const unsigned bits = score == 0 ? 0 : __float_as_uint(score);  // The two zeros must tie.
  return u64(bits & SIGN_BIT ? ~bits : bits | SIGN_BIT) << 32 | ~unsigned(token);
}

__device__ inline u64 better(u64 a, u64 b) { return a > b ? a : b; }

__device__ inline int winner(u64 best) {
  return ~unsigned(block_reduce(best, [](u64 a, u64 b) { return better(a, b); }));
}

// A scaled logit is never positive, so the bits of its magnitude rise as its probability falls.
__device__ inline unsigned depth_of(float scaled) { return __float_as_uint(scaled) & ~SIGN_BIT; }

// A 64-bit sum made of 32-bit atomics. In shared memory a 64-bit one is a retry loop, and these bins are crowded.
struct Bin {
  unsigned low, high;

  __device__ void add(u64 weight) {
    const unsigned part = weight;
    const unsigned rest = unsigned(weight >> 32) + (atomicAdd(&low, part) > ~part);
    if (rest) atomicAdd(&high, rest);
  }

  __device__ u64 sum() const { return u64(high) << 32 | low; }
};

// The least depth at which the tokens down to it weigh goal(their total weight), which must be in [1, total].
// Tokens deeper than `limit` do not count.
template <class Scale, class Weigh, class Goal>
__device__ unsigned select_depth(Row row, Scale scale, unsigned limit, Weigh weigh, Goal goal) {
  __shared__ Bin bins[BINS];
  __shared__ unsigned found_depth;
  __shared__ u64 found_missing;
  constexpr int FIRST_SHIFT = 20, SHIFT_STEP = 10;
  const int share = BINS / blockDim.x, first_bin = threadIdx.x * share;
  unsigned base = 0;
  u64 missing = 0;
  for (int shift = FIRST_SHIFT; shift >= 0; shift -= SHIFT_STEP) {
    for (int bin = first_bin; bin < first_bin + share; ++bin) bins[bin] = {0, 0};
    __syncthreads();
    row.for_each([&](int, float logit) {
      const float scaled = scale(logit);
      // Depths have 31 bits, so one below the base wraps round to a bin past the last.
      const unsigned depth = depth_of(scaled), bin = (depth - base) >> shift;
      if (bin >= BINS || depth > limit) return;
      if (const u64 weight = weigh(scaled)) bins[bin].add(weight);
    });
    __syncthreads();
    u64 own = 0;
    for (int bin = first_bin; bin < first_bin + share; ++bin) own += bins[bin].sum();
    const Scan<u64> scan = block_scan(own);
    if (shift == FIRST_SHIFT) missing = goal(scan.total);
    if (scan.before < missing && missing <= scan.before + own) {
      int bin = first_bin;
      for (missing -= scan.before; bins[bin].sum() < missing; ++bin) missing -= bins[bin].sum();
      found_depth = base + (unsigned(bin) << shift);
      found_missing = missing;
    }
    __syncthreads();
    base = found_depth;
    missing = found_missing;
  }
  return base;
}

__device__ int draw(Row row, float temperature, int top_k, float top_p, float min_p, u64 key) {
  u64 best = 0;
  row.for_each([&](int token, float logit) { best = better(best, contender(logit, token)); });
  const int likeliest = winner(best);
  const float highest = row.logits[likeliest].value;
  if (temperature == 0 || depth_of(highest) >= INFINITY_BITS) return likeliest;

  const auto scale = [=](float logit) { return (logit - highest) / temperature; };
  unsigned limit = ~SIGN_BIT;
  if (0 < top_k && top_k < row.size) {
    limit = select_depth(row, scale, limit, [](float) { return u64(1); }, [=](u64) { return u64(top_k); });
  }
  if (top_p < 1) {
    const auto mass = [](float scaled) { return scaled <= 0 ? u64(expf(scaled) * MASS_OF_BEST) : 0; };
    limit = select_depth(row, scale, limit, mass, [=](u64 total) { return better(1, ceil(double(top_p) * total)); });
  }

  const float lowest = fmaxf(logf(min_p), HOPELESS);
  best = contender(HOPELESS, likeliest);
  row.for_each([&](int token, float logit) {
    const float scaled = scale(logit);
    if (scaled >= lowest && depth_of(scaled) <= limit) {
      best = better(best, contender(scaled + gumbel_noise(key, token), token));
    }
  });
  return winner(best);
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS, 1)
    sample(int* tokens, const float32* logits, i64 row_stride, i64 vocabulary, const float* temperatures,
           const int* top_ks, const float* top_ps, const float* min_ps, const u64* seeds, const int* positions) {
  const int r = blockIdx.x;
  const u64 key = mix(mix(seeds[r] + GOLDEN) + (positions[r] + 1ull) * GOLDEN);
  const Row row{logits + r * row_stride, int(vocabulary)};
  const int token = draw(row, temperatures[r], top_ks[r], top_ps[r], min_ps[r], key);
  if (threadIdx.x == 0) tokens[r] = token;
}
