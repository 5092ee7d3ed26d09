// The order of a macroblock's blocks and of their coefficients, and the contexts of their tokens.
#pragma once

// The block types, which have probabilities of their own.
constexpr i32 LUMA_WITHOUT_DC = 0, Y2 = 1, CHROMA = 2, LUMA_WITH_DC = 3;

// Gives where in a block the coefficient at a position of the zigzag lies.
DEVICE i32 raster_place(i32 position) { return 0xFEB7ADC963258410 >> 4 * position & 15; }

// Gives the probabilities of the token tree's nodes. The positions of one band share them.
DEVICE const u8* probabilities_of(const Header& header, i32 type, i32 position, i32 context) {
  const i32 band = 0x7666666665463210 >> 4 * position & 15;
  return header.token_probabilities + ((type * BANDS + band) * CONTEXTS + context) * TOKEN_NODES;
}

// A block's context is how many of its neighbours, above and to the left, have tokens. One word
// has a bit for the last block of each column, and in its upper half one for that of each row.
constexpr u32 ABOVE = 0xFFFF, LEFT = ABOVE << 16;
DEVICE constexpr u32 neighbours(i32 column, i32 row) { return 1 << column | 1 << 16 << row; }
constexpr u32 Y2_NEIGHBOURS = neighbours(8, 8);
// By block. A zero follows the blocks of each plane.
constexpr i32 PLANES = 3;
__constant__ const u32 NEIGHBOURS[BLOCKS + PLANES] = {
    Y2_NEIGHBOURS, 0,
    neighbours(0, 0), neighbours(1, 0), neighbours(2, 0), neighbours(3, 0),
    neighbours(0, 1), neighbours(1, 1), neighbours(2, 1), neighbours(3, 1),
    neighbours(0, 2), neighbours(1, 2), neighbours(2, 2), neighbours(3, 2),
    neighbours(0, 3), neighbours(1, 3), neighbours(2, 3), neighbours(3, 3), 0,
    neighbours(4, 4), neighbours(5, 4), neighbours(4, 5), neighbours(5, 5),
    neighbours(6, 6), neighbours(7, 6), neighbours(6, 7), neighbours(7, 7), 0,
};
