// What the host tells the JPEG kernels. native/gpu_jpeg.cpp fills these.
#pragma once

constexpr i32 THREADS = 256, IDCT_THREADS = 128, COLOUR_ROWS = 4;
constexpr i32 TILE_BYTES = 4096, CHUNK_BITS = 1024;
constexpr i32 GROUP_CHUNKS = 180, LEAD_CHUNKS = 12;  // five such groups fit one multiprocessor
// Together these cap the work that a stream which never synchronises can cause.
constexpr i32 MAX_ROUNDS = 96, REPAIRS = 2;
constexpr i32 TABLES_BYTES = 24560, TILE_RECORD_BYTES = 12, CHUNK_RECORD_BYTES = 12;
constexpr i32 MAX_SEGMENTS = 4096;       // a header of 256 MB, if they are full
constexpr i32 MAX_FILE_BYTES = 1 << 27;  // bit positions are 32-bit numbers, with room to spare

// Why the kernels gave an image up. Where several apply, the last one listed is reported.
constexpr i32 DECODED = 0, OUT_OF_RANGE = 1, DAMAGED = 2, UNSYNCHRONISED = 3;
constexpr i32 SEVERAL_SCANS = 4, UNUSUAL = 5;

struct Component {
  i64 plane;                                 // offsets count from the file's scratch memory
  i32 across, down, first_in_mcu;            // its blocks in an MCU
  i32 widening, heightening, width, height;  // its samples against the image's
  i32 top, left, rows, columns, first_idct;  // the blocks that are needed
};

struct Frame {
  i64 segment_ends, positions, dc_values, rgb;
  i32 component_count, mcus_across, mcu_blocks, blocks;
  i32 top, left, rows, columns;  // the pixels that are needed
  Component components[3];
};

// Each `first` field is the file's first block in the grid of some kernels.
struct File {
  i64 first_tile, first_group, first_idct, first_colour;
  i64 scratch, data;
  u32 size;
  Frame frame;
};

struct Decoding {
  u64 files, verdicts, report, scratch, tables, tiles, chunks, streams;
  i32 count;
};
