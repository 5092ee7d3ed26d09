// What the JPEG kernels share: each scan's tables, and how to read a symbol.
#pragma once

constexpr u32 AC_BITS = 10, DC_BITS = 8;  // codes up to this length are looked up by their bits

// An entry of a look-up table. A step is 5 bits of length (code and value) and 8 of advance along
// the zig-zag. An entry has the step over one symbol, the step over as many as the looked-up bits
// show, and the first symbol's value size. Zero means that the code is longer.
// In a progressive scan, the value of an END_OF_BLOCK tells how many blocks it ends.
constexpr u32 END_OF_BLOCK = 128, BAD_CODE = 255;
DEVICE u32 step_length(u32 step) { return step & 31; }
DEVICE u32 step_advance(u32 step) { return step >> 5 & 255; }
DEVICE u32 long_step(u32 entry) { return entry >> 13; }
// Gives whether the long step advances by at most so much, apart from any END_OF_BLOCK.
DEVICE bool long_step_fits(u32 entry, u32 bits_left) {
  return (entry & 127 << 18) <= bits_left << 18;
}
DEVICE u32 value_size(u32 entry) { return entry >> 26; }
DEVICE u32 make_step(u32 length, u32 advance) { return length | advance << 5; }
DEVICE u32 make_entry(u32 step, u32 size) { return step | step << 13 | size << 26; }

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
      if (PROGRESSIVE && advance == END_OF_BLOCK) size = symbol >> 4;
      step = make_step(length + size, advance);
    }
    return make_entry(step, size);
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

struct Tables {
  Lookups lookups[3];
  Code codes[3][2];  // DC, AC
  // Only a file's first scan has these: in zig-zag order, the factor and then 8 bits of position.
  u32 quantisers[3][64];
  u32 stream_bytes;
};
static_assert(sizeof(Tables) == TABLES_BYTES);

// One image of the batch.
struct Image {
  const File& file;
  const Frame& frame;
  u32& status;
  const i32 first_scan;

  DEVICE Image(const Decoding& args, i32 index)
      : file(reinterpret_cast<const File*>(args.files)[index]),
        frame(file.frame),
        status(reinterpret_cast<u32*>(args.statuses)[index]),
        first_scan(PROGRESSIVE ? file.scans_from : index) {}

  static DEVICE Image of_block(const Decoding& args, i64 File::*first) {
    return Image(args, job_of_block(reinterpret_cast<const File*>(args.files), args.count, first));
  }

  DEVICE void reject(u32 reason) const { atomicMax(&status, reason); }
  // Another block may reject the image at any moment, and a block's threads must agree.
  DEVICE bool block_skips() const { return __syncthreads_or(status != 0); }

  DEVICE const u8* bytes() const { return reinterpret_cast<const u8*>(file.data); }
  template <class T> DEVICE T* scratch(i64 offset) const {
    return reinterpret_cast<T*>(file.scratch + offset);
  }
};

// One scan of an image, and its parts of the scratch memory.
struct Stream : Image {
  const Scan& scan;
  const Header& header;
  Tables& tables;
  // The entropy-coded data less stuffing and markers. Each word's first bit is its highest.
  u32* const words;

  DEVICE Stream(const Decoding& args, i32 index)
      : Image(args, PROGRESSIVE ? reinterpret_cast<const Scan*>(args.scans)[index].file : index),
        scan(reinterpret_cast<const Scan*>(args.scans)[index]),
        header(scan.header),
        tables(reinterpret_cast<Tables*>(args.tables)[index]),
        words(reinterpret_cast<u32*>(args.streams + u64(scan.first_tile) * TILE_BYTES)) {}

  static DEVICE Stream of_block(const Decoding& args, i64 Scan::*first) {
    const Scan* scans = reinterpret_cast<const Scan*>(args.scans);
    return Stream(args, job_of_block(scans, args.scan_count, first));
  }

  // A sequential scan's band is known to the compiler.
  DEVICE u32 first() const { return PROGRESSIVE ? header.first : 0; }
  DEVICE u32 last() const { return PROGRESSIVE ? header.last : 63; }
  // Whether the kernels of entropy.cu find its blocks.
  DEVICE bool has_chunks() const {
    return !PROGRESSIVE || !(header.is_refinement || scan.is_indexed);
  }

  // The bit at which each restart interval ends.
  DEVICE u32* segment_ends() const { return scratch<u32>(scan.segment_ends); }
  // For each 8 x 8 block in scan order: the bit at which its AC coefficients start, its DC value,
  // and a bit for each AC coefficient that is not zero so far.
  DEVICE u32* positions() const { return scratch<u32>(scan.positions); }
  DEVICE i16* dc_values() const { return scratch<i16>(scan.dc_values); }
  DEVICE u64* masks() const { return scratch<u64>(scan.masks); }

  // The number, in scan order, of the block at a row and column of a component.
  DEVICE u32 block_at(i32 c, u32 y, u32 x) const {
    const Part part = header.parts[c];
    const u32 mcu = y / part.down * header.mcus_across + x / part.across;
    const u32 in_mcu = part.first_in_mcu + y % part.down * part.across + x % part.across;
    return mcu * header.mcu_blocks + in_mcu;
  }
};

// Reads a stream's bits and AC symbols from global memory. Past the end it repeats the last word.
struct Reader {
  const u32 *words, *entries;
  const Code* code;
  u32 last_word;

  DEVICE Reader(const Stream& stream, u32 set)
      : words(stream.words),
        entries(stream.tables.lookups[set].entries),
        code(&stream.tables.codes[set][1]),
        last_word(stream.tables.stream_bytes / 4) {}

  DEVICE u32 word(u32 index) const { return __ldg(words + least(index, last_word)); }
  DEVICE u32 bit(u32 position) const { return word(position / 32) >> (~position % 32) & 1; }
  DEVICE u32 window(u32 position) const {
    return __funnelshift_l(word(position / 32 + 1), word(position / 32), position);
  }
  DEVICE u32 look_up(u32 window) const { return __ldg(entries + Lookups::ac_index(window)); }
  DEVICE u32 completed(u32 entry, u32 window) const {
    return entry ? entry : code->decode(window, false);
  }
  DEVICE u32 symbol(u32 window) const { return completed(look_up(window), window); }
};

// The bits that follow the code at the top of `window`.
DEVICE u32 value_bits(u32 window, u32 entry) {
  return __funnelshift_l(window, 0, entry) & ((1u << value_size(entry)) - 1);
}

// The number of blocks that an END_OF_BLOCK ends.
DEVICE u32 run_length(u32 window, u32 entry) {
  return (1u << value_size(entry)) + value_bits(window, entry);
}

// The signed value that follows the code at the top of `window`.
DEVICE i32 coded_value(u32 window, u32 entry) {
  const u32 ones = (1u << value_size(entry)) - 1, bits = value_bits(window, entry);
  return bits > ones / 2 ? bits : i32(bits - ones);
}
