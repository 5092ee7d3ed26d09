// The number types, and images in memory. Nothing in native/ but the bindings knows of Python.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <memory>

namespace vispipe {

using u8 = std::uint8_t;
using u16 = std::uint16_t;
using i16 = std::int16_t;
using u32 = std::uint32_t;
using i32 = std::int32_t;
using u64 = std::uint64_t;
using i64 = std::int64_t;
using f32 = float;
using f64 = double;

template <class T> T least(T a, T b) { return a < b ? a : b; }
template <class T> T most(T a, T b) { return a > b ? a : b; }

// Gives whether `count` elements from `start` are at least one, and all lie before `end`.
inline bool is_within(i64 start, i64 count, i64 end) {
  return start >= 0 && count > 0 && count <= end && start <= end - count;
}

// Reads from an address of any alignment.
template <class T> T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// Rows x columns x 3 elements that someone else owns. Steps are in bytes, and of any sign.
// Inner loops take it by value, since a store of a byte could change it through a reference.
struct Image {
  u8* data;
  i64 height, width;
  i64 row_step, column_step, channel_step;

  u8* at(i64 row, i64 column) const { return data + row * row_step + column * column_step; }

  Image part(i64 top, i64 left, i64 rows, i64 columns) const {
    return {at(top, left), rows, columns, row_step, column_step, channel_step};
  }

  Image transposed() const { return {data, width, height, column_step, row_step, channel_step}; }

  // Whether memory runs down the columns, as in a photograph that is stored on its side.
  bool is_turned() const { return std::abs(row_step) < std::abs(column_step); }

  // Whether a row is one run of bytes: RGB, RGBX or grey, forwards or backwards.
  bool is_dense() const { return std::abs(column_step) <= 4 && std::abs(channel_step) <= 1; }

  // Where the bytes of a row's first `columns` pixels begin, counted from its first element.
  i64 lowest(i64 columns) const {
    return least<i64>((columns - 1) * column_step, 0) + least<i64>(2 * channel_step, 0);
  }

  u8* row_begin(i64 row) const { return at(row, 0) + lowest(width); }

  // The fourth byte of the last RGBX pixel does not count, since the array may end before it.
  i64 row_bytes() const {
    return (width - 1) * std::abs(column_step) + 2 * std::abs(channel_step) + 1;
  }
};

// Memory for one dense image after another.
class Canvas {
 public:
  // Makes an image with the pixel layout of `model` if that is dense, and else RGB. Each row has
  // `slack` spare bytes before and after it. The canvas's earlier image is lost.
  Image make(i64 height, i64 width, const Image* model = nullptr, i64 slack = 0);

 private:
  std::unique_ptr<u8[]> memory_;
  i64 capacity_ = 0;
};

// Calls visit(source part, target part) on parts of one row each, in an order that suits the cache.
// Where the target is turned, both are transposed.
template <class Visit> void each_line(Image source, Image target, Visit visit) {
  if (target.is_turned()) source = source.transposed(), target = target.transposed();
  const i64 strip = source.is_turned() ? 128 : source.width;
  for (i64 left = 0; left < source.width; left += strip) {
    const i64 count = least(strip, source.width - left);
    for (i64 row = 0; row < source.height; row++) {
      visit(source.part(row, left, 1, count), target.part(row, left, 1, count));
    }
  }
}

// Copies 8-bit pixels. It may overwrite the fourth bytes of an RGBX target.
void copy(const Image& source, const Image& target);

}  // namespace vispipe
