// Affine and perspective warps on the CPU.
#pragma once

#include <cmath>

#include "core/image.h"

namespace vispipe {

#define DEVICE inline
#include "resize/warp.cuh"
#undef DEVICE

// Fills `target` with a warp of `source`. Both have 8-bit pixels and any strides.
// Throws std::invalid_argument if the record is not a warp's, or a side is empty or too long.
void warp(const Image& source, const Warp& record, const Image& target);

// Does the same by calling `warp_pixel` as a kernel does, so that tests can compare the two.
void warp_plainly(const Image& source, const Warp& record, const Image& target);

}  // namespace vispipe
