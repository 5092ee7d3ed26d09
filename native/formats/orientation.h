// The orientation that a file's metadata asks for, and what it does to the pixels.
#pragma once

#include "core/bytes.h"
#include "core/table.h"

namespace vispipe {

constexpr auto EXIF = "Exif\0\0"sv;

// Gives the orientation, 1 to 8. As in Pillow, XMP counts when EXIF is silent.
i64 orientation(std::string_view exif, std::string_view xmp);

// Which of a file's metadata may turn it, as in vispipe/inputs/orientation.py.
enum class Metadata { NONE, EXIF_AND_XMP, EXIF, TORCHVISION };

// Gives the orientation by which torchvision turns a JPEG or a PNG, and 1 for any other file.
i64 torchvision_orientation(Bytes file);

// Gives the orientation that counts, of a file that has this EXIF and this XMP.
i64 orientation(Metadata counted, Bytes file, std::string_view exif, std::string_view xmp);

struct Rectangle {
  i64 top, bottom, left, right;
};

// How the stored axes of an image run in the upright one. They are flipped first, then swapped.
struct Turn {
  const bool swaps, flips_y, flips_x;
  const i64 height, width;  // as it is stored

  explicit Turn(const Row& row)
      : swaps(row.turn > 4),
        flips_y(row.turn == 3 || row.turn == 4 || row.turn == 6 || row.turn == 7),
        flips_x(row.turn == 2 || row.turn == 3 || row.turn == 7 || row.turn == 8),
        height(swaps ? row.width : row.height),
        width(swaps ? row.height : row.width) {}

  // The turn with which a view reads an input of this size.
  Turn(const ViewRecord& view, i64 height, i64 width)
      : swaps(view.turn & 4), flips_y(view.turn & 1), flips_x(view.turn & 2),
        height(height), width(width) {}

  Place upright(Place place) const {
    auto& [down, right, channel] = place.strides;
    if (flips_y) place.address += (height - 1) * down, down = -down;
    if (flips_x) place.address += (width - 1) * right, right = -right;
    if (swaps) std::swap(down, right);
    return place;
  }

  Image upright(const Image& image) const {
    const auto [address, steps] = upright(Place{
        reinterpret_cast<i64>(image.data), {image.row_step, image.column_step, image.channel_step}});
    return {reinterpret_cast<u8*>(address), swaps ? width : height, swaps ? height : width,
            steps[0], steps[1], steps[2]};
  }

  Rectangle upright(const Rectangle& stored) const { return swapped(flipped(stored)); }
  Rectangle stored(const Rectangle& upright) const { return flipped(swapped(upright)); }

 private:
  Rectangle swapped(const Rectangle& r) const {
    return swaps ? Rectangle{r.left, r.right, r.top, r.bottom} : r;
  }
  Rectangle flipped(Rectangle r) const {
    if (flips_y) r = {height - r.bottom, height - r.top, r.left, r.right};
    if (flips_x) r = {r.top, r.bottom, width - r.right, width - r.left};
    return r;
  }
};

// Gives a row its orientation, and the upright size of an image that is stored at this size.
inline void set_size(Row& row, i64 height, i64 width, i64 turn) {
  row.turn = turn, row.height = turn > 4 ? width : height, row.width = turn > 4 ? height : width;
}

}  // namespace vispipe
