// What the JPEG kernels share: each image's tables, and how to read a symbol.
#pragma once

constexpr u32 AC_BITS = 10, DC_BITS = 8;  // codes up to this length are looked up by their bits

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
struct __align__(16) Code {
  u32 limits[16];   // for each length, the first code beyond it, at the top of 16 bits
  i32 offsets[16];  // from a code of that length to its symbol's index
  u8 symbols[256];

  // The entry for the one symbol at the top of `window`, without a look-up table.
  DEVICE u32 decode(u32 window, bool is_dc) const {
    u32 length = 1;
#pragma unroll
    for (i32 i = 0; i < 16; i++) length += window >> 16 >= limits[i];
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

// A DC and an AC table. Long codes come last in a canonical code, so the highest 16-bit values
// get entries of their own: a warp would otherwise wait for a slow search at almost every step.
struct __align__(16) Lookups {
  static constexpr u32 AC = 1 << DC_BITS, LONG_AC = AC + 1016, ENTRIES = AC + 1528;
  u32 entries[ENTRIES];

  static DEVICE u32 dc_index(u32 window) { return window >> (32 - DC_BITS); }
  static DEVICE u32 index(u32 window, u32 k) { return k ? ac_index(window) : dc_index(window); }
  // The last 8 prefixes of AC_BITS are spread over 512 entries, where the second term is greater.
  static DEVICE u32 ac_index(u32 window) {
    return most<i32>(AC + (window >> (32 - AC_BITS)), (window >> 16) + ENTRIES - 65536);
  }
};

// What the host leaves to the device. Components that use the same Huffman tables share a set.
struct Header {
  u32 scan, interval, segments, is_rgb;
  u32 quantisers[3], codes[3][2];  // places in the file, for each component and each set
  u32 sets, set_of[3];
  u32 pattern, period;  // the set of each block of an MCU, two bits each, and when that repeats
};

struct Tables {
  Lookups lookups[3];
  Code codes[3][2];       // DC, AC
  u32 quantisers[3][64];  // in zig-zag order: the factor, then 8 bits of position in the block
  Header header;
  u32 stream_bytes;
};
static_assert(sizeof(Tables) == TABLES_BYTES);

// One image of the batch, and its parts of the scratch memory.
struct Image {
  const File& file;
  const Frame& frame;
  Tables& tables;
  const Header& header;
  u32& verdict;
  const u64 base;

  DEVICE Image(const Decoding& args, i32 index)
      : file(reinterpret_cast<const File*>(args.files)[index]),
        frame(file.frame),
        tables(reinterpret_cast<Tables*>(args.tables)[index]),
        header(tables.header),
        verdict(reinterpret_cast<u32*>(args.verdicts)[index]),
        base(args.scratch + file.scratch) {}

  static DEVICE Image of_block(const Decoding& args, i64 File::*first) {
    return Image(args, job_of_block(reinterpret_cast<const File*>(args.files), args.count, first));
  }

  DEVICE void reject(u32 reason) const { atomicMax(&verdict, reason); }
  // Another block may reject the image at any moment, and a block's threads must agree.
  DEVICE bool block_skips() const { return __syncthreads_or(verdict != 0); }

  template <class T> DEVICE T* scratch(i64 offset) const {
    return reinterpret_cast<T*>(base + offset);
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

// The signed value that follows the code at the top of `window`.
DEVICE i32 coded_value(u32 window, u32 entry) {
  const u32 size = value_size(entry), ones = (1u << size) - 1;
  const u32 bits = window >> (32 - step_length(entry)) & ones;
  return bits > ones / 2 ? bits : i32(bits - ones);
}
