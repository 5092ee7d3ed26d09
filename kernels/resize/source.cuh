// Reads the octets that a resize needs from an image with any strides.
#pragma once
#include "resize/bands.cuh"

// Reads 4 N bytes at any alignment, and so up to seven more on either side.
template <i32 N> DEVICE void load_unaligned(const u8* address, u32 (&words)[N]) {
  const u32 skew = reinterpret_cast<u64>(address) % 8;
  const uint2* aligned = reinterpret_cast<const uint2*>(address - skew);
  u32 raw[N / 2 * 2 + 4];
#pragma unroll
  for (i32 i = 0; 8 * i < 7 + 4 * N; i++) {
    const uint2 pair = 8 * i < skew + 4 * N ? load_with_line(aligned + i) : uint2{};
    raw[2 * i] = pair.x, raw[2 * i + 1] = pair.y;
  }
#pragma unroll
  for (i32 i = 0; i <= N; i++) raw[i] = skew < 4 ? raw[i] : raw[i + 1];
#pragma unroll
  for (i32 i = 0; i < N; i++) words[i] = __funnelshift_r(raw[i], raw[i + 1], 8 * skew);
}

// Byte `i` of each of four words, and of each of eight.
DEVICE u32 quad_at(const u32* w, i32 i) {
  const auto two = [&](i32 at) { return __byte_perm(w[at], w[at + 1], 0x40 + 0x11 * i); };
  return __byte_perm(two(0), two(2), 0x5410);
}
DEVICE uint2 bytes_at(const u32 (&w)[8], i32 i) { return {quad_at(w, i), quad_at(w + 4, i)}; }

DEVICE void reverse(Octets& octets) {
#pragma unroll
  for (i32 i = 0; i < 12; i++) {
    uint2& octet = octets[i / 4][i % 4];
    octet = {__byte_perm(octet.y, 0, 0x0123), __byte_perm(octet.x, 0, 0x0123)};
  }
}

// Channel `c` of four RGB pixels.
DEVICE u32 channel_of(const u32* w, i32 c) {
  const u32 early = __byte_perm(w[0], w[1], c == 0 ? 0x0630 : c == 1 ? 0x0741 : 0x0052);
  return __byte_perm(early, w[2], c == 0 ? 0x5210 : c == 1 ? 0x6210 : 0x7410);
}

// How a source's memory runs against the axis `across`.
enum Direction { FORWARDS, BACKWARDS, TURNED };

// The part of the source that a view reads. Its columns run along `across`.
struct Source {
  const u8 *corner, *begin, *end;  // all from `begin` to `end` may be read
  i64 column, row, channel;        // strides
  i32 columns, rows;

  DEVICE Source(const Job& job) {
    const Axis &across = job.view.across, &down = job.view.down;
    column = job.strides[!job.view.swapped];
    row = job.strides[job.view.swapped];
    channel = job.strides[2];
    corner = reinterpret_cast<const u8*>(job.source + (across.origin + across.low) * column +
                                         (down.origin + down.low) * row);
    columns = across.high - across.low;
    rows = down.high - down.low;
    // Planes are read at the same places, so it is enough that the first one's bytes exist.
    begin = corner + least((columns - 1) * column, 0ll) + least((rows - 1) * row, 0ll);
    end = corner + most((columns - 1) * column, 0ll) + most((rows - 1) * row, 0ll);
  }

  // For memory that runs down the columns, in planes or in pixels of PIXEL bytes. One load gives
  // a column's four rows, and then eight of those are transposed.
  template <i32 PIXEL> DEVICE void load_turned(const u8* lowest, i32 spare, Octets& octets) const {
    u32 quads[3][8];
#pragma unroll
    for (i32 i = 0; i < 8; i++) {
      const u8* at = lowest + least(i, spare) * column;
      u32 w[PIXEL];
      if constexpr (PIXEL > 1) load_unaligned(at, w);
#pragma unroll
      for (i32 c = 0; c < 3; c++) {
        if constexpr (PIXEL == 1) load_unaligned(at + c * channel, w), quads[c][i] = w[0];
        if constexpr (PIXEL == 3) quads[c][i] = channel_of(w, c);
        if constexpr (PIXEL == 4) quads[c][i] = quad_at(w, c);
      }
    }
#pragma unroll
    for (i32 i = 0; i < 12; i++) {
      octets[i / 4][i % 4] = bytes_at(quads[i / 4], row > 0 ? i % 4 : 3 - i % 4);
    }
  }

  DEVICE bool is_turned() const { return most(row, -row) < most(column, -column); }

  // Samples past the edges may be anything, since their weights are zero.
  template <Direction DIRECTION> DEVICE void load(i32 octet, i32 top, Octets& octets) const {
    const i32 x = 8 * octet, spare = least(columns - 1 - x, 7);
    const u8* lines[4];
#pragma unroll
    for (i32 j = 0; j < 4; j++) lines[j] = corner + least(top + j, rows - 1) * row + x * column;
    const u8* lowest = least(lines[0], lines[3]);
    const i64 readable = end - most(lines[0], lines[3]);
    // A mirrored octet is read from its far end.
    constexpr bool IS_MIRRORED = DIRECTION == BACKWARDS, IS_TURNED = DIRECTION == TURNED;
    const i64 back = IS_MIRRORED ? 7 * column : 0, step = IS_MIRRORED ? -column : column;
    const bool has_run = !IS_TURNED && (!IS_MIRRORED || lowest + back >= begin);
    const bool has_rows = IS_TURNED && top + 3 < rows && readable - most(spare * column, 0ll) >= 8;

    if (has_run && step == 1 && readable >= 16) {  // planes
#pragma unroll
      for (i32 i = 0; i < 12; i++) {
        u32 w[2];
        load_unaligned(lines[i % 4] + back + i / 4 * channel, w);
        octets[i / 4][i % 4] = {w[0], w[1]};
      }
      if (IS_MIRRORED) reverse(octets);
    } else if (has_run && step == 3 && channel == 1 && readable >= 32) {  // RGB
#pragma unroll
      for (i32 j = 0; j < 4; j++) {
        u32 w[6];
        load_unaligned(lines[j] + back, w);
#pragma unroll
        for (i32 c = 0; c < 3; c++) octets[c][j] = {channel_of(w, c), channel_of(w + 3, c)};
      }
      if (IS_MIRRORED) reverse(octets);
    } else if (has_run && step == 4 && channel == 1 && readable >= 40) {  // RGB and a fourth byte
#pragma unroll
      for (i32 j = 0; j < 4; j++) {
        u32 w[8];
        load_unaligned(lines[j] + back, w);
#pragma unroll
        for (i32 c = 0; c < 3; c++) octets[c][j] = bytes_at(w, c);
      }
      if (IS_MIRRORED) reverse(octets);
    } else if (has_rows && most(row, -row) == 1) {
      load_turned<1>(lowest, spare, octets);
    } else if (has_rows && most(row, -row) == 3 && channel == 1) {
      load_turned<3>(lowest, spare, octets);
    } else if (has_rows && most(row, -row) == 4 && channel == 1) {
      load_turned<4>(lowest, spare, octets);
    } else {
#pragma unroll
      for (i32 i = 0; i < 12; i++) octets[i / 4][i % 4] = {};
#pragma unroll 1
      for (i32 sample = spare; sample >= 0; sample--) {
#pragma unroll
        for (i32 i = 0; i < 12; i++) {
          uint2& moved = octets[i / 4][i % 4];
          const u32 level = __ldg(lines[i % 4] + sample * column + i / 4 * channel);
          moved = {moved.x << 8 | level, __funnelshift_l(moved.x, moved.y, 8)};
        }
      }
    }
  }
};
