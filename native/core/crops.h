// Joins the views of an image's excerpts into views of the image.
#pragma once

#include <vector>

#include "core/table.h"

namespace vispipe {

// Where an excerpt lies in its image, or else the address of the Warp that makes it.
struct Excerpt {
  i64 top, left, warp;
};

// Appends the views of `own`, which were planned for the excerpt as an image by itself.
void add_views(const Row& image, const Row& own, const Excerpt& excerpt,
               std::vector<ViewRecord>& views);

}  // namespace vispipe
