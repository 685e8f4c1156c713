// Gives an AVX2 build the dot products of newer processors, as plain loops, so that any x86 machine runs their kernels.

#include <immintrin.h>

#include <cmath>
#include <cstdint>

namespace emulated {

typedef float Floats __attribute__((vector_size(32)));
typedef int32_t Ints __attribute__((vector_size(32)));
typedef uint32_t Words __attribute__((vector_size(32)));

inline __m256i byte_dots(__m256i sums, __m256i unsigned_bytes, __m256i signed_bytes) {
  Words result = (Words)sums;
  for (int shift = 0; shift < 32; shift += 8)
    result += ((Words)unsigned_bytes >> shift & 255) * (Words)((Ints)((Words)signed_bytes << (24 - shift)) >> 24);
  return (__m256i)result;
}

// The processor takes a subnormal factor for zero.
inline Floats flushed(Words bits) { return (Floats)(bits & (Words)((bits & 0x7f800000) != 0)); }

inline Floats bfloat_dots(Floats sums, Words a, Words b) {
  sums = _mm256_fmadd_ps(flushed(a & 0xffff0000), flushed(b & 0xffff0000), sums);
  return _mm256_fmadd_ps(flushed(a << 16), flushed(b << 16), sums);
}

inline Words to_bfloats(Floats last, Floats first) {
  auto rounded = [](Floats x) {
    Words nearest = ((Words)x + 0x7fff + ((Words)x >> 16 & 1)) >> 16;
    return (__m256i)(x != x ? Words{} + 0x7fc0 : nearest);
  };
  return (Words)_mm256_permute4x64_epi64(_mm256_packus_epi32(rounded(first), rounded(last)), 0b11011000);
}

}  // namespace emulated

#define __AVXVNNI__ 1
#undef _mm256_dpbusd_epi32
#define _mm256_dpbusd_epi32 emulated::byte_dots

#define __AVX512BF16__ 1
#define __m512bh emulated::Words
#define _mm512_dpbf16_ps emulated::bfloat_dots
#define _mm512_cvtne2ps_pbh emulated::to_bfloats
