// Sixteen numbers of 16 bits, with what the operators of a vector type lack.
#pragma once

#include <immintrin.h>

#include "vp8/booleans.h"

namespace vispipe::vp8 {

using Lanes = i16 __attribute__((vector_size(32)));
using Unsigned = u16 __attribute__((vector_size(32)));

DEVICE Lanes each(i32 value) { return Lanes(_mm256_set1_epi16(i16(value))); }
DEVICE Lanes minimum(Lanes a, Lanes b) { return Lanes(_mm256_min_epi16(__m256i(a), __m256i(b))); }
DEVICE Lanes maximum(Lanes a, Lanes b) { return Lanes(_mm256_max_epi16(__m256i(a), __m256i(b))); }
DEVICE Lanes clamped(Lanes a, i32 low, i32 high) {
  return minimum(maximum(a, each(low)), each(high));
}
DEVICE Lanes magnitude(Lanes a) { return Lanes(_mm256_abs_epi16(__m256i(a))); }
DEVICE bool any(Lanes a) { return !_mm256_testz_si256(__m256i(a), __m256i(a)); }

// These two take their lanes as unsigned.
DEVICE Lanes upper_product(Lanes a, Lanes b) {
  return Lanes(_mm256_mulhi_epu16(__m256i(a), __m256i(b)));
}
DEVICE Lanes excess(Lanes a, Lanes b) { return Lanes(_mm256_subs_epu16(__m256i(a), __m256i(b))); }

DEVICE Lanes load_lanes(const void* from) {
  return Lanes(_mm256_loadu_si256(static_cast<const __m256i*>(from)));
}
DEVICE void store_lanes(void* to, Lanes a) {
  _mm256_storeu_si256(static_cast<__m256i*>(to), __m256i(a));
}

DEVICE Lanes widened(const u8* bytes) {
  return Lanes(_mm256_cvtepu8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes))));
}
// Each lane is clamped to 0..255.
DEVICE __m128i narrowed(Lanes a) {
  const __m256i both = __m256i(a);
  return _mm_packus_epi16(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1));
}
DEVICE void store_narrowed(u8* bytes, Lanes a) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(bytes), narrowed(a));
}

}  // namespace vispipe::vp8
