// Resizes with OpenCV's filters, which keep their sums wide between the axes.
#pragma once

#include "core/view.h"

namespace vispipe {

// `source` starts at the axes' origins, and `target` is the kept part alone, as packed RGB.
void resize_as_opencv(const Image& source, const View& view, const Image& target);

}  // namespace vispipe
