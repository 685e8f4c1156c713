// Vectors, and the one register tile, `accumulate`: everything that differs between instruction sets.

#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <type_traits>

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

// A tile is kTileRows x kTileVecs accumulators: as many as the register file holds.
#if defined(__AVX512F__)
#include <immintrin.h>
constexpr int kLanes = 16, kTileRows = 6;
#define WIDEN_BYTES(p) _mm512_cvtepi8_epi32(load<__m128i>(p))
#define WIDEN_HALVES(p) _mm512_cvtph_ps(load<__m256i>(p))
#define NARROW_HALF(x) _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT)
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#include <immintrin.h>
constexpr int kLanes = 8, kTileRows = 3;
#define WIDEN_BYTES(p) _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(p)))
#define WIDEN_HALVES(p) _mm256_cvtph_ps(load<__m128i>(p))
#define NARROW_HALF(x) _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT)
#elif defined(__aarch64__)
#include <arm_neon.h>
constexpr int kLanes = 4, kTileRows = 5;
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

constexpr int kTileVecs = 4, kPanel = kTileVecs * kLanes;
typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Shorts __attribute__((vector_size(2 * kLanes)));
struct Half { uint16_t bits; };
struct BFloat { uint16_t bits; };

template <class T> INLINE T load(const void* p) { T v; std::memcpy(&v, p, sizeof v); return v; }
template <class T, class S> INLINE T cast(S s) { return load<T>(&s); }
INLINE void store(float* p, Vec v) { std::memcpy(p, &v, sizeof v); }
INLINE Vec splat(float x) { return x - Vec{}; }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

INLINE Vec widen(const float* p) { return load<Vec>(p); }
INLINE Vec widen(const Half* p) { return (Vec)WIDEN_HALVES(p); }
INLINE Vec widen(const BFloat* p) { return (Vec)(__builtin_convertvector(load<Shorts>(p), Words) << 16); }
INLINE Vec widen(const int8_t* p) { return __builtin_convertvector((Ints)WIDEN_BYTES(p), Vec); }
INLINE void narrow(float x, float* p) { *p = x; }
INLINE void narrow(float x, Half* p) { p->bits = NARROW_HALF(x); }
INLINE void narrow(float x, BFloat* p) {
  uint32_t bits = cast<uint32_t>(x);
  p->bits = x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// e^x for x < 88, to 2 ulp. Exactly 0 below -87, and NaN stays NaN.
INLINE Vec exponential(Vec x) {
  Vec shifted = x * 1.44269504f + 12582912.f;  // 1.5 * 2^23 leaves the nearest integer in the low bits
  Vec n = shifted - 12582912.f, r = x - n * 0.693359375f + n * 2.12194440e-4f, sum = splat(1.f / 5040);
  UNROLL for (float c : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, .5f, 1.f, 1.f}) sum = sum * r + c;
  return x < -87.f ? Vec{} : sum * (Vec)(((Words)shifted + 127) << 23);
}

INLINE Vec hyperbolic_tangent(Vec x) { return 1.f - 2.f / (exponential(x > 40.f ? splat(80.f) : x + x) + 1.f); }

template <class Op> INLINE float reduce(Vec v, Op op) {
  float lanes[kLanes];
  store(lanes, v);
  UNROLL for (int half = kLanes / 2; half; half /= 2)
    UNROLL for (int i = 0; i < half; ++i) lanes[i] = op(lanes[i], lanes[i + half]);
  return lanes[0];
}

// acc[r][v] += sum over k of a[r][k] * b(k, v)
template <int R, int V, class B>
INLINE void accumulate(Vec (&acc)[R][V], const float* a, int64_t stride, int64_t depth, B b) {
  for (int64_t k = 0; k < depth; ++k)
    UNROLL for (int v = 0; v < V; ++v) {
      Vec column = b(k, v);
      UNROLL for (int r = 0; r < R; ++r) acc[r][v] += a[r * stride + k] * column;
    }
}

// Calls f with `n`, from 1 to Max, as a compile-time constant.
template <int Max, class F> INLINE void with_constant(int64_t n, F f) {
  if constexpr (Max > 1) if (n < Max) return with_constant<Max - 1>(n, f);
  f(std::integral_constant<int, Max>{});
}

// 16-bit arrays arrive as uint16, so that XLA never widens them; `type` says what they hold.
template <class F> void with_type(int32_t type, F f) { type == 0 ? f(float{}) : type == 1 ? f(Half{}) : f(BFloat{}); }

}  // namespace
