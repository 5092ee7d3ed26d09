// The resize in floats on the CPU.
#pragma once

#include <cmath>

#include "core/image.h"

namespace vispipe {

#define DEVICE inline
#include "resize/interpolation.cuh"
#undef DEVICE

struct Blur {
  const f32* weights;
  i64 rows, columns;
};

// `levels` has the value of each of 256 levels in three channels, and `target` is planes of f32.
// Throws std::invalid_argument if the view does not fit the images.
void interpolate(const Image& source, const FloatView& view, const f32* levels, const Blur& blur,
                 const Image& target);

}  // namespace vispipe
