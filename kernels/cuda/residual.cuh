// The first step of a norm that is fused with its residual connection.
#pragma once

#include "scalar.cuh"

// N columns of the residual, after x has been added to them, if there is an x. They are rounded to their type.
template <int N>
__device__ inline Vector<N> add_to_residual(const Scalar* x, Scalar* residual, int column) {
  Vector<N> sum = load<N>(residual + column);
  if (x) {
    const Vector<N> addend = load<N>(x + column);
#pragma unroll
    for (int i = 0; i < N; ++i) sum.set(i, sum[i] + addend[i]);
    store(residual + column, sum);
  }
  return sum;
}
