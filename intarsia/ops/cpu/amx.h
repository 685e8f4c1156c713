// Intel's AMX: eight registers, each of which holds a matrix of up to 16 x 16 words.
//
// These are written in assembly, since GCC's intrinsics do not tell the compiler which memory they touch.

#pragma once

#include "arithmetic.h"

#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace {

#if defined(__AMX_BF16__) && defined(__AMX_INT8__) && defined(__AVX512BF16__) && defined(__linux__)
constexpr bool kIsBuiltForAmx = true;

// A process must ask. Linux refuses before 5.16, and if a thread's signal stack is too small for the registers.
bool may_use_amx() {
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  static const bool is_allowed = syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  return is_allowed;
}
#else
constexpr bool kIsBuiltForAmx = false;
bool may_use_amx() { return false; }
#endif

constexpr int kAmxSize = 16;

// Registers 0 to 3 hold sums, and the others the factors of a product. A left factor has the same lines as the sums.
constexpr int kAmxSums = 4;
constexpr int kAmxLeft = kAmxSums;

// Gives the thread's registers their shapes while it lives. Other libraries may use them in between.
class AmxShapes {
 public:
  // The `lefts` registers after the sums are left factors, and the rest are right ones. They share `depth` words.
  AmxShapes(int lines, int depth, int lefts) {
    struct alignas(64) {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t row_bytes[16] = {};
      uint8_t rows[16] = {};
    } config;
    UNROLL for (int i = 0; i < 8; ++i) {
      bool is_right = i >= kAmxSums + lefts;
      bool is_left = i >= kAmxSums && !is_right;
      config.rows[i] = is_right ? depth : lines;
      config.row_bytes[i] = is_left ? depth * sizeof(uint32_t) : kVecBytes;
    }
    asm volatile("ldtilecfg %0" : : "m"(config));
  }

  ~AmxShapes() { asm volatile("tilerelease"); }
};

template <int R> INLINE void amx_zero() { asm volatile("tilezero %%tmm%c0" : : "i"(R)); }

// `stride` is in elements.
template <int R, class T> INLINE void amx_load(const T* from, int64_t stride) {
  asm volatile("tileloadd (%0,%1), %%tmm%c2" : : "r"(from), "r"(stride * sizeof(T)), "i"(R) : "memory");
}

// The same for what should not displace the rest of L1.
template <int R, class T> INLINE void amx_load_past_l1(const T* from, int64_t stride) {
  asm volatile("tileloaddt1 (%0,%1), %%tmm%c2" : : "r"(from), "r"(stride * sizeof(T)), "i"(R) : "memory");
}

template <int R, class T> INLINE void amx_store(T* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1)" : : "r"(to), "r"(stride * sizeof(T)), "i"(R) : "memory");
}

// Calls f with the number of each register of sums, as a compile-time constant.
template <class F> INLINE void for_each_sum(F f) {
  f(std::integral_constant<int, 0>{});
  f(std::integral_constant<int, 1>{});
  f(std::integral_constant<int, 2>{});
  f(std::integral_constant<int, 3>{});
}

// With one left factor: loads a right one, and adds their product to register `Sums`. A load waits for the product that
// last read its register, so the other three take turns.
template <class Math, int Sums, class T> INLINE void add_right(const T* right, int64_t stride) {
  constexpr int kRight = kAmxLeft + 1 + Sums % 3;
  amx_load<kRight>(right, stride);
  Math::template add_product<Sums, kAmxLeft, kRight>();
}

// AMX rounds its sums otherwise than the vector instruction does. So that a token's bits do not depend on its batch,
// even a single token goes through it.
struct AmxBFloatMath : BFloatMath {
  static constexpr int kLinesPerToken = 1;

  template <int Sums, int Left, int Right> static INLINE void add_product() {
    asm volatile("tdpbf16ps %%tmm%c0, %%tmm%c1, %%tmm%c2" : : "i"(Right), "i"(Left), "i"(Sums));
  }

  static INLINE Vec join(const Words* sums, int64_t) { return (Vec)*sums; }
};

// AMX multiplies bytes, so the 16-bit integers of `IntegerMath` become a line of low bytes and one of high bytes.
// Sums are exact in both, and so have the same bits.
struct AmxIntegerMath {
  static constexpr int kDepths = 4;
  static constexpr int kLinesPerToken = 2;

  template <int Sums, int Left, int Right> static INLINE void add_product() {
    asm volatile("tdpbssd %%tmm%c0, %%tmm%c1, %%tmm%c2" : : "i"(Right), "i"(Left), "i"(Sums));
  }

  // From the sums of a token's two lines.
  static INLINE Vec join(const Words* sums, int64_t stride) {
    return IntegerMath::finish(sums[0] + (sums[stride] << 8));
  }

  static float prepare(const float* x, int64_t depth, uint32_t* low_words, uint32_t* high_words) {
    float scale = IntegerMath::scale_of(x, depth);
    for (int64_t k = 0; k < round_up(depth, kVecBytes); k += kLanes) {
      Ints rounded = to_nearest(load_up_to(x + std::min(k, depth), depth - k) * (1 / scale));
      split_into_bytes(rounded, low_words + k / 4, high_words + k / 4);
    }
    return scale;
  }
};

}  // namespace
