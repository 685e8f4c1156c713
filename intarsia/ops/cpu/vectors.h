// Everything that differs between instruction sets: vectors, and `accumulate`, the register tile that both kernels use.

#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <type_traits>

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

// A vector has kLanes floats. A tile is kTileLines x kTileVecs vectors, as many as the register file can hold.
// A line of a tile is one token in a matmul, and one query in attention.
#if defined(__AVX512F__)
#include <immintrin.h>
constexpr int kLanes = 16;
constexpr int kTileLines = 6;
#define WIDEN_BYTES(p) _mm512_cvtepi8_epi32(load<__m128i>(p))
#define WIDEN_HALVES(p) _mm512_cvtph_ps(load<__m256i>(p))
#define NARROW_HALF(x) _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT)
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#include <immintrin.h>
constexpr int kLanes = 8;
constexpr int kTileLines = 3;
#define WIDEN_BYTES(p) _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(p)))
#define WIDEN_HALVES(p) _mm256_cvtph_ps(load<__m128i>(p))
#define NARROW_HALF(x) _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT)
#elif defined(__aarch64__)
#include <arm_neon.h>
constexpr int kLanes = 4;
constexpr int kTileLines = 5;
#define WIDEN_BYTES(p) vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(p)))))
#define WIDEN_HALVES(p) vcvt_f32_f16(load<float16x4_t>(p))
#define NARROW_HALF(x) cast<uint16_t>(static_cast<__fp16>(x))
#else
#error "the cpu back end needs AVX2, AVX-512 or NEON"
#endif
#ifdef __AVX512BF16__
#define ADD_PAIR_PRODUCTS(sum, a, b) _mm512_dpbf16_ps(sum, (__m512bh)(a), (__m512bh)(b))
#else
#define ADD_PAIR_PRODUCTS(sum, a, b) (sum)  // never instantiated
#endif

namespace {

constexpr int kTileVecs = 4;
constexpr int kPanel = kTileVecs * kLanes;  // the width of a tile, in floats
constexpr int kCacheLineBytes = 64;

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Shorts __attribute__((vector_size(2 * kLanes)));
struct Half { uint16_t bits; };
struct BFloat { uint16_t bits; };

template <class T> INLINE T load(const void* p) {
  T value;
  std::memcpy(&value, p, sizeof value);
  return value;
}

template <class T, class S> INLINE T cast(S source) { return load<T>(&source); }
INLINE void store(float* p, Vec v) { std::memcpy(p, &v, sizeof v); }
INLINE Vec splat(float x) { return x - Vec{}; }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE void prefetch_to_l2(const void* p) { __builtin_prefetch(p, /*for_write=*/0, /*locality=*/2); }

// Loads kLanes elements as floats.
INLINE Vec widen(const float* p) { return load<Vec>(p); }
INLINE Vec widen(const Half* p) { return (Vec)WIDEN_HALVES(p); }
INLINE Vec widen(const BFloat* p) { return (Vec)(__builtin_convertvector(load<Shorts>(p), Words) << 16); }
INLINE Vec widen(const int8_t* p) { return __builtin_convertvector((Ints)WIDEN_BYTES(p), Vec); }

// Stores one float, rounded to the nearest value of the element type. Ties go to the even one.
INLINE void narrow(float x, float* p) { *p = x; }
INLINE void narrow(float x, Half* p) { p->bits = NARROW_HALF(x); }
INLINE void narrow(float x, BFloat* p) {
  constexpr uint32_t kQuietNan = 0x7fc0;
  uint32_t bits = cast<uint32_t>(x);
  uint32_t is_odd = bits >> 16 & 1;
  p->bits = x != x ? kQuietNan : (bits + 0x7fff + is_odd) >> 16;
}

// e^x for x < 88, to 2 ulp. The result is exactly 0 below -87, and NaN stays NaN.
// With x = n * ln(2) + remainder for an integer n, it is 2^n times the Taylor series of e^remainder.
INLINE Vec exponential(Vec x) {
  constexpr float kLog2E = 1.44269504f;
  constexpr float kRounder = 12582912.f;  // adding 1.5 * 2^23 leaves the nearest integer in the low bits
  constexpr float kLn2High = 0.693359375f;  // ln(2) = kLn2High - kLn2Excess, in two parts for precision
  constexpr float kLn2Excess = 2.12194440e-4f;
  constexpr int kExponentBias = 127;
  constexpr int kMantissaBits = 23;

  Vec shifted = x * kLog2E + kRounder;
  Vec n = shifted - kRounder;
  Vec remainder = x - n * kLn2High + n * kLn2Excess;
  Vec series = splat(1.f / 5040);
  UNROLL for (float coefficient : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, .5f, 1.f, 1.f})
    series = series * remainder + coefficient;
  Vec power_of_two = (Vec)(((Words)shifted + kExponentBias) << kMantissaBits);
  return x < -87.f ? Vec{} : series * power_of_two;
}

INLINE Vec hyperbolic_tangent(Vec x) {
  Vec doubled = x > 40.f ? splat(80.f) : x + x;  // stays within the range of `exponential`
  return 1.f - 2.f / (exponential(doubled) + 1.f);
}

template <class Op> INLINE float reduce(Vec v, Op op) {
  float lanes[kLanes];
  store(lanes, v);
  UNROLL for (int half = kLanes / 2; half; half /= 2)
    UNROLL for (int i = 0; i < half; ++i) lanes[i] = op(lanes[i], lanes[i + half]);
  return lanes[0];
}

// tile[line][v] += the sum over k < depth of a[line * stride + k] * load_b(k, v)
template <int Lines, int Vecs, class LoadB>
INLINE void accumulate(Vec (&tile)[Lines][Vecs], const float* a, int64_t stride, int64_t depth, LoadB load_b) {
  for (int64_t k = 0; k < depth; ++k)
    UNROLL for (int v = 0; v < Vecs; ++v) {
      Vec b = load_b(k, v);
      UNROLL for (int line = 0; line < Lines; ++line) tile[line][v] += a[line * stride + k] * b;
    }
}

// Calls f with min(n, Max) as a compile-time constant. `n` is at least 1.
template <int Max, class F> INLINE void with_constant(int64_t n, F f) {
  if constexpr (Max > 1) {
    if (n < Max) return with_constant<Max - 1>(n, f);
  }
  f(std::integral_constant<int, Max>{});
}

// 16-bit arrays arrive as uint16, so that XLA never widens them. A code from ops/dtypes.py says what they hold.
enum TypeCode : int32_t { kFloat32, kFloat16, kBFloat16, kInt8 };

// Calls f with a value of the floating-point type that the code names.
template <class F> void with_type(int32_t type, F f) {
  if (type == kFloat32) {
    f(float{});
  } else if (type == kFloat16) {
    f(Half{});
  } else {
    f(BFloat{});
  }
}

}  // namespace
