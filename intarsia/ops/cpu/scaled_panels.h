// Panels of a quantized checkpoint's weights, each of which is (code - zero point) x scale.
//
// A group is a run of depths that share each output's scale. A panel is its groups in order, and a group is its
// slices, then its scales in the checkpoint's own type, and then its zero points if it has any. With NVFP4, the panel
// ends in a further scale for each output, which is a float.

#pragma once

#include "panels.h"

namespace {

struct Grouping {
  int64_t size;  // an even divisor of the depth
  int32_t scale_type;
  bool has_zero_points, has_output_scales;

  int scale_bytes() const {
    if (scale_type == kFloat32) return 4;
    return scale_type == kPowerOfTwo || scale_type == kFp8 ? 1 : 2;
  }
  int factor_bytes() const { return kPanel * (scale_bytes() + has_zero_points); }
  int output_scale_bytes() const { return has_output_scales ? kPanel * sizeof(float) : 0; }
};

// Of one group, for each of the panel's outputs.
struct Factors { Vec scales[kPanelVecs], zero_points[kPanelVecs]; };

// Each class of codes packs a slice from one code a byte, and reads it as a panel class does. What it reads, less
// `kZeroPoint` and times `kUnit`, is the code's value.

// FP8 E4M3. Each depth is one vector, and byte v of each word belongs to the panel's vector v.
//
// A code's bits, moved to their places in a float, make its value times 2^-120. That is twice as fast as converting
// halves. The smallest codes are subnormal there too, so they must not be flushed.
struct Fp8Codes {
  static constexpr int kSliceBytes = 2 * kVecBytes;
  static constexpr float kZeroPoint = 0;
  static constexpr float kUnit = 0x1p120f;

  static void pack(PanelSource<uint8_t> source, int64_t k, uint8_t* slice) {
    for (int depth = 0; depth < 2; ++depth)
      for (int lane = 0; lane < kLanes; ++lane)
        UNROLL for (int v = 0; v < kPanelVecs; ++v) *slice++ = source.at(v * kLanes + lane, k + depth);
  }

  const uint8_t* codes;

  INLINE Vec floats(int depth, int v) const {
    typedef int16_t SignedPairs __attribute__((vector_size(kVecBytes)));
    constexpr uint16_t kSignExponentAndMantissa = 0x87f0;
    Pairs both = load<Pairs>(codes + depth * kVecBytes);
    SignedPairs on_top = (SignedPairs)(v % 2 ? both : both << 8);
    Words bfloats = (Words)((Pairs)(on_top >> 4) & kSignExponentAndMantissa);
    return (Vec)(v < 2 ? bfloats << 16 : bfloats & 0xffff0000);
  }
};

// Integers from 0 to 15. A slice is one vector of pairs, and nibble v of each belongs to the panel's vector v.
struct Int4Codes {
  static constexpr int kSliceBytes = kVecBytes;
  static constexpr float kZeroPoint = 8;
  static constexpr float kUnit = 1;

  static void pack(PanelSource<uint8_t> source, int64_t k, uint8_t* slice) {
    pack_nibbles(source, k, slice, [](uint8_t code) { return code; });
  }

  template <class Recode> static void pack_nibbles(PanelSource<uint8_t> source, int64_t k, uint8_t* slice, Recode f) {
    for (int place = 0; place < 2 * kLanes; ++place) {
      uint16_t nibbles = 0;
      UNROLL for (int v = 0; v < kPanelVecs; ++v)
        nibbles |= f(source.at(v * kLanes + place / 2, k + place % 2)) << 4 * v;
      store(slice + 2 * place, nibbles);
    }
  }

  static INLINE Vec float_of(Words pairs, int depth) {
    return __builtin_convertvector((Ints)(depth ? pairs >> 16 : pairs & 0xffff), Vec);
  }

  const uint8_t* codes;

  INLINE Words pairs(int v) const {
    Pairs shifted = load<Pairs>(codes) >> 4 * v;
    return (Words)(v == kPanelVecs - 1 ? shifted : shifted & 15);
  }
  INLINE Vec floats(int depth, int v) const { return float_of(pairs(v), depth); }
};

// FP4 E2M1, laid out as the integers are. A table turns each nibble into twice its value, plus 12.
struct Fp4Codes {
  static constexpr int kSliceBytes = kVecBytes;
  static constexpr float kZeroPoint = 12;
  static constexpr float kUnit = .5f;

  static constexpr Table kTable = repeated_in_runs({0, 4, 6, 8, 9, 10, 11, 12, 24, 20, 18, 16, 15, 14, 13, 12});

  // With its bits inverted, -6 is nibble 0. Its entry is 0, so the look-up leaves each pair's high bytes empty.
  static void pack(PanelSource<uint8_t> source, int64_t k, uint8_t* slice) {
    Int4Codes::pack_nibbles(source, k, slice, [](uint8_t code) { return code ^ 15; });
  }

  const uint8_t* codes;

  INLINE Words pairs(int v) const { return (Words)look_up(kTable, (Bytes)Int4Codes{codes}.pairs(v)); }
  INLINE Vec floats(int depth, int v) const { return Int4Codes::float_of(pairs(v), depth); }
};

template <class Codes> class ScaledPanel : public Cursor<Codes::kSliceBytes> {
 public:
  static int64_t bytes(int64_t depth, Grouping grouping) {
    int64_t code_bytes = depth / 2 * Codes::kSliceBytes;
    return code_bytes + depth / grouping.size * grouping.factor_bytes() + grouping.output_scale_bytes();
  }

  // The scales and the zero points are (outputs, groups). All begin at the panel's first output. Padding is zeros.
  static void pack(PanelSource<uint8_t> source, Grouping grouping, const uint8_t* scales, const uint8_t* zero_points,
                   const float* output_scales, uint8_t* panel) {
    int64_t groups = source.depth / grouping.size;
    auto pack_factors = [&](const uint8_t* factors, int size, int64_t group) {
      std::memset(panel, 0, kPanel * size);
      for (int64_t output = 0; output < std::min<int64_t>(kPanel, source.outputs); ++output)
        std::copy_n(factors + (output * groups + group) * size, size, panel + output * size);
      panel += kPanel * size;
    };
    for (int64_t group = 0; group < groups; ++group) {
      for (int64_t k = 0; k < grouping.size; k += 2, panel += Codes::kSliceBytes)
        Codes::pack(source, group * grouping.size + k, panel);
      pack_factors(scales, grouping.scale_bytes(), group);
      if (grouping.has_zero_points) pack_factors(zero_points, 1, group);
    }
    if (!grouping.has_output_scales) return;
    for (int output = 0; output < kPanel; ++output)
      store(panel + output * sizeof(float), output < source.outputs ? output_scales[output] : 0.f);
  }

  ScaledPanel(const uint8_t* panel, Grouping grouping) : grouping_(grouping) { this->position = panel; }

  INLINE Codes next() { return {this->advance()}; }

  // After a group's slices.
  INLINE Factors next_factors() {
    Factors factors;
    auto read_scales = [&](auto element) INLINED {
      auto* scales = reinterpret_cast<const decltype(element)*>(skip(kPanel * sizeof element));
      UNROLL for (int v = 0; v < kPanelVecs; ++v) factors.scales[v] = widen(scales + v * kLanes);
    };
    if (grouping_.scale_type == kBFloat16) read_scales(BFloat{});
    else if (grouping_.scale_type == kFloat16) read_scales(Half{});
    else if (grouping_.scale_type == kFloat32) read_scales(float{});
    else if (grouping_.scale_type == kFp8) read_scales(Fp8{});
    else read_scales(PowerOfTwo{});

    const uint8_t* zero_points = grouping_.has_zero_points ? skip(kPanel) : nullptr;
    UNROLL for (int v = 0; v < kPanelVecs; ++v)
      factors.zero_points[v] = zero_points ? widen(zero_points + v * kLanes) : splat(Codes::kZeroPoint);
    return factors;
  }

  // Returns the scales of the outputs in the panel's vector v. Every group must have been read.
  INLINE Vec output_scales(int v) const {
    return grouping_.has_output_scales ? load<Vec>(this->position + v * kVecBytes) : splat(1);
  }

 private:
  INLINE const uint8_t* skip(int bytes) {
    UNROLL for (int at = 0; at < bytes; at += kCacheLineBytes) prefetch_to_l2(this->position + this->ahead_bytes + at);
    this->position += bytes;
    return this->position - bytes;
  }

  Grouping grouping_;
};

}  // namespace
