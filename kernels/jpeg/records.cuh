// What the host tells the JPEG kernels. native/formats/jpeg.cpp and native/cuda/jpeg.cpp fill these.
#pragma once

constexpr i32 THREADS = 256, IDCT_THREADS = 128, COLOUR_ROWS = 4;
constexpr i32 TILE_BYTES = 4096, CHUNK_BITS = 1024;
constexpr i32 GROUP_CHUNKS = 180, LEAD_CHUNKS = 12;  // five such groups fit one multiprocessor
// Together these cap the work that a stream which never synchronises can cause.
constexpr i32 MAX_ROUNDS = 96, REPAIRS = 2;
constexpr i32 SKIP_WARPS = 3;  // so many refinements of one component are followed at once
constexpr i32 TABLES_BYTES = 24496, TILE_RECORD_BYTES = 12, CHUNK_RECORD_BYTES = 12;

// Why the kernels gave an image up. Where several apply, the last one listed is reported.
constexpr i32 DECODED = 0, OUT_OF_RANGE = 1, DAMAGED = 2, UNSYNCHRONISED = 3, UNUSUAL = 4;

// A position with this bit lies in a run of blocks that an earlier symbol has ended.
constexpr u32 IN_RUN = 1u << 31;

// A component's blocks in each MCU of a scan, which may be none, and its set of Huffman tables.
struct Part {
  u32 across, down, first_in_mcu, set;
};

// What the headers say of one scan. Components that use the same Huffman tables share a set.
struct Header {
  u32 start, limit;  // its data's place in the file; a marker ends it before the limit
  u32 first, last;   // its band of coefficients, in zig-zag order
  u32 shift, is_refinement;  // it gives their bits from `shift` up, or else only that bit
  u32 blocks, mcu_blocks, mcus_across;
  u32 interval, segments;  // the MCUs between restarts, and the number of such runs
  u32 sets, codes[3][2];   // the DC and AC tables' places in the file, or zero
  u32 pattern, period;     // the set of each block of an MCU, two bits each, and when that repeats
  Part parts[3];
};

// Each `first_` field of a Scan or a File is its first block in the grid of some kernels.
// Offsets count from the file's scratch memory.
struct Scan {
  i64 first_tile, first_group;
  i64 segment_ends, positions, dc_values, masks;
  i64 host_status;  // only where the host has indexed the scan
  i32 file, is_indexed;
  Header header;
};

struct Component {
  i64 plane;
  u32 quantisers;                            // their place in the file
  i32 widening, heightening, width, height;  // its samples against the image's
  i32 top, left, rows, columns, first_idct;  // the blocks that are needed
};

struct Frame {
  i64 rgb;
  i32 component_count, is_rgb;
  i32 top, left, rows, columns;  // the pixels that are needed
  Component components[3];
};

struct File {
  i64 first_idct, first_colour;
  i64 scratch, data;
  i32 scans_from, scans_to;
  Frame frame;
};

struct Decoding {
  u64 files, scans, statuses, report, tables, tiles, chunks, streams;
  i32 count, scan_count;
};
