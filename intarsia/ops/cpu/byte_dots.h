// int8 weights for processors with dot products of four bytes, which do twice the work of those of 16-bit pairs.
//
// A few of a token's inputs are far larger than the rest, so a scale that fitted them into a byte would blur the others.
// The scale fits the ordinary inputs instead, and each input is rounded to a low byte and a high one. The tiles multiply
// the low bytes. Nearly all high bytes are zero, and the others are on a list that is multiplied afterwards.
// Both sums are exact, so a token's result does not depend on its batch.

#pragma once

#include "matmul.h"

namespace {

// Each word has one output's weights at four neighbouring depths. The side array is that of `Int8Panel`.
class BytePanel : public Cursor<4 * kPanel> {
 public:
  using Element = int8_t;
  static constexpr int kDepths = 4;

  struct Slice {
    const uint8_t* weights;
    INLINE Words quads(int v) const { return load<Words>(weights + v * kVecBytes); }
    INLINE Vec floats(int depth, int v) const {
      Ints on_top = (Ints)((quads(v) ^ kByteOffset * 0x01010101u) << 8 * (kDepths - 1 - depth));
      return __builtin_convertvector(on_top >> 24, Vec);
    }
  };

  static int64_t bytes(int64_t slices) { return slices * kSliceBytes; }
  static int64_t side_bytes(int64_t) { return kPanel * sizeof(float); }

  static void pack(PanelSource<int8_t> source, uint8_t* panel, uint8_t*) {
    for (int64_t k = 0; k < source.depth; k += kDepths)
      for (int64_t output = 0; output < kPanel; ++output)
        UNROLL for (int i = 0; i < kDepths; ++i) *panel++ = source.at(output, k + i) + kByteOffset;
  }

  BytePanel(const uint8_t* panel, const uint8_t* side, int64_t) : Cursor{panel}, start_(panel), scales_(side) {
    UNROLL for (int v = 0; v < kPanelVecs; ++v) prefetch_to_l2(scales_ + v * kVecBytes);
  }
  INLINE Slice next() { return {advance()}; }
  INLINE Slice at(int64_t slice) const { return {start_ + slice * kSliceBytes}; }
  INLINE Vec scaled(Vec sums, int v) const { return sums * load<Vec>(scales_ + v * kVecBytes); }

 private:
  const uint8_t *start_, *scales_;
};

struct ByteMath {
  static constexpr int kDepths = 4;
  // A token's inputs have this mean magnitude once they are scaled. With more, rounding costs less, and the list grows.
  static constexpr float kMeanMagnitude = 32;
  using Sum = Words;

  static INLINE Sum add(Sum sum, Words weights, Words inputs) { return add_byte_dots(sum, weights, inputs); }
  static INLINE Vec finish(Sum sum) { return IntegerMath::finish(sum); }
};

// Holds a line of low bytes, a list of high bytes and a scale for each token, until the thread's next call.
template <> class Inputs<ByteMath> {
 public:
  Inputs(const float* x, int64_t tokens, int64_t depth) : stride(line_stride(ceil_div(depth, ByteMath::kDepths))) {
    thread_local Scratch for_words, for_outliers, for_tokens;
    words_ = for_words.take<uint32_t>(tokens * stride);
    outliers_ = for_outliers.take<Outlier>(tokens * stride);
    tokens_ = for_tokens.take<Token>(tokens);
    for_each_line(tokens, depth, [&](int64_t token) { prepare(token, x + token * depth, depth); });
  }

  INLINE const uint32_t* line(int64_t token) const { return words_ + token * stride; }

  // Turns a token's sums with its low bytes into its products with the panel's integers.
  INLINE Products finish(const BytePanel& panel, int64_t token, const Words* sums) const {
    const Token& summary = tokens_[token];
    const Outlier* outliers = outliers_ + token * stride;
    Words high_sums[kPanelVecs] = {};
    for (int32_t i = 0; i < summary.outliers; ++i) {
      BytePanel::Slice slice = panel.at(outliers[i].slice);
      Words high_bytes = Words{} + outliers[i].high_bytes;  // in every lane
      UNROLL for (int v = 0; v < kPanelVecs; ++v) high_sums[v] = ByteMath::add(high_sums[v], slice.quads(v), high_bytes);
    }
    Products products;
    UNROLL for (int v = 0; v < kPanelVecs; ++v)
      products[v] = ByteMath::finish(sums[v] + (high_sums[v] << 8) - kByteOffset * summary.total) * summary.scale;
    return products;
  }

  const int64_t stride;

 private:
  // Four neighbouring inputs, of which at least one does not fit a byte.
  struct Outlier { uint32_t slice, high_bytes; };

  struct Token {
    float scale;
    uint32_t total;  // of its rounded inputs
    int32_t outliers;
  };

  void prepare(int64_t token, const float* x, int64_t depth) {
    thread_local Scratch scratch;
    uint32_t* high_words = scratch.take<uint32_t>(stride);
    float scale = IntegerMath::scale_of(x, depth, ByteMath::kMeanMagnitude * depth);
    Words totals = {};
    for (int64_t k = 0; k < depth; k += kLanes) {
      Ints rounded = to_nearest(load_up_to(x + k, depth - k) * (1 / scale));
      split_into_bytes(rounded, words_ + token * stride + k / 4, high_words + k / 4);
      totals += (Words)rounded;
    }
    uint32_t total = 0;
    UNROLL for (int lane = 0; lane < kLanes; ++lane) total += totals[lane];

    // Every word is written, and a zero is then overwritten, since a branch on it could not be predicted.
    Outlier* outliers = outliers_ + token * stride;
    int32_t count = 0;
    for (uint32_t slice = 0; slice < ceil_div(depth, ByteMath::kDepths); ++slice) {
      outliers[count] = {slice, high_words[slice]};
      count += high_words[slice] != 0;
    }
    tokens_[token] = {scale, total, count};
  }

  uint32_t* words_;
  Outlier* outliers_;
  Token* tokens_;
};

}  // namespace
