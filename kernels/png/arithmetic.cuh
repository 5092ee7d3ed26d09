// The arithmetic of PNG, for the GPU and the CPU alike. Whoever includes this declares the basics
// of common/prelude.cuh first.
#pragma once

constexpr u32 SUB = 1, UP = 2, AVERAGE = 3, PAETH = 4;
constexpr i32 PALETTE_BYTES = 1024;

// How a file's samples become RGB.
struct Layout {
  u32 height, width, row_bytes;
  u32 bits, channels;
  u32 is_indexed;             // then a palette has the final colours, also of grey levels
  u32 is_blended, background;  // a colour is a word, whose lowest byte is red
};

// Of the left, upper and upper left byte, the nearest to left + up - corner. That is the corner
// only if it lies in the middle third between the others, and else the one further from it.
DEVICE i32 paeth(i32 left, i32 up, i32 corner) {
  const i32 low = least(left, up), high = most(left, up), lean = 3 * corner - left - up;
  const i32 unless_high = high <= lean ? low : corner;
  return lean <= low ? high : unless_high;
}

// What a filter adds to a stored byte.
DEVICE i32 predicted(u32 filter, i32 left, i32 up, i32 corner) {
  const i32 plain = filter == SUB ? left : filter == UP ? up : 0;
  const i32 mixed = filter == AVERAGE ? (left + up) >> 1 : paeth(left, up, corner);
  return filter >= AVERAGE ? mixed : plain;
}

// Lays a colour on a background, with the arithmetic of Pillow's paste.
DEVICE u32 blended(u32 colour, u32 cover, u32 background) {
  u32 result = 0;
  for (i32 shift = 0; shift < 24; shift += 8) {
    const u32 sum = (colour >> shift & 255) * cover + (background >> shift & 255) * (255 - cover);
    result |= (sum + 128 + ((sum + 128) >> 8)) >> 8 << shift;
  }
  return result;
}

// Whether strides alone cannot make RGB of the unfiltered rows.
DEVICE bool needs_expanding(const Layout& layout) { return layout.is_indexed || layout.is_blended; }

// The colour of a pixel of an unfiltered row, if that needs expanding.
DEVICE u32 expanded(const Layout& layout, const u32* palette, const u8* row, u32 x) {
  if (layout.is_indexed) {
    const u32 bit = x * layout.bits;
    return palette[row[bit / 8] >> (8 - layout.bits - bit % 8) & ((1u << layout.bits) - 1)];
  }
  const u8* samples = row + x * layout.channels;
  const bool is_grey = layout.channels == 2;
  const u32 colour =
      is_grey ? samples[0] * 0x010101u : samples[0] | samples[1] << 8 | samples[2] << 16;
  return blended(colour, samples[layout.channels - 1], layout.background);
}
