// Every string of LZW's table has already been written once: it is an earlier code's string and
// the byte after that. So the table holds only places in the output, and a code costs one copy.
#include "codecs/lzw.h"

#include <array>

namespace vispipe::lzw {
namespace {

constexpr u32 MAX_BITS = 12, CODES = 1 << MAX_BITS, CUT = 2 * CODES;
constexpr i64 SHORT = 8;  // a string up to this length is copied as one word

constexpr auto LITERALS = [] {
  std::array<u8, 256 + SHORT> bytes{};
  for (u32 value = 0; value < 256; value++) bytes[value] = u8(value);
  return bytes;
}();

// GIF packs codes from a byte's lowest bit, and TIFF from its highest.
template <bool IS_TIFF> class CodeReader {
 public:
  explicit CodeReader(Bytes stream)
      : next(reinterpret_cast<const u8*>(stream.data.data())), end(next + stream.size()) {}

  // Gives CUT if the stream ends within the code.
  u32 take(u32 width) {
    if (count < width) {
      if (end - next >= 6) {
        append(6);
      } else {
        append(u32(end - next));
        if (count < width) return CUT;
      }
    }
    count -= width;
    const u32 code = u32(IS_TIFF ? bits >> count : bits) & ((1 << width) - 1);
    if (!IS_TIFF) bits >>= width;
    return code;
  }

 private:
  void append(u32 bytes) {
    u64 word = 0;
    for (u32 i = 0; i < bytes; i++) word |= u64(next[i]) << 8 * (IS_TIFF ? bytes - 1 - i : i);
    bits = IS_TIFF ? bits << 8 * bytes | word : bits | word << count;
    next += bytes, count += 8 * bytes;
  }

  const u8 *next, *end;
  u64 bits = 0;
  u32 count = 0;  // of the low bits that are not yet taken
};

template <bool IS_TIFF> bool decode(const Bytes stream, u32 literal_bits, u8* to, i64 size) {
  const u32 clear = 1 << literal_bits, stop = clear + 1;
  const u8* starts[CODES];
  u16 lengths[CODES];
  for (u32 code = 0; code < clear; code++) starts[code] = &LITERALS[code], lengths[code] = 1;

  u8* const end = to + size;
  u32 width = literal_bits + 1;
  u32 newest = stop;  // its last byte is the next one to be written
  for (CodeReader<IS_TIFF> reader(stream); to < end;) {
    const u32 code = reader.take(width);
    if (code - clear < 2) {
      if (code == stop) return false;
      width = literal_bits + 1, newest = stop;
      continue;
    }
    // A GIF may go on with a full table. libtiff allows that only for a while.
    if (code > newest || (IS_TIFF && newest == CODES)) return false;

    const u8* const from = starts[code];
    const i64 length = lengths[code];
    if (length <= SHORT && end - to >= SHORT) {
      const u64 word = load<u64>(from);
      std::memcpy(to, &word, SHORT);
    } else if (length < end - to) {
      std::memmove(to, from, length);
    } else {
      for (i64 i = 0; i < end - to; i++) to[i] = from[i];
      break;
    }
    if (code == newest) to[length - 1] = *from;

    if (newest < CODES && ++newest < CODES) {
      starts[newest] = to, lengths[newest] = u16(length + 1);
      // TIFF widens its codes one code before it has to.
      if (newest + IS_TIFF == 1u << width && width < MAX_BITS) width++;
    }
    to += length;
  }
  return true;
}

}  // namespace

bool decode_gif(Bytes stream, i64 literal_bits, u8* to, i64 size) noexcept {
  return decode<false>(stream, u32(literal_bits), to, size);
}

bool decode_tiff(Bytes stream, u8* to, i64 size) noexcept {
  // libtiff wants a clear code first. It takes some other starts for an older dialect.
  const bool starts_clear = CodeReader<true>(stream).take(9) == 256;
  return starts_clear && decode<true>(stream, 8, to, size);
}

}  // namespace vispipe::lzw
