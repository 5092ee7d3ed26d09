// The orientation that a file's metadata asks for, and what it does to the pixels.
#pragma once

#include "bytes.h"
#include "table.h"

namespace vispipe {

constexpr auto EXIF = "Exif\0\0"sv;

// Gives the orientation, 1 to 8. As in Pillow, XMP counts when EXIF is silent.
i64 orientation(std::string_view exif, std::string_view xmp);

// How the stored axes of a row's image run in the upright one.
struct Turn {
  const bool swaps, flips_y, flips_x;
  const i64 height, width;  // as it is stored

  explicit Turn(const Row& row)
      : swaps(row.turn > 4),
        flips_y(row.turn == 3 || row.turn == 4 || row.turn == 6 || row.turn == 7),
        flips_x(row.turn == 2 || row.turn == 3 || row.turn == 7 || row.turn == 8),
        height(swaps ? row.width : row.height),
        width(swaps ? row.height : row.width) {}

  Place upright(Place place) const {
    auto& [down, right, channel] = place.strides;
    if (flips_y) place.address += (height - 1) * down, down = -down;
    if (flips_x) place.address += (width - 1) * right, right = -right;
    if (swaps) std::swap(down, right);
    return place;
  }
};

// Gives a row its orientation, and the upright size of an image that is stored at this size.
inline void set_size(Row& row, i64 height, i64 width, i64 turn) {
  row.turn = turn, row.height = turn > 4 ? width : height, row.width = turn > 4 ? height : width;
}

}  // namespace vispipe
