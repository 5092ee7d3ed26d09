// Joins the views of an image's crops into views of the image.
#pragma once

#include <vector>

#include "core/table.h"

namespace vispipe {

// Where a crop lies in its image, or else the address of the Warp that makes it.
struct Crop {
  i64 top, left, warp;
};

// Appends the views of `crop_row`, which were planned for the crop as an image by itself.
void add_views(const Row& image, const Row& crop_row, const Crop& crop,
               std::vector<ViewRecord>& views);

}  // namespace vispipe
