// The samples of one row of macroblocks, and the three steps that make and read them.
#pragma once

#include <vector>

#include "vp8/lanes.h"
#include "vp8/macroblocks.h"

namespace vispipe::vp8 {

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
