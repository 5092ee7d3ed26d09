// What the JPEG kernels share: each image's tables, and how to read a symbol.
#pragma once

constexpr i32 AC_BITS = 10, DC_BITS = 8;  // codes up to this length are looked up directly

// An entry of a look-up table. A step is 5 bits of length (code and value) and 8 of advance along
// the zig-zag. An entry has the step over one symbol, the step over as many as the looked-up bits
// show, and the first symbol's value size. Zero means that the code is longer.
constexpr u32 END_OF_BLOCK = 128, BAD_CODE = 255;
DEVICE u32 step_length(u32 step) { return step & 31; }
DEVICE u32 step_advance(u32 step) { return step >> 5 & 255; }
DEVICE u32 long_step(u32 entry) { return entry >> 13; }
DEVICE u32 value_size(u32 entry) { return entry >> 26; }
DEVICE u32 make_step(u32 length, u32 advance) { return length | advance << 5; }

// A canonical Huffman code.
struct Code {
  u32 limits[16];   // for each length, the first code beyond it, at the top of 16 bits
  i32 offsets[16];  // from a code of that length to its symbol's index
  u8 symbols[256];

  // The entry for the one symbol at the top of `window`, whose code has at least SHORTEST bits.
  template <i32 SHORTEST> DEVICE u32 decode(u32 window, bool is_dc) const {
    u32 length = SHORTEST;
#pragma unroll
    for (i32 i = SHORTEST - 1; i < 16; i++) length += window >> 16 >= limits[i];
    u32 size = 0, step = make_step(16, BAD_CODE);
    if (length <= 16) {
      const u32 symbol = symbols[(offsets[length - 1] + (window >> (32 - length))) & 255];
      size = symbol & 15;
      const u32 advance = is_dc ? 1 : size || symbol == 0xF0 ? (symbol >> 4) + 1 : END_OF_BLOCK;
      step = make_step(length + size, advance);
    }
    return step | step << 13 | size << 26;
  }
};

struct __align__(16) Lookups {
  u32 dc[1 << DC_BITS];
  u32 ac[1 << AC_BITS];
};

// For each component.
struct Tables {
  Lookups lookups[3];
  Code codes[3][2];       // DC, AC
  u32 quantisers[3][64];  // in zig-zag order: the factor, then 8 bits of position in the block
  u32 stream_bytes, unused[3];
};
static_assert(sizeof(Tables) == TABLES_BYTES);

// One image of the batch, and its parts of the scratch memory.
struct Image {
  const File& file;
  const Frame& frame;
  Tables& tables;
  u32& verdict;

  DEVICE Image(const Decoding& args, i32 index)
      : file(reinterpret_cast<const File*>(args.files)[index]),
        frame(file.frame),
        tables(reinterpret_cast<Tables*>(args.tables)[index]),
        verdict(reinterpret_cast<u32*>(args.verdicts)[index]) {}

  static DEVICE Image of_block(const Decoding& args, i32 File::*first) {
    return Image(args, job_of_block(reinterpret_cast<const File*>(args.files), args.count, first));
  }

  DEVICE void reject(u32 reason) const { atomicMax(&verdict, reason); }
  // Another block may reject the image at any moment, and a block's threads must agree.
  DEVICE bool block_skips() const { return __syncthreads_or(verdict != 0); }

  template <class T> DEVICE T* scratch(i64 offset) const {
    return reinterpret_cast<T*>(file.scratch + offset);
  }
  DEVICE const u8* bytes() const { return reinterpret_cast<const u8*>(file.data); }
  // The entropy-coded data less stuffing and markers. Each word's first bit is its highest.
  DEVICE u32* stream(const Decoding& args) const {
    return reinterpret_cast<u32*>(args.streams + u64(file.first_tile) * TILE_BYTES);
  }
  DEVICE u32 stream_words() const { return (tables.stream_bytes + 3) / 4; }
  // The bit at which each restart interval ends.
  DEVICE u32* segment_ends() const { return scratch<u32>(frame.segment_ends); }
  // For each 8 x 8 block in scan order: the bit after its DC value, and that value.
  DEVICE u32* positions() const { return scratch<u32>(frame.positions); }
  DEVICE i16* dc_values() const { return scratch<i16>(frame.dc_values); }
};

// Gives 32 bits at a position that moves by less than a word at a time. It fetches a word ahead,
// which takes the load out of the chain from one symbol to the next.
template <class Fetch> struct Reader {
  Fetch fetch;
  u32 position, high, low, ahead;

  DEVICE Reader(u32 start, Fetch fetch) : fetch(fetch), position(start) {
    high = fetch(start / 32);
    low = fetch(start / 32 + 1);
    ahead = fetch(start / 32 + 2);
  }

  DEVICE u32 peek() const { return __funnelshift_l(low, high, position); }

  DEVICE void skip(u32 bits) {
    const u32 before = position;
    position += bits;
    if ((before ^ position) & 32) {
      high = low;
      low = ahead;
      ahead = fetch(position / 32 + 2);
    }
  }
};

// The signed value that follows the code at the top of `window`.
DEVICE i32 coded_value(u32 window, u32 entry) {
  const u32 size = value_size(entry), ones = (1u << size) - 1;
  const u32 bits = window >> (32 - step_length(entry)) & ones;
  return bits > ones / 2 ? bits : i32(bits - ones);
}
