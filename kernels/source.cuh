// Reads the octets that a resize needs from an image with any strides.
#pragma once
#include "bands.cuh"

// Reads 4 N bytes at any alignment, and so up to seven more on either side.
template <i32 N> DEVICE void load_unaligned(const u8* address, u32 (&words)[N]) {
  const u32 skew = reinterpret_cast<u64>(address) % 8;
  const uint2* aligned = reinterpret_cast<const uint2*>(address - skew);
  u32 raw[N / 2 * 2 + 4];
#pragma unroll
  for (i32 i = 0; 8 * i < 7 + 4 * N; i++) {
    const uint2 pair = 8 * i < skew + 4 * N ? __ldg(aligned + i) : uint2{};
    raw[2 * i] = pair.x, raw[2 * i + 1] = pair.y;
  }
#pragma unroll
  for (i32 i = 0; i <= N; i++) raw[i] = skew < 4 ? raw[i] : raw[i + 1];
#pragma unroll
  for (i32 i = 0; i < N; i++) words[i] = __funnelshift_r(raw[i], raw[i + 1], 8 * skew);
}

// Byte `i` of each of eight words.
DEVICE uint2 bytes_at(const u32 (&w)[8], i32 i) {
  const auto two = [&](i32 at) { return __byte_perm(w[at], w[at + 1], 0x40 + 0x11 * i); };
  return {__byte_perm(two(0), two(2), 0x5410), __byte_perm(two(4), two(6), 0x5410)};
}

// Channel `c` of four RGB pixels.
DEVICE u32 channel_of(const u32* w, i32 c) {
  const u32 early = __byte_perm(w[0], w[1], c == 0 ? 0x0630 : c == 1 ? 0x0741 : 0x0052);
  return __byte_perm(early, w[2], c == 0 ? 0x5210 : c == 1 ? 0x6210 : 0x7410);
}

// The part of the source that a view reads. Its columns run along `across`.
struct Source {
  const u8 *corner, *end;    // all below `end` may be read
  i64 column, row, channel;  // strides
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
    end = corner + most((columns - 1) * column, 0ll) + most((rows - 1) * row, 0ll);
  }

  // Samples past the edges may be anything, since their weights are zero.
  DEVICE void load(i32 octet, i32 top, Octets& octets) const {
    const i32 x = 8 * octet, spare = least(columns - 1 - x, 7);
    const u8* lines[4];
#pragma unroll
    for (i32 j = 0; j < 4; j++) lines[j] = corner + least(top + j, rows - 1) * row + x * column;
    const i64 room = end - most(lines[0], lines[3]);

    if (column == 1 && room >= 16) {  // planes
#pragma unroll
      for (i32 i = 0; i < 12; i++) {
        u32 w[2];
        load_unaligned(lines[i % 4] + i / 4 * channel, w);
        octets[i / 4][i % 4] = {w[0], w[1]};
      }
    } else if (column == 3 && channel == 1 && room >= 32) {  // RGB
#pragma unroll
      for (i32 j = 0; j < 4; j++) {
        u32 w[6];
        load_unaligned(lines[j], w);
#pragma unroll
        for (i32 c = 0; c < 3; c++) octets[c][j] = {channel_of(w, c), channel_of(w + 3, c)};
      }
    } else if (column == 4 && channel == 1 && room >= 40) {  // RGB and a fourth byte
#pragma unroll
      for (i32 j = 0; j < 4; j++) {
        u32 w[8];
        load_unaligned(lines[j], w);
#pragma unroll
        for (i32 c = 0; c < 3; c++) octets[c][j] = bytes_at(w, c);
      }
    } else if ((row == 1 || row == -1) && top + 3 < rows &&
               room - most(spare * column, 0ll) >= 8) {  // planes, turned
#pragma unroll
      for (i32 c = 0; c < 3; c++) {
        u32 w[8];
#pragma unroll
        for (i32 i = 0; i < 8; i++) {
          u32 word[1];
          load_unaligned(least(lines[0], lines[3]) + least(i, spare) * column + c * channel, word);
          w[i] = __byte_perm(word[0], 0, row == 1 ? 0x3210 : 0x0123);
        }
#pragma unroll
        for (i32 j = 0; j < 4; j++) octets[c][j] = bytes_at(w, j);
      }
    } else {
#pragma unroll
      for (i32 i = 0; i < 12; i++) octets[i / 4][i % 4] = {};
#pragma unroll 1
      for (i32 sample = spare; sample >= 0; sample--) {
#pragma unroll
        for (i32 i = 0; i < 12; i++) {
          uint2& own = octets[i / 4][i % 4];
          const u32 level = __ldg(lines[i % 4] + sample * column + i / 4 * channel);
          own = {own.x << 8 | level, __funnelshift_l(own.x, own.y, 8)};
        }
      }
    }
  }
};
