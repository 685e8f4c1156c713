// The ways to sum products, and the register tile that matmul and attention share.
//
// Operands are 32-bit words, each of which holds `kDepths` neighbours along the axis that is summed. Every sum runs
// along that axis in order, whatever the tile. That is why a token's result does not depend on its batch.

#pragma once

#include <cfloat>

#include "vectors.h"

namespace {

// `prepare` turns a line of floats into words, and returns the factor by which its sums must be scaled.
// It writes whole vectors, with zeros after the line's end.
struct FloatMath {
  static constexpr int kDepths = 1;
  static constexpr uint32_t kOnes = 0x3f800000;
  using Sum = Vec;

  static INLINE Sum add(Sum sum, Words a, Words b) { return multiply_add((Vec)a, (Vec)b, sum); }
  static INLINE Vec finish(Sum sum) { return sum; }

  static float prepare(const float* x, int64_t depth, uint32_t* words) {
    for (int64_t k = 0; k < depth; k += kLanes) store(words + k, load_up_to(x + k, depth - k));
    return 1;
  }
};

// For weights that are far too small, as FP8 codes are read. The inputs make up for it, so that no product underflows.
struct EnlargedFloatMath : FloatMath {
  static float prepare(const float* x, int64_t depth, uint32_t* words) {
    constexpr float kFactor = 0x1p64f;
    for (int64_t k = 0; k < depth; k += kLanes) store(words + k, load_up_to(x + k, depth - k) * kFactor);
    return 1 / kFactor;
  }
};

// Inputs are rounded to bfloat16, and sums are float32.
struct BFloatMath {
  static constexpr int kDepths = 2;
  using Sum = Vec;

  static INLINE Sum add(Sum sum, Words a, Words b) { return add_bfloat_dots(sum, a, b); }
  static INLINE Vec finish(Sum sum) { return sum; }

  static float prepare(const float* x, int64_t depth, uint32_t* words) {
    for (int64_t k = 0; k < depth; k += 2 * kLanes) {
      Vec first = load_up_to(x + k, depth - k);
      Vec last = load_up_to(x + std::min(k + kLanes, depth), depth - k - kLanes);
      store(words + k / 2, to_bfloat_pairs(first, last));
    }
    return 1;
  }
};

// For integer weights. Inputs are rounded to 16-bit integers, with a scale for each token, and sums are exact.
struct IntegerMath {
  static constexpr int kDepths = 2;
  static constexpr uint32_t kOnes = 0x00010001;
  static constexpr int kLargest = 256 * INT8_MAX + INT8_MAX;  // two signed bytes can hold it, as AMX needs
  using Sum = Words;

  static INLINE Sum add(Sum sum, Words a, Words b) { return add_integer_dots(sum, a, b); }
  static INLINE Vec finish(Sum sum) { return __builtin_convertvector((Ints)sum, Vec); }

  // With this scale, the inputs' magnitudes add up to at most `max_total`.
  static float scale_of(const float* x, int64_t depth, float max_total = FLT_MAX) {
    Vec largest = {};
    Vec total = {};
    for (int64_t k = 0; k < depth; k += kLanes) {
      Vec magnitude = (Vec)((Words)load_up_to(x + k, depth - k) & 0x7fffffff);
      largest = larger(largest, magnitude);
      total += magnitude;
    }
    // The scale keeps each input within 16 bits, and any sum of products within 32. Rounding adds a half to each input.
    max_total = std::min(max_total, .99f * INT32_MAX / INT8_MAX - .5f * depth);
    // A total that is not finite comes first, so that it reaches the scale and with it the results.
    return std::max({sum_of(total) / max_total, largest_of(largest) / kLargest, FLT_MIN});
  }

  static float prepare(const float* x, int64_t depth, uint32_t* words) {
    float scale = scale_of(x, depth);
    for (int64_t k = 0; k < depth; k += kLanes) {
      Ints rounded = to_nearest(load_up_to(x + k, depth - k) * (1 / scale));
      store(words + k / 2, __builtin_convertvector(rounded, Shorts));
    }
    return scale;
  }
};

// Stores each 16-bit integer as two signed bytes. A negative low byte borrows from the high one.
INLINE void split_into_bytes(Ints integers, void* low_bytes, void* high_bytes) {
  store(low_bytes, low_bytes_of(integers));
  store(high_bytes, low_bytes_of((Ints)((Words)integers + 128) >> 8));
}

// Adds one word of each line, times a row of `Vecs` vectors, to a tile. The lines' words are `stride` apart.
template <class Math, int Lines, int Vecs, class Row>
INLINE void add_row(typename Math::Sum (&tile)[Lines][Vecs], const uint32_t* words, int64_t stride, Row row) {
  Words vectors[Vecs];
  UNROLL for (int v = 0; v < Vecs; ++v) vectors[v] = row(v);
  UNROLL for (int line = 0; line < Lines; ++line) {
    Words word = Words{} + load<uint32_t>(words + line * stride);  // in every lane
    UNROLL for (int v = 0; v < Vecs; ++v) tile[line][v] = Math::add(tile[line][v], vectors[v], word);
  }
}

}  // namespace
