// From the type of a call's weights or cache to the classes that run it.

#pragma once

#include <tuple>

#include "amx_matmul.h"
#include "attention.h"
#include "byte_dots.h"
#include "fp8_pairs.h"
#include "matmul.h"
#include "scaled_matmul.h"
#include "twelve_bits.h"

namespace {

// AMX has byte products of its own, and the processors that have it are slow at the vector unit's bfloat16 products.
using ForInt8 = std::conditional_t<kHasByteDots && !kIsBuiltForAmx, BytePanel, Int8Panel>;
using ForFp8 = std::conditional_t<kHasBFloatDots && !kIsBuiltForAmx, Fp8Pairs, Fp8Codes>;

// These lists are in the order of `TypeCode`.
template <TypeCode Type>
using PanelOf = std::tuple_element_t<Type, std::tuple<FloatPanel<float>, FloatPanel<Half>, TwelveBitPanel, ForInt8>>;
template <TypeCode Type> using CodesOf = std::tuple_element_t<Type - kFp8, std::tuple<ForFp8, Int4Codes, Fp4Codes>>;
template <TypeCode Type> using ElementOf = std::tuple_element_t<Type, std::tuple<float, Half, BFloat, int8_t, Fp8>>;

// The arithmetic for a type when inputs may be rounded. Without dot products for it, rounding would gain nothing.
using FastestForBFloats = std::conditional_t<kHasBFloatDots, BFloatMath, FloatMath>;
using FastestForIntegers = std::conditional_t<kHasIntegerDots, IntegerMath, FloatMath>;
template <class Panel> struct Fastest { using Math = FloatMath; };
template <> struct Fastest<TwelveBitPanel> { using Math = FastestForBFloats; };
template <> struct Fastest<Int8Panel> { using Math = FastestForIntegers; };
template <> struct Fastest<BytePanel> { using Math = ByteMath; };
template <> struct Fastest<Fp8Pairs> { using Math = BFloatMath; };
template <> struct Fastest<Int4Codes> { using Math = FastestForIntegers; };
template <> struct Fastest<Fp4Codes> { using Math = FastestForIntegers; };

template <class Panel> void pack(const void* matrix, int64_t width, int64_t depth, uint8_t* panels, uint8_t* sides) {
  auto* weights = static_cast<const typename Panel::Element*>(matrix);
  int64_t slices = ceil_div(depth, Panel::kDepths);
  parallel_for(ceil_div(width, kPanel), [&](int64_t i) {
    Panel::pack({weights + i * kPanel * depth, width - i * kPanel, depth}, panels + i * Panel::bytes(slices),
                sides + i * Panel::side_bytes(slices));
  });
}

template <class Panel>
void multiply(Stack<Panel> stack, bool may_round, const float* x, const Batch& batch, float* out) {
  using Rounding = typename Fastest<Panel>::Math;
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
}

// An id outside the matrix gets the nearest row, as in XLA's gather.
template <class Panel> void take_rows(Stack<Panel> stack, const int32_t* ids, int64_t count, float* out) {
  parallel_for(count,
               [&](int64_t i) { stack.take(std::clamp<int64_t>(ids[i], 0, stack.width - 1), out + i * stack.depth); });
}

// The codes are one to a byte. The scales and the zero points are (width, groups).
template <class Codes>
void pack_scaled(PanelSource<uint8_t> codes, Grouping grouping, const uint8_t* scales, const uint8_t* zero_points,
                 const float* output_scales, uint8_t* panels) {
  using Panel = ScaledPanel<Codes>;
  parallel_for(ceil_div(codes.outputs, kPanel), [&](int64_t i) {
    int64_t first_factor = i * kPanel * (codes.depth / grouping.size);
    Panel::pack({codes.weights + i * kPanel * codes.depth, codes.outputs - i * kPanel, codes.depth}, grouping,
                scales + first_factor * grouping.scale_bytes(), zero_points ? zero_points + first_factor : nullptr,
                output_scales ? output_scales + i * kPanel : nullptr, panels + i * Panel::bytes(codes.depth, grouping));
  });
}

template <class Codes>
void multiply_scaled(ScaledStack stack, bool may_round, const float* x, const Batch& batch, float* out) {
  if constexpr (std::is_same_v<Codes, Fp8Codes>) {
    uint64_t callers_mode = float_mode();
    set_float_mode(callers_mode & ~kFlushesSubnormalInputs);  // the workers take it over
    ScaledMatmul<Codes, EnlargedFloatMath>(stack, x, batch.tokens(), out).run(batch);
    set_float_mode(callers_mode);
  } else if (may_round) {
    ScaledMatmul<Codes, typename Fastest<Codes>::Math>(stack, x, batch.tokens(), out).run(batch);
  } else {
    ScaledMatmul<Codes, FloatMath>(stack, x, batch.tokens(), out).run(batch);
  }
}

// Over a bfloat16 cache, queries and softmax weights are rounded like the inputs of a matmul.
template <TypeCode Type> void attend(const AttentionCall& call) {
  using Element = ElementOf<Type>;
  if constexpr (Type == kBFloat16 && kIsBuiltForAmx) {
    if (may_use_amx()) return Attention<Element, AmxBFloatMath>(call).run();
  }
  Attention<Element, std::conditional_t<Type == kBFloat16, FastestForBFloats, FloatMath>>(call).run();
}

}  // namespace
