// How weights lie in memory. A matrix is cut into panels of kPanel outputs, each of which is read from start to end.
//
// A panel is a list of slices. A slice has its outputs' weights at `kDepths` neighbouring depths. Each weight type has
// a class that packs a panel, and whose objects read one a slice at a time.

#pragma once

#include "vectors.h"

namespace {

constexpr int kPanelVecs = 4;
constexpr int kPanel = kPanelVecs * kLanes;

// The part of an (outputs, depth) matrix that goes into one panel. It is padded with zeros.
template <class T> struct PanelSource {
  const T* weights;
  int64_t outputs, depth;

  int64_t slices() const { return ceil_div(depth, 2); }
  T at(int64_t output, int64_t k) const { return output < outputs && k < depth ? weights[output * depth + k] : T{}; }

  // With each output's two weights side by side, as the processor's dot products take them.
  void copy_in_pairs(T* pairs) const {
    for (int64_t slice = 0; slice < slices(); ++slice) {
      bool is_whole = outputs >= kPanel && 2 * slice + 1 < depth;
      for (int64_t output = 0; output < kPanel; ++output, pairs += 2) {
        if (is_whole) {
          std::memcpy(pairs, weights + output * depth + 2 * slice, 2 * sizeof(T));
        } else {
          pairs[0] = at(output, 2 * slice);
          pairs[1] = at(output, 2 * slice + 1);
        }
      }
    }
  }
};

// Intel's server processors are further from their memory than AMD's, and gain from a prefetch into L1.
#ifdef __AMX_TILE__
constexpr int kAheadBytes = 4096;
INLINE void prefetch_weights(const void* p) { __builtin_prefetch(p); }
#else
constexpr int kAheadBytes = 768;
INLINE void prefetch_weights(const void* p) { prefetch_to_l2(p); }
#endif

// Where a reader is in its panel. It prefetches ahead of itself, on into the next panel.
template <int SliceBytes> struct Cursor {
  static constexpr int kSliceBytes = SliceBytes;
  static constexpr int kDepths = 2;
  const uint8_t* position;
  int ahead_bytes = kAheadBytes;

  INLINE const uint8_t* advance() {
    UNROLL for (int at = 0; at < SliceBytes; at += kCacheLineBytes) prefetch_weights(position + ahead_bytes + at);
    position += SliceBytes;
    return position - SliceBytes;
  }
};

// float32 or float16, one depth after the other.
template <class T> struct FloatPanel : Cursor<2 * kPanel * sizeof(T)> {
  using Element = T;

  struct Slice {
    const T* weights;
    INLINE Vec floats(int depth, int v) const { return widen(weights + depth * kPanel + v * kLanes); }
  };

  static int64_t bytes(int64_t slices) { return slices * FloatPanel::kSliceBytes; }
  static int64_t side_bytes(int64_t) { return 0; }

  static void pack(PanelSource<T> source, uint8_t* panel, uint8_t*) {
    T* packed = reinterpret_cast<T*>(panel);
    for (int64_t k = 0; k < 2 * source.slices(); ++k)
      for (int64_t output = 0; output < kPanel; ++output) *packed++ = source.at(output, k);
  }

  FloatPanel(const uint8_t* panel, const uint8_t*, int64_t) { this->position = panel; }
  INLINE Slice next() { return {reinterpret_cast<const T*>(this->advance())}; }
  INLINE Vec scaled(Vec sums, int) const { return sums; }
};

// int8 in pairs. The panel's side array has a float32 scale for each output, which the caller of `pack` fills in.
struct Int8Panel : Cursor<2 * kPanel> {
  using Element = int8_t;

  struct Slice {
    const uint8_t* weights;
    INLINE Words pairs(int v) const { return (Words)WIDEN_BYTES(weights + v * 2 * kLanes); }
    INLINE Words bytes(int v) const { return (Words)TO_WORDS(load<Shorts>(weights + v * 2 * kLanes)); }
    INLINE Vec floats(int depth, int v) const {
      return __builtin_convertvector((Ints)(depth ? pairs(v) : pairs(v) << 16) >> 16, Vec);
    }
  };

  static int64_t bytes(int64_t slices) { return slices * kSliceBytes; }
  static int64_t side_bytes(int64_t) { return kPanel * sizeof(float); }

  static void pack(PanelSource<int8_t> source, uint8_t* panel, uint8_t*) {
    source.copy_in_pairs(reinterpret_cast<int8_t*>(panel));
  }

  Int8Panel(const uint8_t* panel, const uint8_t* side, int64_t) : Cursor{panel}, scales(side) {
    UNROLL for (int v = 0; v < kPanelVecs; ++v) prefetch_to_l2(scales + v * kVecBytes);
  }
  INLINE Slice next() { return {advance()}; }
  INLINE Vec scaled(Vec sums, int v) const { return sums * load<Vec>(scales + v * kVecBytes); }

  const uint8_t* scales;
};

}  // namespace
