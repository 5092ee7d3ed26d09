// Shares the resize of one large image among threads.
#pragma once

#include "cpu/resized.h"

namespace vispipe {

// Gives what `resized_images_of` gives. Each thread makes a band of each resized image's rows.
std::vector<ResizedImage> resized_in_bands(const Image& source, const Views& views, i64 threads);

}  // namespace vispipe
