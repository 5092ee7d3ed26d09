// The number types, and images in memory. Nothing in native/ but the bindings knows of Python.
#pragma once

#include <cstdint>

namespace vispipe {

using u8 = std::uint8_t;
using i16 = std::int16_t;
using u16 = std::uint16_t;
using i32 = std::int32_t;
using u32 = std::uint32_t;
using i64 = std::int64_t;
using u64 = std::uint64_t;
using f32 = float;
using f64 = double;

// Rows x columns x 3 elements that someone else owns. Steps are in bytes, and of any sign.
struct Image {
  u8* data;
  i64 height, width;
  i64 row_step, column_step, channel_step;

  u8* at(i64 row, i64 column) const { return data + row * row_step + column * column_step; }

  Image part(i64 top, i64 left, i64 rows, i64 columns) const {
    return {at(top, left), rows, columns, row_step, column_step, channel_step};
  }

  Image transposed() const { return {data, width, height, column_step, row_step, channel_step}; }
};

}  // namespace vispipe
