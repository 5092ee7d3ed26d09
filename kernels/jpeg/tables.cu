// Builds the look-up tables of each scan from the Huffman tables in its file.

// Whether the table is one that libjpeg accepts.
DEVICE bool read_code(const u8* table, bool is_dc, Code& code) {
  u32 next = 0, count = 0;
  bool valid = true;
  for (i32 i = 0; i < 16; i++) {
    if (threadIdx.x == 0) code.offsets[i] = count - next;
    next += table[i];
    count += table[i];
    if (threadIdx.x == 0) code.limits[i] = next << (15 - i);
    valid &= next < 2u << i;  // no code may be all ones
    next *= 2;
  }
  static_assert(THREADS == 256);
  const u8 symbol = threadIdx.x < count ? table[16 + threadIdx.x] : 0;
  code.symbols[threadIdx.x] = symbol;
  return valid && !(is_dc && symbol > 15);
}

// The entry for every window that starts with the `bits` bits of `index`.
DEVICE u32 lookup_entry(const Code& code, u32 index, u32 bits, bool is_dc) {
  const u32 window = index << (32 - bits), first = code.decode(window, is_dc);
  if (step_length(first) - value_size(first) > bits) return 0;
  u32 length = step_length(first), advance = step_advance(first);
  while (!is_dc && length < bits && advance < END_OF_BLOCK) {
    const u32 next = code.decode(window << length, false);
    const bool shown = length + step_length(next) - value_size(next) <= bits;
    const bool is_run = step_advance(next) == END_OF_BLOCK && value_size(next);
    if (!shown || is_run || (advance + step_advance(next)) % END_OF_BLOCK >= 64) break;
    length += step_length(next);
    advance += step_advance(next);
  }
  return (first & ~(0x1FFFu << 13)) | make_step(length, advance) << 13;
}

// The position in the block of each coefficient in zig-zag order.
DEVICE constexpr u32 natural_order(i32 k) {
  const bool mirrored = k >= 36;
  i32 along = mirrored ? 63 - k : k, diagonal = 0;
  while (along > diagonal) along -= ++diagonal;
  const i32 row = diagonal % 2 ? along : diagonal - along, position = row * 8 + diagonal - row;
  return mirrored ? 63 - position : position;
}

// Three blocks for each scan. Each builds one set of Huffman tables, and in a file's first scan
// one component's quantisers.
KERNEL(THREADS) jpeg_tables(const Decoding args) {
  __shared__ Code codes[2];
  const i32 index = blockIdx.x / 3, part = blockIdx.x % 3;
  const Stream stream(args, index);
  const u32 t = threadIdx.x;
  if (index == stream.first_scan && part < stream.frame.component_count && t < 64) {
    const u8* table = stream.bytes() + stream.frame.components[part].quantisers;
    const u32 factor = table[0] & 16 ? table[1 + 2 * t] << 8 | table[2 + 2 * t] : table[1 + t];
    stream.tables.quantisers[part][t] = factor << 8 | natural_order(t);
  }

  if (part >= i32(stream.header.sets)) return;
  const u32 dc = stream.header.codes[part][0], ac = stream.header.codes[part][1];
  const bool valid = (!dc || read_code(stream.bytes() + dc, true, codes[0])) &
                     (!ac || read_code(stream.bytes() + ac, false, codes[1]));
  if (__syncthreads_or(!valid)) return stream.reject(UNUSUAL);
  if (t < sizeof codes / 4) {
    reinterpret_cast<u32*>(stream.tables.codes[part])[t] = reinterpret_cast<u32*>(codes)[t];
  }
  u32* entries = stream.tables.lookups[part].entries;
  const u32 from = dc ? 0 : Lookups::AC, to = ac ? Lookups::ENTRIES : Lookups::AC;
  for (u32 i = from + t; i < to; i += THREADS) {
    const bool is_dc = i < Lookups::AC, is_long = i >= Lookups::LONG_AC;
    const u32 prefix = is_dc ? i : is_long ? i - Lookups::ENTRIES + 65536 : i - Lookups::AC;
    const u32 bits = is_dc ? DC_BITS : is_long ? 16 : AC_BITS;
    entries[i] = lookup_entry(codes[!is_dc], prefix, bits, is_dc);
  }
}
