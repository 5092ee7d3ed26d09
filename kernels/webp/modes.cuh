// Reads how each macroblock is predicted, from the frame's first partition.
#pragma once

// MODE_PROBABILITIES as shares, by the mode above and the mode to the left.
using ModeShares = Share[MODES][MODES][MODE_NODES];

DEVICE u32 read_block_mode(Booleans& bits, const Share* shares) {
  if (!bits.read(shares[0])) return MEAN;
  if (!bits.decide(shares[1])) return TRUE_MOTION;
  if (!bits.decide(shares[2])) return VERTICAL;
  if (!bits.read(shares[3])) {
    if (!bits.decide(shares[4])) return HORIZONTAL;
    return bits.decide(shares[5]) ? VERTICAL_RIGHT : DOWN_RIGHT;
  }
  if (!bits.decide(shares[6])) return DOWN_LEFT;
  if (!bits.decide(shares[7])) return VERTICAL_LEFT;
  return bits.read(shares[8]) ? HORIZONTAL_UP : HORIZONTAL_DOWN;
}

DEVICE u32 read_luma_mode(Booleans& bits) {
  if (bits.read(share_of(156))) return bits.decide(share_of(128)) ? TRUE_MOTION : HORIZONTAL;
  return bits.decide(share_of(163)) ? VERTICAL : MEAN;
}

DEVICE u32 read_chroma_mode(Booleans& bits) {
  if (!bits.read(share_of(142))) return MEAN;
  if (!bits.decide(share_of(114))) return VERTICAL;
  return bits.decide(share_of(183)) ? TRUE_MOTION : HORIZONTAL;
}

// `above` and `left` have the modes of the four blocks on that side, in a byte each. Gives the
// next macroblock's `left`.
DEVICE u32 read_block_modes(Booleans& bits, const ModeShares& shares, u32 above, u32 left,
                            Modes& macroblock) {
#pragma unroll 1
  for (i32 y = 0; y < 4; y++) {
    u32 mode = left & 255;
#pragma unroll 1
    for (i32 x = 0; x < 4; x++) {
      mode = read_block_mode(bits, shares[above & 255][mode]);
      above = above >> 8 | mode << 24;
    }
    macroblock.luma_modes[y] = above;
    left = left >> 8 | mode << 24;
  }
  return left;
}

// Four blocks beyond the picture count as having these modes.
constexpr u32 EACH_BYTE = 0x01010101, OUTSIDE = MEAN * EACH_BYTE;

// Fills a macroblock that is all zeros. The rest is as in `read_block_modes`.
DEVICE u32 read_modes(Booleans& bits, const Header& header, const ModeShares& shares, u32 above,
                      u32 left, Modes& macroblock) {
  if (header.has_segment_map) {
    const u32 half = bits.read(share_of(header.segment_probabilities[0]));
    macroblock.segment = 2 * half + bits.decide(share_of(header.segment_probabilities[1 + half]));
  }
  if (header.has_skips) macroblock.is_skipped = bits.read(share_of(header.skip_probability));
  if (bits.read(share_of(145))) {
    left = read_luma_mode(bits) * EACH_BYTE;
    for (u32& modes : macroblock.luma_modes) modes = left;
  } else {
    macroblock.is_split = true;
    left = read_block_modes(bits, shares, above, left, macroblock);
  }
  macroblock.chroma_mode = read_chroma_mode(bits);
  return left;
}
