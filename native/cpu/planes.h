// Turns YUV planes into RGB on the CPU.
#pragma once

#include "core/view.h"

namespace vispipe::planes {

#define DEVICE inline
#include "video/planes.cuh"
#undef DEVICE

// Gives a frame's pixels, at four bytes each, in new memory.
Image to_rgb(const Frame& frame, std::unique_ptr<u8[]>& memory);

}  // namespace vispipe::planes
