// FP8 E4M3 weights for processors with bfloat16 dot products. Every FP8 value is exact in bfloat16.

#pragma once

#include "scaled_panels.h"

namespace {

// A slice is two vectors of codes. Tables turn each code into the low and the high byte of its bfloat16.
struct Fp8Pairs {
  static constexpr int kSliceBytes = 2 * kVecBytes;
  static constexpr float kZeroPoint = 0;
  static constexpr float kUnit = 1;

  static void pack(PanelSource<uint8_t> source, int64_t k, uint8_t* slice) {
    // Interleaving takes the first half of each run of 16 bytes for one vector, and the second half for the next.
    for (int v = 0; v < kPanelVecs; v += 2)
      for (int run = 0; run < kLanes; run += 4)
        UNROLL for (int i = 0; i < 16; ++i) *slice++ = source.at((v + i / 8) * kLanes + run + i % 8 / 2, k + i % 2);
  }

  const uint8_t* codes;

  INLINE Words pairs(int v) const {
    // The low nibble is the mantissa and the exponent's last bit. The high one is the sign and the rest of the exponent.
    static constexpr auto kLow = repeated_in_runs({0x00, 0x10, 0x20, 0x30, 0x40, 0x50, 0x60, 0x70,  //
                                                   0x80, 0x90, 0xa0, 0xb0, 0xc0, 0xd0, 0xe0, 0xf0});
    static constexpr auto kHigh = repeated_in_runs({0x3c, 0x3d, 0x3e, 0x3f, 0x40, 0x41, 0x42, 0x43,  //
                                                    0xbc, 0xbd, 0xbe, 0xbf, 0xc0, 0xc1, 0xc2, 0xc3});
    // Zero and the subnormal codes have a low byte of their own, and a high byte that is smaller by this much.
    static constexpr auto kSubnormalLow = repeated_in_runs({0x00, 0x00, 0x80, 0xc0, 0x00, 0x20, 0x40, 0x60});
    static constexpr auto kSubnormalDrop = repeated_in_runs({0x3c, 1, 1, 1});

    Bytes code = load<Bytes>(codes + v / 2 * kVecBytes);
    Bytes nibble = code & 15;
    auto is_subnormal = (code & 0x78) == 0;
    Bytes low = is_subnormal ? look_up(kSubnormalLow, nibble) : look_up(kLow, nibble);
    Bytes high = look_up(kHigh, (Bytes)((Words)code >> 4) & 15);
    high = is_subnormal ? high - look_up(kSubnormalDrop, nibble) : high;
    return v % 2 ? interleave_last(low, high) : interleave_first(low, high);
  }

  INLINE Vec floats(int depth, int v) const { return (Vec)(depth ? pairs(v) & 0xffff0000 : pairs(v) << 16); }
};

}  // namespace
