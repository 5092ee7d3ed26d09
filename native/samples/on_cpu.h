// Runs the passes over samples as they are stored on the CPU.
#pragma once

#include "samples/passes.h"

namespace vispipe::samples {

struct OwnedRaster {
  Raster raster;
  std::unique_ptr<u8[]> memory;
};

// Gives the resized image of each chain of views, in planes. `row` has the pixel formats.
std::vector<OwnedRaster> resized_on_cpu(const Row& row, const Raster& source, const Views& views,
                                        i64 threads);

}  // namespace vispipe::samples
