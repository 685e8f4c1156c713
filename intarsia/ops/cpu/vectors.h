// Vectors, and all that differs between instruction sets.
//
// The build forbids the compiler to fuse a product with a sum, since it might do so in one tile and not in another.
// `multiply_add` says where that is wanted.

#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <vector>

#define INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))  // for a lambda
#define NOINLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 16")

// A vector has kLanes floats. A tile is kTileLines x kTileVecs vectors, as many as the register file can hold.
// A line of a tile is one token in a matmul, and one query in attention.
#if defined(__AVX512F__) && defined(__AVX512BW__)
#include <immintrin.h>
constexpr int kLanes = 16;
constexpr int kTileLines = 6;
constexpr int kTileVecs = 4;
#define X86(name, ...) _mm512_##name(__VA_ARGS__)
#define WIDEN_BYTES(p) _mm512_cvtepi8_epi16(load<__m256i>(p))
#define WIDEN_FEW_BYTES(p) _mm256_cvtepi8_epi16(load<__m128i>(p))
#define TO_WORDS(shorts) _mm512_cvtepu16_epi32((__m256i)(shorts))
#define WIDEN_HALVES(p) _mm512_cvtph_ps(load<__m256i>(p))
using Register = __m512i;
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#include <immintrin.h>
constexpr int kLanes = 8;
constexpr int kTileLines = 6;
constexpr int kTileVecs = 2;
#define X86(name, ...) _mm256_##name(__VA_ARGS__)
#define WIDEN_BYTES(p) _mm256_cvtepi8_epi16(load<__m128i>(p))
#define WIDEN_FEW_BYTES(p) _mm_cvtepi8_epi16(_mm_loadu_si64(p))
#define TO_WORDS(shorts) _mm256_cvtepu16_epi32((__m128i)(shorts))
#define WIDEN_HALVES(p) _mm256_cvtph_ps(load<__m128i>(p))
using Register = __m256i;
#elif defined(__aarch64__)
#include <arm_neon.h>
constexpr int kLanes = 4;
constexpr int kTileLines = 5;
constexpr int kTileVecs = 4;
#define WIDEN_BYTES(p) vmovl_s8(load<int8x8_t>(p))
#define WIDEN_FEW_BYTES(p) vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(p))))
#define TO_WORDS(shorts) vmovl_u16((uint16x4_t)(shorts))
#define WIDEN_HALVES(p) vcvt_f32_f16(load<float16x4_t>(p))
#else
#error "the cpu back end needs AVX2, AVX-512 or NEON"
#endif

namespace {

constexpr int kVecBytes = 4 * kLanes;
constexpr int kTileWidth = kTileVecs * kLanes;
constexpr int kCacheLineBytes = 64;

typedef float Vec __attribute__((vector_size(kVecBytes)));
typedef int32_t Ints __attribute__((vector_size(kVecBytes)));
typedef uint32_t Words __attribute__((vector_size(kVecBytes)));
typedef uint8_t Bytes __attribute__((vector_size(kVecBytes)));
typedef uint16_t Pairs __attribute__((vector_size(kVecBytes)));
typedef uint16_t Shorts __attribute__((vector_size(kVecBytes / 2)));
typedef uint8_t FewBytes __attribute__((vector_size(kLanes)));
struct Half { uint16_t bits; };
struct BFloat { uint16_t bits; };
struct Fp8 { uint8_t bits; };         // E4M3
struct PowerOfTwo { uint8_t bits; };  // E8M0

template <class T> INLINE T load(const void* p) {
  T value;
  std::memcpy(&value, p, sizeof value);
  return value;
}

template <class T> INLINE void store(void* p, T value) { std::memcpy(p, &value, sizeof value); }
template <class T, class S> INLINE T cast(S source) { return load<T>(&source); }
INLINE Vec splat(float x) { return x - Vec{}; }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
INLINE void prefetch_to_l2(const void* p) { __builtin_prefetch(p, /*for_write=*/0, /*locality=*/2); }

// For the end of an array, of which `left` elements remain. Lanes past it are zeros, or are not stored.
INLINE Vec load_up_to(const float* p, int64_t left) {
  if (left >= kLanes) return load<Vec>(p);
  float lanes[kLanes] = {};
  if (left > 0) std::memcpy(lanes, p, left * sizeof(float));
  return load<Vec>(lanes);
}

INLINE void store_up_to(float* p, int64_t left, Vec v) {
  if (left >= kLanes) return store(p, v);
  float lanes[kLanes];
  store(lanes, v);
  if (left > 0) std::memcpy(p, lanes, left * sizeof(float));
}

// `look_up` and the two `interleave`s work within each run of 16 bytes.
#ifdef X86
INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return X86(fmadd_ps, a, b, c); }
INLINE Vec larger(Vec a, Vec b) { return X86(max_ps, a, b); }  // NaN if b is
INLINE Shorts to_halves(Vec v) { return (Shorts)X86(cvtps_ph, v, _MM_FROUND_TO_NEAREST_INT); }
INLINE Ints to_nearest(Vec v) { return (Ints)X86(cvtps_epi32, v); }
INLINE Bytes look_up(Bytes table, Bytes index) { return (Bytes)X86(shuffle_epi8, (Register)table, (Register)index); }
INLINE Words interleave_first(Bytes a, Bytes b) { return (Words)X86(unpacklo_epi8, (Register)a, (Register)b); }
INLINE Words interleave_last(Bytes a, Bytes b) { return (Words)X86(unpackhi_epi8, (Register)a, (Register)b); }
INLINE void pause_briefly() { _mm_pause(); }
constexpr uint64_t kFlushesSubnormalInputs = 1 << 6;
INLINE uint64_t float_mode() { return _mm_getcsr(); }
INLINE void set_float_mode(uint64_t mode) { _mm_setcsr(mode); }
#else
INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
INLINE Vec larger(Vec a, Vec b) { return vmaxq_f32(a, b); }
INLINE Shorts to_halves(Vec v) { return (Shorts)vcvt_f16_f32(v); }
INLINE Ints to_nearest(Vec v) { return (Ints)vcvtnq_s32_f32(v); }
INLINE Bytes look_up(Bytes table, Bytes index) { return vqtbl1q_u8(table, index); }
INLINE Words interleave_first(Bytes a, Bytes b) { return (Words)vzip1q_u8(a, b); }
INLINE Words interleave_last(Bytes a, Bytes b) { return (Words)vzip2q_u8(a, b); }
INLINE void pause_briefly() { asm volatile("isb"); }
constexpr uint64_t kFlushesSubnormalInputs = 1 << 24;
INLINE void set_float_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
INLINE uint64_t float_mode() {
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
#endif

// A table of 16 bytes, as `look_up` takes it.
INLINE Bytes in_every_run(const uint8_t* table) {
  uint8_t runs[kVecBytes];
  UNROLL for (int at = 0; at < kVecBytes; at += 16) std::memcpy(runs + at, table, 16);
  return load<Bytes>(runs);
}

// A constant table is repeated at compile time, since GCC would otherwise build it anew for each use.
using Table = std::array<uint8_t, kVecBytes>;
constexpr Table repeated_in_runs(std::array<uint8_t, 16> entries) {
  Table table = {};
  for (int at = 0; at < kVecBytes; ++at) table[at] = entries[at % 16];
  return table;
}

INLINE Bytes look_up(const Table& table, Bytes index) { return look_up(load<Bytes>(table.data()), index); }

// Dot products of the two halves of each word. On AMD they do twice the work of a float multiply-add in the same time.
#ifdef __AVX512BF16__
constexpr bool kHasBFloatDots = true;
INLINE Vec add_bfloat_dots(Vec sum, Words a, Words b) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }
INLINE Words to_bfloat_pairs(Vec first, Vec last) { return (Words)_mm512_cvtne2ps_pbh(last, first); }
#else
constexpr bool kHasBFloatDots = false;
Vec add_bfloat_dots(Vec, Words, Words);  // never called
Words to_bfloat_pairs(Vec, Vec);
#endif

#ifdef X86
constexpr bool kHasIntegerDots = true;
INLINE Words add_integer_dots(Words sum, Words a, Words b) {
#ifdef __AVX512VNNI__
  return (Words)X86(dpwssd_epi32, (Register)sum, (Register)a, (Register)b);
#else
  return sum + (Words)X86(madd_epi16, (Register)a, (Register)b);
#endif
}
#else
constexpr bool kHasIntegerDots = false;
Words add_integer_dots(Words, Words, Words);  // never called
#endif

// Dot products of the four bytes of each word. x86 takes the weights as unsigned, so they are stored with an offset.
#if defined(__AVX512VNNI__) || (defined(__AVXVNNI__) && !defined(__AVX512BW__))
constexpr bool kHasByteDots = true;
constexpr uint32_t kByteOffset = 128;
INLINE Words add_byte_dots(Words sum, Words weights, Words inputs) {
  return (Words)X86(dpbusd_epi32, (Register)sum, (Register)weights, (Register)inputs);
}
#elif defined(__ARM_FEATURE_DOTPROD)
constexpr bool kHasByteDots = true;
constexpr uint32_t kByteOffset = 0;
INLINE Words add_byte_dots(Words sum, Words weights, Words inputs) {
  return (Words)vdotq_s32((int32x4_t)sum, (int8x16_t)weights, (int8x16_t)inputs);
}
#else
constexpr bool kHasByteDots = false;
constexpr uint32_t kByteOffset = 0;
Words add_byte_dots(Words, Words, Words);  // never called
#endif

// Loads kLanes elements as floats.
INLINE Vec widen(const float* p) { return load<Vec>(p); }
INLINE Vec widen(const Half* p) { return (Vec)WIDEN_HALVES(p); }
INLINE Vec widen(const BFloat* p) { return (Vec)((Words)TO_WORDS(load<Shorts>(p)) << 16); }
INLINE Words widen_unsigned(const void* p) { return (Words)TO_WORDS((Shorts)WIDEN_FEW_BYTES(p) & 0xff); }
INLINE Vec widen(const uint8_t* p) { return __builtin_convertvector((Ints)widen_unsigned(p), Vec); }
INLINE Vec widen(const PowerOfTwo* p) { return (Vec)(widen_unsigned(p) << 23); }
INLINE Vec widen(const Fp8* p) {
  // With its sign at the top and the rest of it in these bits, an FP8 number is a half, 256 times too small.
  Shorts halves = (Shorts)WIDEN_FEW_BYTES(p) << 7 & 0xbf80;
  return (Vec)WIDEN_HALVES(&halves) * 256.f;
}

INLINE FewBytes low_bytes_of(Ints integers) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // GCC would move the lanes one by one.
  __m256i bytes = (__m256i)(integers & 0xff);
  __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(bytes), _mm256_extracti128_si256(bytes, 1));
  return cast<FewBytes>(_mm_packus_epi16(shorts, shorts));
#else
  return __builtin_convertvector(integers, FewBytes);
#endif
}

// Stores kLanes floats, each rounded to the nearest value of the element type. Ties go to the even one.
INLINE void narrow(Vec v, float* p) { store(p, v); }
INLINE void narrow(Vec v, Half* p) { store(p, to_halves(v)); }
INLINE void narrow(Vec v, BFloat* p) {
  constexpr uint32_t kQuietNan = 0x7fc0;
  Words is_odd = (Words)v >> 16 & 1;
  Words rounded = ((Words)v + 0x7fff + is_odd) >> 16;
  store(p, __builtin_convertvector(v != v ? Words{} + kQuietNan : rounded, Shorts));
}

// What is too large, or is NaN, becomes the largest finite value.
INLINE void narrow(Vec v, Fp8* p) {
  constexpr float kLargest = 448, kLeastNormal = 1.f / 64, kLeast = 1.f / 512;
  constexpr int kDroppedBits = 20, kBiasDifference = 120;
  Vec magnitude = (Vec)((Words)v & 0x7fffffff);
  Words bits = (Words)(magnitude < kLargest ? magnitude : splat(kLargest));
  Words is_odd = bits >> kDroppedBits & 1;
  Words normal = ((bits + (1 << kDroppedBits - 1) - 1 + is_odd) >> kDroppedBits) - (kBiasDifference << 3);
  Words rounded = magnitude < kLeastNormal ? (Words)to_nearest(magnitude / kLeast) : normal;
  store(p, __builtin_convertvector(rounded | ((Words)v >> 24 & 0x80), FewBytes));
}

constexpr float kLog2E = 1.44269504f;

// 2^x for x < 127. The result is exactly 0 from -127 down, and NaN stays NaN.
// With x = n + remainder for an integer n, it is 2^n times the Taylor series of 2^remainder.
// Its relative error is 2e-7 at degree 7, and 6e-5 at degree 4.
template <int Degree = 7> INLINE Vec power_of_two(Vec x) {
  constexpr float kSeries[] = {1.f,           .693147181f,    .240226507f,    .0555041087f,
                               .00961812911f, .00133335581f, .000154035304f, .0000152527338f};
  constexpr int kExponentBias = 127;
  constexpr int kMantissaBits = 23;
  constexpr float kRounder = 12582912.f + kExponentBias;  // adding 1.5 * 2^23 leaves an integer in the low bits

  x = larger(splat(-kExponentBias), x);
  Vec shifted = x + kRounder;
  Vec remainder = x - (shifted - kRounder);
  Vec series = splat(kSeries[Degree]);
  UNROLL for (int term = Degree - 1; term >= 0; --term) series = multiply_add(series, remainder, splat(kSeries[term]));
  return series * (Vec)((Words)shifted << kMantissaBits);
}

INLINE Vec logistic(Vec x) {
  Vec exponent = -larger(splat(-126.f), x * kLog2E);  // stays within the range of `power_of_two`
  return 1.f / (1.f + power_of_two(exponent));
}

INLINE Vec hyperbolic_tangent(Vec x) { return 2.f * logistic(x + x) - 1.f; }

// Joins the lanes pairwise, half with half.
template <class Op> INLINE float reduce(Vec v, Op op) {
  typedef float Quad __attribute__((vector_size(16)));
  Quad quads[kLanes / 4];
  store(quads, v);
  UNROLL for (int half = kLanes / 8; half; half /= 2)
    UNROLL for (int i = 0; i < half; ++i) quads[i] = op(quads[i], quads[i + half]);
  return op(op(quads[0][0], quads[0][2]), op(quads[0][1], quads[0][3]));
}

INLINE float sum_of(Vec v) { return reduce(v, [](auto a, auto b) { return a + b; }); }
INLINE float largest_of(Vec v) { return reduce(v, [](auto a, auto b) { return a > b ? a : b; }); }

// Calls f with min(n, Max) as a compile-time constant. `n` is at least 1.
template <int Max, class F> INLINE void with_constant(int64_t n, F f) {
  if constexpr (Max > 1) {
    if (n < Max) return with_constant<Max - 1>(n, f);
  }
  f(std::integral_constant<int, Max>{});
}

// Aligned memory that is kept from call to call. Each use declares one as `thread_local`.
class Scratch {
 public:
  template <class T> T* take(int64_t count) {
    size_t vectors = ceil_div(count * sizeof(T), kVecBytes);
    if (memory_.size() < vectors) memory_.resize(vectors);
    return reinterpret_cast<T*>(memory_.data());
  }

 private:
  struct alignas(kVecBytes) Aligned { char bytes[kVecBytes]; };
  std::vector<Aligned> memory_;
};

// 16-bit arrays arrive as integers, so that XLA never widens them. A code from ops/dtypes.py says what they hold.
enum TypeCode : int32_t { kFloat32, kFloat16, kBFloat16, kInt8, kFp8, kInt4, kFp4, kPowerOfTwo };

}  // namespace
