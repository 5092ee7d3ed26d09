// What the host tells the PNG kernels. native/cuda/png.cpp fills these.
#pragma once

constexpr i32 THREADS = 256, EXPAND_PIXELS = 8;
constexpr i32 PIECE_BYTES = 8192;
constexpr i32 COPY_BYTES = 40, TILE_BYTES = THREADS * COPY_BYTES;  // what `png_copy` takes at once
constexpr i32 SLACK_BYTES = 32;  // the kernels read whole words, past the end of the last row

// Why the kernels gave an image up.
constexpr i32 DECODED = 0, DAMAGED = 1, TOO_SLOW = 2;

// A thread unfilters so many bytes of a row in one step, which are whole words and whole pixels.
DEVICE constexpr u32 step_bytes(u32 channels) { return channels == 3 ? 12 : 16; }

// A part of a chunk of pixel data, and its place in the stream.
struct Piece {
  u64 from, to, bytes;
};

struct Picture {
  i64 first_expand;  // its first block in that kernel's grid
  u64 stream, stream_bytes;
  u64 rows, size;  // first their tokens, and then the inflated rows, each after its filter's number
  u64 palette, samples, rgb;
  u32 pitch;              // of the unfiltered samples
  u32 status, checksum;  // the kernels write these
  Layout layout;
};

struct Decoding {
  u64 pictures, pieces, report;
  i32 count;
};
