// Follows view records on the CPU: from an image to its sheets.
#pragma once

#include <vector>

#include "core/table.h"

namespace vispipe {

// Packed RGB, with the memory that it lies in.
struct Sheet {
  Image image;
  std::unique_ptr<u8[]> memory;
};

// Gives the sheets that some views make of an image, on up to so many threads.
std::vector<Sheet> sheets_of(const Image& source, const Views& views, i64 threads);

}  // namespace vispipe
