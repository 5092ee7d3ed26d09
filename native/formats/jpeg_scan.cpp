#include "formats/jpeg_scan.h"

namespace vispipe::jpeg {
namespace {

constexpr u32 END_OF_BAND = 64;  // an advance that leaves any band
// A block's symbols are read with no look at the data's end, so this many zeros follow it.
constexpr i64 PADDING_BYTES = 64 * 4 + 16;
constexpr u32 WINDOW_BITS = 57;
constexpr u64 EACH_BYTE = 0x0101010101010101;

// Gives WINDOW_BITS or more of a stream, with the bit at `position` on top.
u64 window_at(const u8* stream, u32 position) {
  const u8* at = stream + position / 8;
  // Compilers make this one load.
  const u64 bits = u64(at[0]) << 56 | u64(at[1]) << 48 | u64(at[2]) << 40 | u64(at[3]) << 32 |
                   u64(at[4]) << 24 | u64(at[5]) << 16 | u64(at[6]) << 8 | u64(at[7]);
  return bits << position % 8;
}

// Gives the last `count` of a window's first `length` bits.
u32 last_bits(u64 window, u32 length, u32 count) {
  return u32(window >> (64 - length)) & ((1u << count) - 1);
}

// Gives the number of blocks that an END_OF_BAND ends.
u32 run_length(u64 window, Symbol symbol) {
  return (1u << symbol.size) + last_bits(window, symbol.length, symbol.size);
}

// The processors that the wheels are built for need not have an instruction for this.
u32 count_ones(u64 bits) {
  bits -= bits >> 1 & 0x55 * EACH_BYTE;
  bits = (bits & 0x33 * EACH_BYTE) + (bits >> 2 & 0x33 * EACH_BYTE);
  return u32(((bits + (bits >> 4)) & 0x0F * EACH_BYTE) * EACH_BYTE >> 56);
}

// For each value of a byte: the places of its ones, from the lowest, and their number.
struct Ones {
  u8 places[256][8] = {}, counts[256] = {};

  constexpr Ones() {
    for (u32 byte = 0; byte < 256; byte++) {
      for (u8 place = 0; place < 8; place++) {
        if (byte >> place & 1) places[byte][counts[byte]++] = place;
      }
    }
  }
};
constexpr Ones ONES;

// Lists the places of a word's ones, and then sixteen that lie beyond it. Gives the list's end.
u8* list_ones(u64 bits, u8* list) {
  for (u32 i = 0; i < 8; i++) {
    const u8 byte = u8(bits >> 8 * i);
    const u64 places = load<u64>(ONES.places[byte]) + 8 * i * EACH_BYTE;
    std::memcpy(list, &places, 8);
    list += ONES.counts[byte];
  }
  std::memset(list, 64, 16);
  return list;
}

}  // namespace

Symbol Code::meaning(u32 symbol, u32 code_length) const {
  const u32 zeros = symbol >> 4, size = symbol & 15;
  if (is_dc) return {u8(code_length + size), 1, u8(size), 1};
  if (size || zeros == 15) return {u8(code_length + size), u8(zeros + 1), u8(size), 1};
  return {u8(code_length + zeros), END_OF_BAND, u8(zeros), 1};
}

bool Code::read(Bytes file, u32 place, const Header& scan) {
  is_dc = scan.first == 0;
  symbols = file.part(place + 16, 256);
  // Larger values are not in the table, so that only a search need check for them.
  const u32 largest = is_dc ? 15 : scan.is_refinement ? 1 : 15 - scan.shift;
  Symbol* entry = table;
  u32 next = 0, count = 0;
  for (u32 length = 1; length <= 16; length++, next *= 2) {
    const u32 more = u8(file.number(place + length - 1));
    offsets[length - 1] = i32(count - next);
    next += more;
    if (next >= 1u << length) return false;
    limits[length - 1] = next << (16 - length);
    for (u32 i = count; i < count + more && length <= BITS; i++) {
      const Symbol symbol = meaning(u8(symbols.number(i)), length);
      const u32 entries = 1 << (BITS - length);
      if (symbol.advance != END_OF_BAND) {
        entry = std::fill_n(entry, entries, symbol.size <= largest ? symbol : Symbol{});
      } else if (symbol.length <= BITS && symbol.size < 8) {
        for (u32 run = 1 << symbol.size; run < 2u << symbol.size; run++) {
          const Symbol ending{symbol.length, END_OF_BAND, 0, u8(run)};
          entry = std::fill_n(entry, entries >> symbol.size, ending);
        }
      } else {
        entry = std::fill_n(entry, entries, Symbol{});
      }
    }
    count += more;
  }
  std::fill(entry, std::end(table), Symbol{});
  return true;
}

Symbol Code::search(u64 window) const {
  for (u32 length = 1; length <= 16; length++) {
    if (window >> 48 >= limits[length - 1]) continue;
    const i32 index = offsets[length - 1] + i32(window >> (64 - length));
    return meaning(u8(symbols.number(index)), length);
  }
  return {};
}

ScanIndexer::ScanIndexer(Bytes file, const Header& scan, void* index) : scan(scan), index(index) {
  unstuff(file.part(scan.start, scan.limit - 2 - scan.start));
  if (segment_ends.size() < scan.segments) status = DAMAGED;
  for (u32 set = 0; set < scan.sets; set++) {
    if (!codes[set].read(file, scan.codes[set][scan.first != 0], scan)) status = UNUSUAL;
  }
  if (scan.first && !scan.is_refinement) std::fill_n(static_cast<u32*>(index), scan.blocks, IN_RUN);
}

// Within a scan's data, FF is followed by a stuffed zero or by the rest of a restart marker.
void ScanIndexer::unstuff(Bytes data) {
  stream.reset(new u8[data.size() + PADDING_BYTES]);
  u8* to = stream.get();
  for (i64 at = 0; at < data.size();) {
    const i64 mark = least(data.data.find('\xFF', at), data.data.size());
    std::memcpy(to, data.data.data() + at, mark - at);
    to += mark - at, at = mark + 2;
    const i64 next = data.number(mark + 1);
    if (next == 0) *to++ = 0xFF;
    else if (next != SILENT) segment_ends.push_back(8 * u32(to - stream.get()));
  }
  segment_ends.push_back(8 * u32(to - stream.get()));
  std::memset(to, 0, PADDING_BYTES);
}

i32 ScanIndexer::pass_to(u32 target, u64* masks) {
  while (!status && block < target) {
    const u32 interval_end = least((segment + 1) * scan.interval * scan.mcu_blocks, scan.blocks);
    const u32 stop = least(target, interval_end);
    status = scan.is_refinement ? pass_refinements(stop, masks)
             : scan.first       ? pass_first_bits(stop, masks)
                                : pass_dc_values(stop);
    if (status || block < interval_end) break;
    // Nothing but the padding of a byte may be left.
    if (block > interval_end || run || segment_ends[segment] - position >= 8) status = DAMAGED;
    position = segment_ends[segment++];
    std::fill_n(dc_values, 3, 0);
  }
  return status;
}

// The loops below keep their state in local variables, which a store to memory cannot change.
// A symbol is looked up in the window before it, shifted, while its own window is still loading.

i32 ScanIndexer::pass_dc_values(u32 stop) {
  const u8* const bits = stream.get();
  const u32 end = segment_ends[segment];
  i16* out = static_cast<i16*>(index) + block;
  u32 at = position;
  u64 ahead = window_at(bits, at);
  for (; block < stop; block += scan.mcu_blocks) {
    for (u32 c = 0; c < 3; c++) {
      const Part part = scan.parts[c];
      const Code& code = codes[part.set];
      i32 value = dc_values[c];
      for (u32 left = part.across * part.down; left; left--) {
        const u64 window = window_at(bits, at);
        Symbol symbol = code.look_up(ahead);
        if (!symbol.blocks) symbol = code.search(window);
        if (!symbol.length || (at += symbol.length) > end) return DAMAGED;
        ahead = window << symbol.length;
        const i32 ones = (1 << symbol.size) - 1;
        const i32 coded = i32(last_bits(window, symbol.length, symbol.size));
        value += coded - (ones & -i32(coded <= ones >> 1));
        if (value != i16(value)) return OUT_OF_RANGE;
        *out++ = i16(value);
      }
      dc_values[c] = value;
    }
  }
  position = at;
  return DECODED;
}

// A block has few symbols, and nothing predicts which is its last. So no branch depends on that.
i32 ScanIndexer::pass_first_bits(u32 stop, u64* masks) {
  const u8* const bits = stream.get();
  u32* const positions = static_cast<u32*>(index);
  const u32 end = segment_ends[segment], before = scan.first - 1, last = scan.last;
  u32 at = position, start = at, number = block, k = before;  // k is the last coefficient passed
  u64 ahead = window_at(bits, at);
  while (number < stop) {
    const u64 window = window_at(bits, at);
    Symbol symbol = codes[0].look_up(ahead);
    u32 blocks = symbol.blocks;
    if (!blocks) {
      symbol = codes[0].search(window), blocks = 1;
      if (!symbol.length) return DAMAGED;
      if (symbol.advance == END_OF_BAND) blocks = run_length(window, symbol), symbol.size = 0;
      // libjpeg keeps 16 bits, and so could take a larger value for a zero.
      if (symbol.size + scan.shift > 15) return OUT_OF_RANGE;
    }
    ahead = window << symbol.length;
    at += symbol.length, k += symbol.advance;
    const u32 sets = symbol.size != 0;
    if (at > end || (k & -sets) > last) return DAMAGED;
    positions[number] = start;
    masks[number] |= u64(sets) << k % 64;
    const u32 ends = -u32(k >= last);
    number += blocks & ends;
    k ^= (k ^ before) & ends;
    start ^= (start ^ at) & ends;
  }
  position = at, block = number;
  return DECODED;
}

// A symbol passes some zeros and may set the next. Each other coefficient on the way takes a bit.
// So a list of the block's zeros tells where the next symbol starts.
i32 ScanIndexer::pass_refinements(u32 stop, u64* masks) {
  const u8* const bits = stream.get();
  u32* const positions = static_cast<u32*>(index);
  const u32 end = segment_ends[segment], before = scan.first - 1, last = scan.last;
  const u64 band = ~u64(0) << scan.first & ~u64(0) >> (63 - last);
  u32 at = position, left = run;
  u8 zeros[64 + 16];
  for (u32 number = block; number < stop; number++) {
    u64 mask = masks[number];
    if (left) {
      positions[number] = at | IN_RUN;
      at += count_ones(mask & band), left--;
      continue;
    }
    if (at > end) return DAMAGED;
    positions[number] = at;
    const u8 *const zeros_end = list_ones(~mask & band, zeros), *zero = zeros;
    u64 ahead = window_at(bits, at);
    u32 k = before, taken = 0;  // the last coefficient passed, and the bits that this took
    do {
      const u64 window = window_at(bits, at);
      Symbol symbol = codes[0].look_up(ahead);
      u32 blocks = symbol.blocks;
      if (!blocks || taken > WINDOW_BITS - Code::BITS) {
        symbol = codes[0].search(window);
        if (!symbol.length) return DAMAGED;
        if (symbol.advance == END_OF_BAND) blocks = run_length(window, symbol);
        else if (symbol.size > 1) return DAMAGED;
      }
      if (symbol.advance == END_OF_BAND) {
        at += symbol.length + (last - k) - u32(zeros_end - zero);
        left = blocks - 1;
        break;
      }
      zero += symbol.advance;
      taken = symbol.length + (zero[-1] - k - symbol.advance);
      k = zero[-1], at += taken, ahead = window << taken % 64;
      mask |= u64(symbol.size) << k % 64;
    } while (k < last);
    if (k > last) return DAMAGED;
    masks[number] = mask;
  }
  position = at, block = stop, run = left;
  return DECODED;
}

}  // namespace vispipe::jpeg
