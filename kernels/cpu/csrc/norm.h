// Norms of the rows of residual [tokens, width], after residual += x if there is an x, and of heads.
//
// A row is summed by lane and then across lanes. Limited by cache bandwidth.
#pragma once

#include "operand.h"

namespace phalanx {
namespace {

PHALANX_INLINE float sum_squares(const float* x, int64_t count) {
  Vec squares{};
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec v = load(x + i, count - i);
    squares = multiply_add(v, v, squares);
  }
  return sum_lanes(squares);
}

// row += x, if there is an x. Returns 1 / rms(row).
PHALANX_INLINE float add_and_measure(const float* x, float* row, int64_t width, float eps) {
  Vec squares{};
  for (int64_t i = 0; i < width; i += kLanes) {
    Vec v = load(row + i, width - i);
    if (x) store(row + i, v += load(x + i, width - i), width - i);
    squares = multiply_add(v, v, squares);
  }
  return 1 / std::sqrt(sum_lanes(squares) / width + eps);
}

// `out` is an Operand.
void add_norm(Pool& pool, const float* x, float* residual, const float* weight, int64_t tokens, int64_t width,
              float eps, int64_t out_stride, int64_t is_rounded, char* out) {
  for_each_row(pool, tokens, width, [=](int64_t t) {
    const Operand operand{out, out_stride, is_rounded};
    float* const row = residual + t * width;
    const float scale = add_and_measure(x ? x + t * width : nullptr, row, width, eps);
    // The memory would otherwise be idle during this pass.
    const int64_t next = std::min(t + 1, tokens - 1) * width;
    for (int64_t i = 0; i < width; i += kLanes) {
      __builtin_prefetch(residual + next + i);
      if (x) __builtin_prefetch(x + next + i);
      operand.put(t * out_stride + i, load(row + i, width - i) * scale * load(weight + i, width - i), width - i);
    }
  });
}

// In place, on the first `heads` heads of each row of qkv [tokens, width].
void norm_heads(Pool& pool, float* qkv, const float* weights, int64_t tokens, int64_t width, int64_t heads,
                int64_t head_size, float eps) {
  for_each_row(pool, tokens, heads * head_size, [&](int64_t t) {
    for (int64_t h = 0; h < heads; ++h) {
      float* head = qkv + t * width + h * head_size;
      const float scale = add_and_measure(nullptr, head, head_size, eps);
      for (int64_t i = 0, left = head_size; left > 0; i += kLanes, left -= kLanes) {
        store(head + i, load(head + i, left) * scale * load(weights + h * head_size + i, left), left);
      }
    }
  });
}

void head_squares(Pool& pool, const float* qkv, const int32_t* sources, int64_t tokens, int64_t width, int64_t count,
                  int64_t head_size, float* out) {
  for_each_row(pool, tokens, width, [&](int64_t t) {
    for (int64_t h = 0; h < count; ++h) {
      out[t * count + h] = sources[h] < 0 ? 0 : sum_squares(qkv + t * width + sources[h] * head_size, head_size);
    }
  });
}

// In place, on the first `normed` columns of qkv, of which `queries` are queries. Heads' squares are summed in order.
void norm_across(Pool& pool, float* qkv, const float* weights, const float* squares, int64_t tokens, int64_t width,
                 int64_t normed, int64_t queries, int64_t count, int64_t query_heads, int64_t head_size, float eps) {
  for_each_row(pool, tokens, normed, [&](int64_t t) {
    const auto norm = [&](int64_t begin, int64_t end, int64_t first_head, int64_t end_head) {
      float total = 0;
      for (int64_t h = first_head; h < end_head; ++h) total += squares[t * count + h];
      const float scale = 1 / std::sqrt(total / ((end_head - first_head) * head_size) + eps);
      for (int64_t i = begin; i < end; ++i) qkv[t * width + i] = qkv[t * width + i] * scale * weights[i];
    };
    norm(0, queries, 0, query_heads);
    norm(queries, normed, query_heads, count);
  });
}

// In place, on x [tokens, heads, head_size], whose heads start at `first` of the model's `count`. A group's squares are
// summed in order.
void norm_groups(Pool& pool, const float* weights, const float* squares, int64_t tokens, int64_t count, int64_t heads,
                 int64_t first, int64_t per_group, int64_t head_size, float eps, float* x) {
  const int64_t width = heads * head_size;
  for_each_row(pool, tokens, width, [&](int64_t t) {
    for (int64_t group = first / per_group * per_group; group < first + heads; group += per_group) {
      float total = 0;
      for (int64_t h = group; h < group + per_group; ++h) total += squares[t * count + h];
      const float scale = 1 / std::sqrt(total / (per_group * head_size) + eps);
      const int64_t end = std::min(group + per_group - first, heads) * head_size;
      for (int64_t i = std::max<int64_t>(group - first, 0) * head_size; i < end; i += kLanes) {
        store(x + t * width + i, load(x + t * width + i, end - i) * scale * load(weights + i, end - i), end - i);
      }
    }
  });
}

void add_layer_norm(Pool& pool, const float* x, float* residual, const float* weight, const float* bias, int64_t tokens,
                    int64_t width, float eps, float* out) {
  for_each_row(pool, tokens, width, [&](int64_t t) {
    float* row = residual + t * width;
    Vec sums{}, squares{};
    for (int64_t i = 0; i < width; i += kLanes) {
      Vec v = load(row + i, width - i);
      if (x) store(row + i, v += load(x + t * width + i, width - i), width - i);
      sums += v;
    }
    // A pass of its own: the mean square less the squared mean would cancel when the mean is large.
    const float mean = sum_lanes(sums) / width;
    for (int64_t i = 0; i < width; i += kLanes) {
      const Vec centred = load(row + i, width - i, mean) - mean;
      squares = multiply_add(centred, centred, squares);
    }
    const float scale = 1 / std::sqrt(sum_lanes(squares) / width + eps);
    for (int64_t i = 0; i < width; i += kLanes) {
      const Vec normed = (load(row + i, width - i) - mean) * scale;
      const Vec result = multiply_add(normed, load(weight + i, width - i), load(bias + i, width - i));
      store(out + t * width + i, result, width - i);
    }
  });
}

}  // namespace
}  // namespace phalanx
