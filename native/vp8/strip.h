// The samples of one row of macroblocks, and the three steps that make and read them.
#pragma once

#include <vector>

#include "vp8/macroblocks.h"

namespace vispipe::vp8 {

using Lanes = i16 __attribute__((vector_size(32)));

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

// Luma has 16 rows. Chroma has 8, in which U and V alternate. So a macroblock is 16 bytes wide in
// both. The last 8 rows of the strip above come first, and each side has a margin.
template <i32 ROWS> class Plane {
 public:
  static constexpr i32 CHANNELS = 16 / ROWS;
  const i64 pitch;

  // An odd number of cache lines keeps the rows from competing for one set of the cache.
  explicit Plane(i64 columns)
      : pitch(aligned(16 * columns, 128) + 2 * MARGIN), bytes_((8 + ROWS) * pitch, ABOVE_PICTURE) {}

  u8* at(i64 y, i64 column = 0) { return bytes_.data() + (8 + y) * pitch + MARGIN + 16 * column; }

  // Makes way for the next strip, and keeps so many rows of this one.
  void advance(i64 kept) { copy_rows(*this, ROWS - kept, -kept, kept); }

  void copy_rows(Plane& from, i64 first, i64 to, i64 count) {
    std::memcpy(at(to) - MARGIN, from.at(first) - MARGIN, count * pitch);
  }

 private:
  static constexpr i64 MARGIN = 32;
  std::vector<u8> bytes_;
};

struct Strip {
  const i64 columns;  // of macroblocks
  Plane<16> luma{columns};
  Plane<8> chroma{columns};
};

// Draws a row of macroblocks, and says which of them have inner edges for the loop filter. Gives
// whether the result is sure to be libwebp's.
AVX2 bool predict_row(const Header& header, const Modes* modes, const Levels* levels, bool has_top,
                      Strip& strip, u8* has_inner_edges);

// Smooths the edges of its blocks, which also changes the last three rows of the strip above.
AVX2 void filter_row(const Header& header, const Modes* modes, const u8* has_inner_edges,
                     bool has_top, Strip& strip);

// Upsamples the chroma and converts to RGB, a row of pixels at a time.
class Colours {
 public:
  explicit Colours(i64 width);

  // `near` and `far` are the two closest rows of chroma.
  AVX2 void convert(const u8* luma, const u8* near, const u8* far, u8* rgb);

 private:
  const i64 width_, pitch_;
  std::vector<i16> chroma_;   // a row of U and one of V, with a margin
  std::vector<u8> channels_;  // a row each of R, G and B
};

}  // namespace vispipe::vp8
