// Turns 8-bit pixels into the output's values and layout.
#pragma once

#include "core/image.h"

namespace vispipe {

// `tables` holds 256 elements of `size` bytes (1, 2, 4 or 8) for each channel.
void look_up(const Image& pixels, const u8* tables, i64 size, const Image& target);

}  // namespace vispipe
