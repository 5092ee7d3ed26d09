// Makes the pixels that a View describes.
#pragma once

#include "core/view.h"

namespace vispipe {

// `target` is packed RGB of the view's whole size, and the view's parent has been applied.
// For a view that makes grey and has no border, it may also have one byte for each pixel.
// Throws std::invalid_argument if the view does not fit the images.
void resample(const Image& source, const View& view, const Image& target);

}  // namespace vispipe
