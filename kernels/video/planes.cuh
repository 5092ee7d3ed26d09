// The arithmetic that turns YUV into RGB, for the GPU and the CPU alike: that of swscale on x86,
// and OpenCV's. Whoever includes this declares the basics of common/prelude.cuh first.
#pragma once

struct Plane {
  i64 address, row_step, column_step;  // in bytes
};

// The numbers of one matrix and range. All but `black` have 13 fractional bits.
struct Matrix {
  i64 black, luma, red_v, green_u, green_v, blue_u;
};

// vispipe/inputs/planes.py writes this, in this order of fields.
struct Frame {
  i64 height, width;
  i64 extra_bits;  // if there are any, a sample takes two bytes
  Plane y, u, v;
  Matrix matrix;
  i64 chroma_rows;  // the rows that share their chroma: 2 in 4:2:0, and 1 in 4:2:2
  i64 is_opencv;    // if so, `matrix` does not count
};

// What a pair of chroma samples adds to the luma of its pixels.
struct Tint {
  i32 red, green, blue;
};

// Gives a sample in 8 bits. A deeper one is rounded to the nearest, with halves upwards.
DEVICE i32 sample(const Plane& plane, i32 extra_bits, i64 row, i64 column) {
  const i64 address = plane.address + row * plane.row_step + column * plane.column_step;
  if (!extra_bits) return *reinterpret_cast<const u8*>(address);
  const i32 deep = *reinterpret_cast<const u16*>(address);
  return least((deep + (1 << (extra_bits - 1))) >> extra_bits, 255);
}

// Gives (a * b) >> 13, written as the high half of a 16-bit product so that it vectorises as one.
DEVICE i16 scaled(i32 a, i64 b) { return i16((i16(8 * a) * i16(b)) >> 16); }

DEVICE i16 brightness(const Matrix& m, i32 y) { return scaled(y - i32(m.black), m.luma); }

DEVICE Tint tint_of(const Matrix& m, i32 u, i32 v) {
  return {scaled(v - 128, m.red_v), scaled(u - 128, m.green_u) + scaled(v - 128, m.green_v),
          scaled(u - 128, m.blue_u)};
}

DEVICE i16 level(i16 luma, i16 tint) { return least<i16>(most<i16>(luma + tint, 0), 255); }

// OpenCV has only BT.601 in the limited range, with 20 fractional bits and one rounding.
DEVICE i32 opencv_brightness(i32 y) { return most(y - 16, 0) * 1220542 + (1 << 19); }

DEVICE Tint opencv_tint_of(i32 u, i32 v) {
  return {1673527 * (v - 128), -409993 * (u - 128) - 852492 * (v - 128), 2116026 * (u - 128)};
}

DEVICE i16 opencv_level(i32 luma, i32 tint) { return level(i16((luma + tint) >> 20), 0); }
