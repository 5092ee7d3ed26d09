// Reads a JPEG's headers. It accepts nothing that libjpeg would refuse or read another way.
#pragma once

#include <vector>

#include "core/bytes.h"
#include "core/table.h"
#include "formats/orientation.h"

namespace vispipe::jpeg {

#include "jpeg/records.cuh"

// What a file's headers say, but for its size.
struct Script {
  struct Sampling {
    i32 across, down;
    u32 quantisers;  // their place in the file
  } components[3];   // a grey file's other two have no blocks
  i32 most_across, most_down;
  bool is_rgb;
  std::vector<Header> scans;
};

// Gives the file's kind. If the GPU can decode that, the row is filled and points to `script`.
Kind probe(Bytes file, Metadata counted, Row& row, Script& script);

}  // namespace vispipe::jpeg
