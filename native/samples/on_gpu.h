// Writes the records with which kernels/samples/pass.cu resizes a batch.
#pragma once

#include "cuda/gpu.h"
#include "samples/passes.h"

namespace vispipe::samples {

// The n-th passes of all views take one launch, or two if only some of them are fused.
struct Launch {
  Passes argument;
  bool is_fused;
  i64 blocks;
};

// The images are at `places`, and `targets` get the places of their resized images. Those lie in
// one block that `take` gives, and all else in the scratch memory.
std::vector<Launch> pack(const gpu::Rows& rows, const Place* places, i64 scratch, bool interleaves,
                         const std::vector<Place*>& targets, const gpu::Reserve& reserve,
                         const std::function<i64(i64)>& take);

}  // namespace vispipe::samples
