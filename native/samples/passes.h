// Turns the views of samples as they are stored into passes, which either back end then runs.
#pragma once

#include <functional>

#include "samples/filter_table.h"

namespace vispipe::samples {

inline i64 size_of(i64 type) { return type == OF_U8 ? 1 : type <= OF_I16 ? 2 : 4; }

// Rows x columns x bands in the memory of the host or a GPU.
struct Raster {
  Place place;
  i64 height, width, bands;
  SampleType type;
  i64 picks = 0;  // as in Pass
};

// The memory that a table row's views need: on the way, and for their resized images.
struct Needs {
  i64 scratch = 0, resized = 0;
};
Needs needs_of(const Row& row, bool is_on_gpu);

// Gives the bytes of the image that a record makes of a table row's samples.
i64 bytes_of(const Row& row, const ViewRecord& record);

// Where passes find their memory and their tables.
struct Memory {
  std::function<i64(i64 bytes)> scratch, resized;
  // Gives the addresses of a table's reaches and weights, which must outlast the passes.
  std::function<std::pair<i64, i64>(const std::shared_ptr<const FilterTable>&)> locate;
  bool is_on_gpu = false;
  bool interleaves = false;  // whether resized images have their bands last, and not in planes
};

// Adds the passes of the chain of records that starts at `record`, and gives its resized image.
// Throws std::invalid_argument if a record does not fit its input.
Raster add_passes(const Row& row, Raster source, const ViewRecord* record, const Memory& memory,
                  std::vector<Pass>& passes);

}  // namespace vispipe::samples
