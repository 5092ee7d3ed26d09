// Follows one scan of a progressive JPEG on the host, and finds what kernels/jpeg/ would: where
// each 8 x 8 block starts, or its DC value. It computes no AC coefficient.
//
// The data is untrusted. Every step takes a bit or a block, and none starts past the data's end.
// The kernels still check the scan's markers and Huffman tables.
#pragma once

#include "formats/jpeg.h"

namespace vispipe::jpeg {

// What a Huffman code stands for.
struct Symbol {
  u8 length;   // of the code and the bits that belong to it; zero for a code that is not valid
  u8 advance;  // the zeros that it passes, with the coefficient that it sets
  u8 size;     // of that coefficient's value
  u8 blocks;   // how many are done if it ends a block; zero in a table that does not hold it
};

// A canonical Huffman code, with a look-up table for its common symbols.
class Code {
 public:
  static constexpr u32 BITS = 10;

  // Reads the table at a place in the file. Gives whether its codes fit their lengths.
  bool read(Bytes file, u32 place, const Header& scan);
  // Both take a window of the stream, whose highest bit is the next.
  Symbol look_up(u64 window) const { return table[window >> (64 - BITS)]; }
  Symbol search(u64 window) const;

 private:
  Symbol meaning(u32 symbol, u32 code_length) const;

  Symbol table[1 << BITS];
  u32 limits[16];   // for each length, the first code beyond it, at the top of 16 bits
  i32 offsets[16];  // from a code of that length to its symbol's index
  Bytes symbols;
  bool is_dc;
};

class ScanIndexer {
 public:
  // `index` gets an i16 [blocks] of DC values, or else a u32 [blocks] of bit positions.
  // The scan must not be a refinement of DC values.
  ScanIndexer(Bytes file, const Header& scan, void* index);

  // Passes the blocks before `target`, which must end an MCU. Gives DECODED, or why it gave up.
  // `masks` [blocks] has a bit for each AC coefficient that is not zero so far, and gains this
  // scan's. It touches only those of the blocks that it passes. A DC scan needs none.
  i32 pass_to(u32 target, u64* masks);

 private:
  void unstuff(Bytes data);
  // Each passes blocks of one restart interval, up to `stop` or to the end of a run beyond that.
  i32 pass_dc_values(u32 stop);
  i32 pass_first_bits(u32 stop, u64* masks);
  i32 pass_refinements(u32 stop, u64* masks);

  const Header& scan;
  void* const index;
  Code codes[3];
  std::unique_ptr<u8[]> stream;   // the data less stuffing and markers, and then some zeros
  std::vector<u32> segment_ends;  // the bit at which each restart interval ends
  u32 position = 0, block = 0, segment = 0;
  u32 run = 0;  // the blocks of a refinement that an earlier symbol has ended
  i32 dc_values[3] = {};
  i32 status = DECODED;
};

}  // namespace vispipe::jpeg
