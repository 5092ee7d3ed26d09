// Fills a row of the table from an input, without touching a pixel. Files are untrusted.
#pragma once

#include <string_view>

#include "table.h"

namespace vispipe {

// Gives the orientation, 1 to 8. As in Pillow, XMP counts when EXIF is silent.
i64 orientation(std::string_view exif, std::string_view xmp);

// Gives a file's row. Only a JPEG with a frame that libjpeg takes gets its size.
Row probe_file(std::string_view file, bool is_oriented);

Row probe_pixels(const Image& pixels);

}  // namespace vispipe
