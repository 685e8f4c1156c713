// From the type codes of a call to the classes that run it.

#pragma once

#include "amx_matmul.h"
#include "attention.h"
#include "matmul.h"
#include "scaled_matmul.h"
#include "twelve_bits.h"

namespace {

template <class T> struct Kind { using Type = T; };

// The arithmetic for a type when inputs may be rounded. Without dot products for it, rounding would gain nothing.
template <class T> struct Fastest : Kind<FloatMath> {};
template <> struct Fastest<TwelveBitPanel> : Kind<std::conditional_t<kHasBFloatDots, BFloatMath, FloatMath>> {};
template <> struct Fastest<Int8Panel> : Kind<std::conditional_t<kHasIntegerDots, IntegerMath, FloatMath>> {};

// Calls f with the `Kind` of the panel class for a type of weights.
template <class F> auto with_panel(int32_t type, F f) {
  if (type == kFloat32) return f(Kind<FloatPanel<float>>{});
  if (type == kFloat16) return f(Kind<FloatPanel<Half>>{});
  if (type == kBFloat16) return f(Kind<TwelveBitPanel>{});
  return f(Kind<Int8Panel>{});
}

// The same for the codes of a quantized checkpoint.
template <class F> auto with_codes(int32_t type, F f) {
  if (type == kFp8) return f(Kind<Fp8Codes>{});
  if (type == kInt4) return f(Kind<Int4Codes>{});
  return f(Kind<Fp4Codes>{});
}

struct Weights {
  int32_t type;
  const uint8_t *panels, *sides;
  int64_t depth, width;

  template <class Panel> Stack<Panel> as_stack(Kind<Panel>) const { return {panels, sides, depth, width}; }
};

void pack(int32_t type, const void* matrix, int64_t width, int64_t depth, uint8_t* panels, uint8_t* sides) {
  with_panel(type, [&](auto kind) {
    using Panel = typename decltype(kind)::Type;
    auto* weights = static_cast<const typename Panel::Element*>(matrix);
    int64_t slices = ceil_div(depth, 2);
    parallel_for(ceil_div(width, kPanel), [&](int64_t i) {
      Panel::pack({weights + i * kPanel * depth, width - i * kPanel, depth}, panels + i * Panel::bytes(slices),
                  sides + i * Panel::side_bytes(slices));
    });
  });
}

void multiply(Weights weights, bool may_round, const float* x, const Batch& batch, float* out) {
  with_panel(weights.type, [&](auto kind) {
    using Panel = typename decltype(kind)::Type;
    using Rounding = typename Fastest<Panel>::Type;
    Stack<Panel> stack = weights.as_stack(kind);
    if constexpr (kIsBuiltForAmx && !std::is_same_v<Rounding, FloatMath>) {
      constexpr bool kIsExact = std::is_same_v<Rounding, IntegerMath>;
      using Math = std::conditional_t<kIsExact, AmxIntegerMath, AmxBFloatMath>;
      // Vectors are faster for a few tokens, but only exact sums have the same bits both ways.
      bool prefers_vectors = kIsExact && batch.tokens() <= kMaxStreamed;
      if (may_round && may_use_amx() && !prefers_vectors)
        return AmxMatmul<Panel, Math>(stack, x, batch.tokens(), out).run(batch);
    }
    if (may_round) return Matmul<Panel, Rounding>(stack, x, batch.tokens(), out).run(batch);
    Matmul<Panel, FloatMath>(stack, x, batch.tokens(), out).run(batch);
  });
}

// The codes are one to a byte. The scales and the zero points are (width, groups).
void pack_scaled(int32_t type, PanelSource<uint8_t> codes, Grouping grouping, const uint8_t* scales,
                 const uint8_t* zero_points, const float* output_scales, uint8_t* panels) {
  with_codes(type, [&](auto kind) {
    using Panel = ScaledPanel<typename decltype(kind)::Type>;
    parallel_for(ceil_div(codes.outputs, kPanel), [&](int64_t i) {
      int64_t first_factor = i * kPanel * (codes.depth / grouping.size);
      Panel::pack({codes.weights + i * kPanel * codes.depth, codes.outputs - i * kPanel, codes.depth}, grouping,
                  scales + first_factor * grouping.scale_bytes(), zero_points ? zero_points + first_factor : nullptr,
                  output_scales ? output_scales + i * kPanel : nullptr,
                  panels + i * Panel::bytes(codes.depth, grouping));
    });
  });
}

void multiply_fp8(ScaledStack stack, const float* x, const Batch& batch, float* out) {
  uint64_t callers_mode = float_mode();
  set_float_mode(callers_mode & ~kFlushesSubnormalInputs);  // the workers take it over
  ScaledMatmul<Fp8Codes, EnlargedFloatMath>(stack, x, batch.tokens(), out).run(batch);
  set_float_mode(callers_mode);
}

template <class Codes>
void multiply_four_bits(ScaledStack stack, bool may_round, const float* x, const Batch& batch, float* out) {
  if (may_round) return ScaledMatmul<Codes, Fastest<Int8Panel>::Type>(stack, x, batch.tokens(), out).run(batch);
  ScaledMatmul<Codes, FloatMath>(stack, x, batch.tokens(), out).run(batch);
}

void multiply_scaled(int32_t type, ScaledStack stack, bool may_round, const float* x, const Batch& batch, float* out) {
  if (type == kFp8) return multiply_fp8(stack, x, batch, out);
  if (type == kInt4) return multiply_four_bits<Int4Codes>(stack, may_round, x, batch, out);
  multiply_four_bits<Fp4Codes>(stack, may_round, x, batch, out);
}

// An id outside the matrix gets the nearest row, as in XLA's gather.
void take_rows(Weights weights, const int32_t* ids, int64_t count, float* out) {
  with_panel(weights.type, [&](auto kind) {
    parallel_for(count, [&](int64_t i) {
      weights.as_stack(kind).take(std::clamp<int64_t>(ids[i], 0, weights.width - 1), out + i * weights.depth);
    });
  });
}

// Over a bfloat16 cache, queries and softmax weights are rounded like the inputs of a matmul.
void attend(int32_t cache_type, const AttentionCall& call) {
  if (cache_type == kFloat32) return Attention<float, FloatMath>(call).run();
  if (cache_type == kFp8) return Attention<Fp8, FloatMath>(call).run();
  if (cache_type == kFloat16) return Attention<Half, FloatMath>(call).run();
  if constexpr (kIsBuiltForAmx) {
    if (may_use_amx()) return Attention<BFloat, AmxBFloatMath>(call).run();
  }
  Attention<BFloat, Fastest<TwelveBitPanel>::Type>(call).run();
}

}  // namespace
