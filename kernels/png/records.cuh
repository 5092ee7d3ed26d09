// What the host tells the PNG kernels, and what they tell each other. native/cuda/png.cpp lays
// these out.
#pragma once

constexpr i32 THREADS = 256;
constexpr i32 PIECE_BYTES = 8192;

// A stream is cut into segments, and a segment into a chunk for each thread. The first threads
// have the end of the segment before, in which they fall into step.
constexpr u32 CHUNK_WORDS = 17;  // an odd number spreads the banks
constexpr u32 RUN_IN_CHUNKS = 8, SEGMENT_WORDS = (THREADS - RUN_IN_CHUNKS) * CHUNK_WORDS;

// Each inflated byte has a cell of 16 bits. A block copies a span of them, a tile at a time.
constexpr i32 COPY_CELLS = 32, TILE_CELLS = THREADS * COPY_CELLS;
// Longer spans leave fewer markers, and shorter ones keep more of the GPU busy. The limit on their
// number bounds how far a marker is followed.
constexpr i64 MIN_SPAN_CELLS = 1 << 17, MAX_SPANS = 1024;

// A row of samples is whole steps, after a step that ends with its filter's number.
constexpr i32 STEP_BYTES = 16, BAND_ROWS = 32;

constexpr i32 RESOLVE_WORDS = 4, EXPAND_PIXELS = 8;  // for each thread

// Why the kernels gave an image up.
constexpr i32 DECODED = 0, DAMAGED = 1, TOO_SLOW = 2;

// A part of a chunk of pixel data, and its place in the stream.
struct Piece {
  u64 from, to, bytes;
};

// All that a decoder knows between two tokens. Both are bits of the stream, and are equal if the
// header of a Deflate block comes next. The lowest values of `header` are named in blocks.cuh.
struct State {
  u64 position, header;
};

// How a Deflate block runs into a chunk.
struct Chunk {
  u32 made;   // the segment's bytes before this chunk
  i16 bit;    // where its first token starts
  i16 block;  // counted from one within the segment, or zero if no block runs into it
};

struct Segment {
  u64 last_header;  // the last bit at which a header seems to start, or zero
  bool is_flat;     // whether that header gives most literals eight bits, as for noise
  State entry, exit;
  u32 bytes, first_byte;  // of what it inflates to
  Chunk chunks[THREADS];
};

struct Picture {
  i64 first_segment, first_span, first_resolve, first_band, first_expand;  // in the kernels' grids
  u64 stream, stream_bytes, segments;
  u64 cells, palette, samples, rgb;
  u32 size;        // of the inflated rows
  u32 span_cells;  // a power of two
  u32 pitch;       // of the samples
  Layout layout;
  // The kernels write the rest.
  u32 status, has_bad_filter;
  u32 checksum;                 // as the stream states it
  u64 plain_sum, weighted_sum;  // Adler's two sums, of the bytes alone
};

struct Decoding {
  u64 pictures, pieces, report;
  u64 tickets;  // counts the bands that have begun
  i32 count;
};
