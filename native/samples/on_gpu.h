// Writes the records with which kernels/samples/ resizes a batch.
#pragma once

#include <unordered_map>

#include "cuda/gpu.h"
#include "samples/passes.h"

namespace vispipe::samples {

// The n-th passes of all views take one launch, or two if only some of them are fused.
struct Launch {
  Passes argument;
  bool is_fused;
  i64 blocks;
};

// The tables that earlier batches have left on the GPU: their addresses, by their numbers.
struct ResidentTables {
  std::unordered_map<i64, i64> addresses;
};

// The images are at `places`, and `targets` get the places of their resized images. Those lie in
// one block that `take` gives, and all else in the scratch memory. A table that is not yet
// `resident` goes where `reserve_table` says.
std::vector<Launch> pack(const gpu::Rows& rows, const Place* places, i64 scratch, bool interleaves,
                         const std::vector<Place*>& targets, const gpu::Reserve& reserve,
                         const std::function<i64(i64)>& take, ResidentTables& resident,
                         const gpu::Reserve& reserve_table);

}  // namespace vispipe::samples
