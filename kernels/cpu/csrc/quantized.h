// out [tokens, rows] = x [tokens, columns] @ weight.T + bias, with the weight packed as in codes.h.
//
// The instruction set decides how: as in bytes.h, digits.h or floats.h. The bias is added last.
#pragma once

#include "bytes.h"
#include "digits.h"
#include "floats.h"

namespace phalanx {
namespace {

// Element is the model's type.
template <Format Coding, class Element>
#ifdef PHALANX_BYTE_DOTS
using CodeProduct = std::conditional_t<is_float(Coding), FloatProduct<width_of(Coding), true>,
                                       ByteProduct<width_of(Coding), sizeof(Element) == 4 ? 3 : 2>>;
#else
using CodeProduct = FloatProduct<width_of(Coding), is_float(Coding)>;
#endif

template <Format Coding, class Element>
CodeProduct<Coding, Element> code_product(char* arranged, const char* packed, int64_t groups, int64_t group_size) {
  if constexpr (has_row_scales(Coding)) return {arranged, packed, groups, group_size, true};
  else return {arranged, packed, groups, group_size};
}

// `arranged` is scratch, [tokens, groups * (group_size + 1)] floats.
template <Format Coding, class Element>
void linear_codes(Pool& pool, const float* x, int64_t tokens, int64_t columns, const int32_t* sources, char* arranged,
                  const char* packed, const float* bias, int64_t rows, int64_t groups, int64_t group_size,
                  const Pacing* pacing, float* out) {
  const Outputs outputs{out, bias, rows};
#ifdef PHALANX_AVX2_DIGITS
  if (Coding == kInt4) {
    return linear_digits(pool, x, tokens, columns, sources, arranged, packed, groups, group_size, outputs);
  }
#endif
  const auto method = code_product<Coding, Element>(arranged, packed, groups, group_size);
  for_each_row(pool, tokens, columns, [&](int64_t t) { method.arrange(t, x + t * columns, sources); });
  multiply(pool, method, tokens, outputs, Pacing::of(pacing));
}

}  // namespace
}  // namespace phalanx
