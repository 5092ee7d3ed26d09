// Follows view records on the CPU: from an image to its resized images.
#pragma once

#include <functional>
#include <vector>

#include "core/table.h"

namespace vispipe {

// Packed RGB, with the memory that it lies in.
struct ResizedImage {
  Image image;
  std::unique_ptr<u8[]> memory;
};

// Gives what one record makes of its input, on this thread.
ResizedImage resampled(const Image& input, const ViewRecord& record);
using Step = std::function<ResizedImage(const Image&, const ViewRecord&)>;

// Gives the resized images that some views make of an image, on up to so many threads.
// What neighbouring views have in common, such as the resize before tiles, is made once.
std::vector<ResizedImage> resized_images_of(const Image& source, const Views& views, i64 threads,
                                            const Step& step = resampled);

}  // namespace vispipe
