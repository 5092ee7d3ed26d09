// What the decoder's steps pass on. The format's headers, modes and tables are the GPU's code.
#pragma once

#include "vp8/booleans.h"

namespace vispipe::vp8 {

using i8 = std::int8_t;
using std::abs;
using std::clamp;

#define __device__
#define __constant__
#include "webp/records.cuh"
#include "webp/tables.cuh"
#include "webp/blocks.cuh"
#include "webp/fields.cuh"
#include "webp/modes.cuh"
#include "webp/transforms.cuh"

// A macroblock's quantised coefficients, by their place in a block and then by the block's lane.
// So one vector operation transforms all the blocks. The top bit of each is its sign.
struct alignas(32) Levels {
  u16 luma[16][16], chroma[16][16];
  u16 y2[16];
  bool has_luma, has_chroma, has_y2;  // whether any of those blocks has tokens
};

// Gives the lane of the block in a row and a column of blocks. Unpacking the lanes then gives rows
// of pixels. For chroma, the columns are U and V of the left blocks, and then those of the right.
constexpr i32 lane_of(i32 row, i32 column) { return column / 2 * 8 + row * 2 + column % 2; }

}  // namespace vispipe::vp8
