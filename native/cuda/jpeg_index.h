// Indexes progressive JPEGs on the host's threads, in place of the kernels that would.
//
// A file's index has a part for each scan but the DC refinements, in the file's order. A part is
// the scan's status, and then its blocks' positions or DC values as the kernels keep them.
#pragma once

#include "cuda/gpu.h"
#include "formats/jpeg.h"

namespace vispipe::gpu {

constexpr i64 INDEX_STATUS_BYTES = 16;

// Gives the size of a scan's part, which is zero if it has none.
i64 index_bytes(const jpeg::Header& scan);

// The times are predicted nanoseconds.
struct IndexCosts {
  i64 core_time;     // of all the scans, on one of the host's cores
  i64 longest_time;  // of the longest scan there, which no number of cores shortens
  i64 gpu_time;
  i64 bytes;
};

IndexCosts index_costs(const Row& row);

// Writes the rows' indexes end to end. They must take just `size` bytes.
void index_files(const Rows& rows, u8* target, i64 size, i64 threads);

}  // namespace vispipe::gpu
