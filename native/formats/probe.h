// Fills a row of the table from an input, without touching a pixel. Files are untrusted.
#pragma once

#include <variant>

#include "formats/jpeg.h"
#include "formats/png.h"
#include "formats/webp.h"

namespace vispipe {

using Details = std::variant<std::monostate, jpeg::Script, png::File, webp::KeyFrame>;

// Gives a file's row. If a decoder of ours may take it, that has a size and points to `details`.
Row probe_file(Bytes file, Metadata counted, png::Background background, Details& details);

Row probe_pixels(const Image& pixels);

}  // namespace vispipe
