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

inline const Script& script_of(const Row& row) {
  return *reinterpret_cast<const Script*>(row.details);
}

// Gives the one component of a scan of AC coefficients.
inline i64 component_of(const Header& scan) {
  return scan.parts[0].across ? 0 : scan.parts[1].across ? 1 : 2;
}

// Gives the nanoseconds that one of the host's cores takes to index a progressive scan.
i64 host_index_time(const Header& scan);
// Gives the greatest of those for a file's scans.
i64 longest_index_time(const Script& script);
// Gives the nanoseconds that the GPU takes to index a progressive file, alone or among others.
i64 gpu_index_time(const Script& script);

// Gives the file's kind. If the GPU can decode that, the row is filled and points to `script`.
Kind probe(Bytes file, Metadata counted, Row& row, Script& script);

}  // namespace vispipe::jpeg
