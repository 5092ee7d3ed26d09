// What the host tells the WebP kernels, and what they pass on. native/cuda/webp.cpp lays these out.
#pragma once

constexpr i32 THREADS = 256;
// In `webp_streams`. Four would be a sixth quicker, but hold twice the multiprocessors.
constexpr i32 BLOCK_FILES = 8, STREAM_THREADS = 64 * BLOCK_FILES;
constexpr i32 COLOUR_PIXELS = 4;  // for each thread
// A stream's end is checked after the header and after each macroblock, which read less than this.
constexpr i32 SLACK_BYTES = 8192;

// Why the kernels gave an image up.
constexpr i32 DECODED = 0, DAMAGED = 1;

constexpr i32 SEGMENTS = 4, MAX_PARTITIONS = 8;
constexpr i32 BLOCK_TYPES = 4, BANDS = 8, CONTEXTS = 3, TOKEN_NODES = 11;
constexpr i32 TOKEN_PROBABILITIES = BLOCK_TYPES * BANDS * CONTEXTS * TOKEN_NODES;
// A macroblock's blocks of 4x4, in the stream's order. Y2 holds the DCs of the luma blocks.
constexpr i32 Y2_BLOCK = 0, FIRST_LUMA = 1, FIRST_CHROMA = 17, BLOCKS = 25;

// How a block is predicted. A whole macroblock has one of the first four.
enum Mode {
  MEAN, TRUE_MOTION, VERTICAL, HORIZONTAL, DOWN_RIGHT, VERTICAL_RIGHT, DOWN_LEFT, VERTICAL_LEFT,
  HORIZONTAL_DOWN, HORIZONTAL_UP, MODES
};
constexpr i32 MODE_NODES = MODES - 1;

// The state of an arithmetic decoder: see booleans.cuh.
struct alignas(16) Stream {
  f32 value, range;
  u32 position, end;  // in bits, from the frame's start
};

// The loop filter's thresholds. It leaves a macroblock alone whose `edge` is zero.
struct Strength {
  u8 edge, interior, variance;
};

struct Segment {
  i16 y2_steps[2], luma_steps[2], chroma_steps[2];  // the quantiser's, for DC and for AC
  Strength strengths[2];                            // by `is_split`
};

// A frame's header.
struct alignas(16) Header {
  Stream modes;  // where the header ends
  Segment segments[SEGMENTS];
  u8 partitions;
  bool has_simple_filter, has_segment_map, has_skips;
  u8 segment_probabilities[SEGMENTS - 1], skip_probability;
  u8 token_probabilities[TOKEN_PROBABILITIES];
};

// What the first partition says of a macroblock, which has 16x16 pixels.
struct Modes {
  u32 luma_modes[4];  // a word for each row of blocks, and in it a byte for each block
  u8 segment, chroma_mode;
  bool is_split;    // whether each luma block is predicted alone, so that there is no Y2
  bool is_skipped;  // whether it has no tokens
};

// What all the streams say of it.
struct alignas(16) Macroblock : Modes {
  u32 contexts;                        // which of the blocks at its edges have tokens
  bool has_inner_edges;                // whether the loop filter smooths those between its blocks
  alignas(16) i16 levels[BLOCKS][16];  // the quantised coefficients, in zigzag order
};

// A macroblock's samples. A row of `chroma` has eight of U, and then eight of V.
struct alignas(16) Tile {
  u8 luma[16][16], chroma[8][16];
};

struct Picture {
  i64 first_colour;  // its first block in that kernel's grid
  u64 frame;         // the body of the file's VP8 chunk
  u64 words;         // the same as big-endian words, and then SLACK_BYTES
  u64 header;
  u64 row_starts;    // a Stream of tokens for each row of macroblocks, and MAX_PARTITIONS more
  u64 macroblocks;   // the RGB takes their place in the end
  u64 tiles;
  u32 frame_bytes, modes_start, modes_end;  // the first partition has the header and the modes
  i32 height, width, rows, columns;         // in pixels, and in macroblocks
  u32 pitch;                                // of the RGB
  u32 index;                                // its place in the report
  u32 status;                               // the kernels write this
};

struct Decoding {
  u64 pictures, report;
  i32 count;
};
