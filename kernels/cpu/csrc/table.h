// Every kernel, by name. Compiled once for each instruction set, which is why kernels have internal linkage.
#pragma once

#include "activation.h"
#include "attention.h"
#include "compact_linear.h"
#include "convolution.h"
#include "copy.h"
#include "encoder.h"
#include "experts.h"
#include "fused.h"
#include "head_linear.h"
#include "indexer.h"
#include "latent.h"
#include "linear.h"
#include "low_rank.h"
#include "norm.h"
#include "quantized.h"
#include "recurrence.h"
#include "rope.h"
#include "routing.h"
#include "rows.h"
#include "sample.h"
#include "weights.h"

namespace phalanx {
namespace {

// Element is the model's type. Products with minifloats are the same for every type, so they are compiled once.
template <class Element>
constexpr Kernel kTable[] = {
    Binding<add>::named("add"),
    Binding<add_layer_norm>::named("add_layer_norm"),
    Binding<add_low_rank<Element>>::named("add_low_rank"),
    Binding<add_norm>::named("add_norm"),
    Binding<attention<Element>>::named("attention"),
    Binding<attention<Float8>>::named("attention_fp8"),
    Binding<clamped_gate>::named("clamped_gate"),
    Binding<convolve<false>>::named("convolve"),
    Binding<copy_in<Element>>::named("copy_in"),
    Binding<copy_in<Float8>>::named("copy_in_fp8"),
    Binding<copy_out<Element>>::named("copy_out"),
    Binding<copy_out<Float8>>::named("copy_out_fp8"),
    Binding<delta_rule>::named("delta_rule"),
    Binding<embed<Element>>::named("embed"),
    Binding<encoder_attention>::named("encoder_attention"),
    Binding<exact_gelu>::named("exact_gelu"),
    Binding<expert_linear<kDense, Element>>::named("experts_dense"),
    Binding<expert_linear<kFloat4, float>>::named("experts_float4"),
    Binding<expert_linear<kFloat8, float>>::named("experts_float8"),
    Binding<expert_linear<kInt4, Element>>::named("experts_int4"),
    Binding<expert_linear<kInt8, Element>>::named("experts_int8"),
    Binding<expert_linear<kRowFloat4, float>>::named("experts_row_float4"),
    Binding<expert_linear<kRowFloat8, float>>::named("experts_row_float8"),
    Binding<float_linear>::named("float_linear"),
    Binding<gate_into<Dense<Element>>>::named("gate_into"),
    Binding<convolve<true>>::named("gated_convolve"),
    Binding<gelu>::named("gelu"),
    Binding<gelu_gate>::named("gelu_gate"),
    Binding<head_linear<Element>>::named("head_linear"),
    Binding<head_squares>::named("head_squares"),
    Binding<join_columns>::named("join_columns"),
    Binding<largest_logits>::named("largest_logits"),
    Binding<latent_attention<Element, Input<Element>>>::named("latent_attention"),
    Binding<latent_attention<Float8, Input<Element>>>::named("latent_attention_fp8"),
    Binding<linear<Element>>::named("linear"),
    Binding<linear_codes<kFloat4, float>>::named("linear_float4"),
    Binding<linear_codes<kFloat8, float>>::named("linear_float8"),
    Binding<linear_codes<kInt4, Element>>::named("linear_int4"),
    Binding<linear_codes<kInt8, Element>>::named("linear_int8"),
    Binding<linear_into<Dense<Element>>>::named("linear_into"),
    Binding<linear_codes<kRowFloat4, float>>::named("linear_row_float4"),
    Binding<linear_codes<kRowFloat8, float>>::named("linear_row_float8"),
    Binding<low_rank_gate_into<Element, Dense<Element>>>::named("low_rank_gate_into"),
    Binding<low_rank_linear_into<Element, Dense<Element>>>::named("low_rank_linear_into"),
    Binding<mix_experts>::named("mix_experts"),
    Binding<norm_across>::named("norm_across"),
    Binding<norm_groups>::named("norm_groups"),
    Binding<norm_heads>::named("norm_heads"),
    Binding<pack<Element>>::named("pack"),
    Binding<pack_codes<kFloat4>>::named("pack_float4"),
    Binding<pack_codes<kFloat8>>::named("pack_float8"),
    Binding<pack_codes<kInt4>>::named("pack_int4"),
    Binding<pack_codes<kInt8>>::named("pack_int8"),
    Binding<pack_codes<kRowFloat4>>::named("pack_row_float4"),
    Binding<pack_codes<kRowFloat8>>::named("pack_row_float8"),
    Binding<pool_rows>::named("pool_rows"),
    Binding<rope_store<Element>>::named("rope_store"),
    Binding<rope_store<Float8>>::named("rope_store_fp8"),
    Binding<rotate_ends>::named("rotate"),
    Binding<route>::named("route"),
    Binding<route_biased>::named("route_biased"),
    Binding<sample>::named("sample"),
    Binding<scale>::named("scale"),
    Binding<scale_choices>::named("scale_choices"),
    Binding<select_slots<Element, Input<Element>>>::named("select_slots"),
    Binding<select_slots<Float8, Input<Element>>>::named("select_slots_fp8"),
    Binding<selective_scan>::named("selective_scan"),
    Binding<sigmoid_gate>::named("sigmoid_gate"),
    Binding<silu_gate>::named("silu_gate"),
    Binding<squared_relu>::named("squared_relu"),
    Binding<store_vectors<Element>>::named("store_vectors"),
    Binding<store_vectors<Float8>>::named("store_vectors_fp8"),
    Binding<take_rows>::named("take_rows"),
};

#ifdef PHALANX_BYTE_SHUFFLES
constexpr Kernel kCompactTable[] = {
    Binding<embed_compact>::named("embed_compact"),
    Binding<gate_into<Compact>>::named("gate_into_compact"),
    Binding<linear_compact>::named("linear_compact"),
    Binding<linear_into<Compact>>::named("linear_into_compact"),
    Binding<low_rank_gate_into<BFloat16, Compact>>::named("low_rank_gate_into_compact"),
    Binding<low_rank_linear_into<BFloat16, Compact>>::named("low_rank_linear_into_compact"),
    Binding<pack_compact>::named("pack_compact"),
    Binding<plan_compact>::named("plan_compact"),
};
#endif

const Kernel* find(std::string_view dtype, std::string_view name) {
#ifdef PHALANX_BYTE_SHUFFLES
  if (const Kernel* kernel = find_in(kCompactTable, name)) return dtype == "bfloat16" ? kernel : nullptr;
#endif
  if (dtype == "bfloat16") return find_in(kTable<BFloat16>, name);
  if (dtype == "float16") return find_in(kTable<Float16>, name);
  if (dtype == "float32") return find_in(kTable<float>, name);
  return nullptr;
}

}  // namespace
}  // namespace phalanx
