// Follows view records on the CPU: from an image to its resized images.
#pragma once

#include <vector>

#include "core/table.h"

namespace vispipe {

// Packed RGB, with the memory that it lies in.
struct ResizedImage {
  Image image;
  std::unique_ptr<u8[]> memory;
};

// Gives the resized images that some views make of an image, on up to so many threads.
std::vector<ResizedImage> resized_images_of(const Image& source, const Views& views, i64 threads);

}  // namespace vispipe
