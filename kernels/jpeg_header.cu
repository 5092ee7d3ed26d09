// Reads the header and builds the tables. It accepts nothing that libjpeg would refuse or read
// another way. The host has checked the frame header, which is the first one that the walk meets.

// Walks the segments up to the scan, and gives a verdict.
DEVICE u32 read_header(const Image& image, Header& header) {
  const u8* bytes = image.bytes();
  const auto pair = [&](u32 at) { return u32(bytes[at]) << 8 | bytes[at + 1]; };
  const auto starts_with = [&](u32 at, const char* five) {
    bool same = true;
    for (i32 i = 0; i < 5; i++) same &= bytes[at + i] == five[i];
    return same;
  };
  u32 quantisers[4] = {}, codes[2][4] = {}, frame = 0, interval = 0, at, end = 2;
  bool jfif = false;
  i32 adobe = -1;

  for (i32 segment = 0;; segment++) {
    if (segment == MAX_SEGMENTS || end + 4 > image.file.size) return UNUSUAL;
    const u32 marker = pair(end), length = pair(end + 2);
    at = end + 4;
    end += 2 + length;
    if (length < 2 || end >= image.file.size) return UNUSUAL;
    if (marker == 0xFFDA) break;
    if (marker == 0xFFC4) {
      while (at < end) {
        if (at + 17 > end || bytes[at] & 0xEC) return UNUSUAL;
        u32 symbols = 0;
        for (i32 i = 1; i <= 16; i++) symbols += bytes[at + i];
        if (symbols > 256) return UNUSUAL;
        codes[bytes[at] >> 4][bytes[at] & 3] = at + 1;
        at += 17 + symbols;
      }
    } else if (marker == 0xFFDB) {
      for (; at < end; at += bytes[at] & 16 ? 129 : 65) {
        if (bytes[at] & 0xEC) return UNUSUAL;
        quantisers[bytes[at] & 3] = at;
      }
    } else if ((marker == 0xFFC0 || marker == 0xFFC1) && !frame) {
      frame = at;
    } else if (marker == 0xFFDD && length == 4) {
      interval = pair(at);
    } else if (marker == 0xFFE0) {
      jfif |= length >= 16 && starts_with(at, "JFIF");
    } else if (marker == 0xFFEE) {
      if (length >= 14 && starts_with(at, "Adobe")) adobe = bytes[at + 11];
    } else if (marker == 0xFFE1) {
      if (frame) return UNUSUAL;  // it may hold an orientation that the host did not see
    } else if (marker >> 4 != 0xFFE && marker != 0xFFFE) {
      return UNUSUAL;
    }
    if (at > end) return UNUSUAL;
  }

  const u32 count = image.frame.component_count;
  if (!frame || at == end) return UNUSUAL;
  if (bytes[at] < count) return SEVERAL_SCANS;
  if (bytes[at] != count || end - at != 4 + 2 * count) return UNUSUAL;
  if (bytes[end - 3] != 0 || bytes[end - 2] != 63 || bytes[end - 1] != 0) return UNUSUAL;

  u32 names = 0;
  header.sets = header.pattern = 0;
  for (u32 c = 0; c < count; c++) {
    const u8 *declared = bytes + frame + 6 + 3 * c, *scanned = bytes + at + 1 + 2 * c;
    if (declared[0] != scanned[0] || declared[2] > 3 || scanned[1] & 0xCC) return UNUSUAL;
    names = names << 8 | declared[0];
    const u32 dc = codes[0][scanned[1] >> 4], ac = codes[1][scanned[1] & 3];
    header.quantisers[c] = quantisers[declared[2]];
    if (!dc || !ac || !header.quantisers[c]) return UNUSUAL;
    u32 set = 0;
    while (set < header.sets && (header.codes[set][0] != dc || header.codes[set][1] != ac)) set++;
    header.sets = most(header.sets, set + 1);
    header.codes[set][0] = dc, header.codes[set][1] = ac;
    header.set_of[c] = set;
    const Component& component = image.frame.components[c];
    for (i32 i = 0; i < component.across * component.down; i++) {
      header.pattern |= set << 2 * (component.first_in_mcu + i);
    }
  }
  // With one set of tables the bits cannot tell one block of an MCU from another. A decoder's
  // state must not either, or it would never synchronise.
  header.period = header.sets == 1 ? 1 : image.frame.mcu_blocks;
  const u32 mcus = image.frame.blocks / image.frame.mcu_blocks;
  header.scan = end;
  header.interval = interval ? least(interval, mcus) : mcus;
  header.segments = (mcus - 1) / header.interval + 1;
  header.is_rgb = !jfif && (adobe < 0 ? names == ('R' << 16 | 'G' << 8 | 'B') : adobe == 0);
  return 0;
}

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
    if (!shown || (advance + step_advance(next)) % END_OF_BLOCK >= 64) break;
    length += step_length(next);
    advance += step_advance(next);
  }
  return (first & ~(0x1FFFu << 13)) | make_step(length, advance) << 13;
}

// The position in the block of each coefficient in zig-zag order.
DEVICE u32 natural_order(i32 k) {
  const bool mirrored = k >= 36;
  i32 along = mirrored ? 63 - k : k, diagonal = 0;
  while (along > diagonal) along -= ++diagonal;
  const i32 row = diagonal % 2 ? along : diagonal - along, position = row * 8 + diagonal - row;
  return mirrored ? 63 - position : position;
}

// Three blocks for each image. Each reads the header, then builds one component's quantisers and
// one set of Huffman tables.
KERNEL(THREADS) jpeg_header(const Decoding args) {
  __shared__ Header header;
  __shared__ Code codes[2];
  const Image image(args, blockIdx.x / 3);
  const u32 part = blockIdx.x % 3, t = threadIdx.x;
  if (part >= u32(image.frame.component_count)) return;
  const u32 verdict = t == 0 ? read_header(image, header) : 0;
  if (verdict) image.reject(verdict);
  if (__syncthreads_or(verdict)) return;
  if (part == 0 && t == 0) image.tables.header = header;
  if (t < 64) {
    const u8* table = image.bytes() + header.quantisers[part];
    const u32 factor = table[0] & 16 ? table[1 + 2 * t] << 8 | table[2 + 2 * t] : table[1 + t];
    image.tables.quantisers[part][t] = factor << 8 | natural_order(t);
  }

  if (part >= header.sets) return;
  const bool valid = read_code(image.bytes() + header.codes[part][0], true, codes[0]) &
                     read_code(image.bytes() + header.codes[part][1], false, codes[1]);
  if (__syncthreads_or(!valid)) return image.reject(UNUSUAL);
  if (t < sizeof codes / 4) {
    reinterpret_cast<u32*>(image.tables.codes[part])[t] = reinterpret_cast<u32*>(codes)[t];
  }
  u32* entries = image.tables.lookups[part].entries;
  for (u32 i = t; i < Lookups::ENTRIES; i += THREADS) {
    const bool is_dc = i < Lookups::AC, is_long = i >= Lookups::LONG_AC;
    const u32 index = is_dc ? i : is_long ? i - Lookups::ENTRIES + 65536 : i - Lookups::AC;
    const u32 bits = is_dc ? DC_BITS : is_long ? 16 : AC_BITS;
    entries[i] = lookup_entry(codes[!is_dc], index, bits, is_dc);
  }
}
