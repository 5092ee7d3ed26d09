// From files to tables and plain bit streams. In the data, FF 00 stands for FF, FF D0..D7 ends a
// restart interval, and any other marker ends the scan. A block does a tile, and a thread 16 bytes.

constexpr u32 NO_END = 0xFFFFFFFF;
static_assert(TILE_BYTES == 16 * THREADS);

struct Tile {
  u32 kept, restarts;  // in this tile; after `jpeg_prepare`, in those before it
  u32 end;             // where the scan ends, if that is in this tile; then, for the whole file
};
static_assert(sizeof(Tile) == TILE_RECORD_BYTES);

// A thread's bytes, and a bit for each that is data, starts a restart marker, or ends the scan.
struct Bytes {
  u32 at, words[4] = {}, kept = 0, restarts = 0, ends = 0;

  DEVICE Bytes(const Image& image) {
    const u32 scan = image.file.scan, size = image.file.size;
    at = scan / 16 * 16 + (blockIdx.x - image.file.first_tile) * TILE_BYTES + threadIdx.x * 16;
    if (at >= size) return;
    const uint4 vector = *reinterpret_cast<const uint4*>(image.bytes() + at);
    words[0] = vector.x, words[1] = vector.y, words[2] = vector.z, words[3] = vector.w;
    const u32 present = below(size) & ~below(scan);
    u32 marks = 0;
#pragma unroll
    for (i32 i = 0; i < 16; i++) marks |= (byte(i) == 0xFF) << i;
    marks &= present;
    kept = present & ~(marks << 1 | (at > scan && image.bytes()[at - 1] == 0xFF));
    for (; marks; marks &= marks - 1) {
      const u32 i = __ffs(marks) - 1, next = at + i + 1 < size ? image.bytes()[at + i + 1] : 0xFF;
      if (next != 0) kept &= ~(1u << i);
      if (next / 8 == 0xD0 / 8) restarts |= 1u << i;
      else if (next != 0) ends |= 1u << i;
    }
  }

  DEVICE u32 byte(i32 i) const { return words[i / 4] >> i % 4 * 8 & 255; }
  DEVICE u32 below(u32 offset) const { return (1u << (clamp(offset, at, at + 16) - at)) - 1; }

  // Drops what lies past `end`, and gives the two counts in the halves of a word.
  DEVICE u32 count_before(u32 end) {
    kept &= below(end);
    restarts &= below(end);
    return __popc(kept) | __popc(restarts) << 16;
  }
};

KERNEL(THREADS) jpeg_count(const Decoding args) {
  __shared__ u32 end, counts;
  if (threadIdx.x == 0) end = NO_END, counts = 0;
  Bytes bytes(Image::of_block(args, &File::first_tile));
  __syncthreads();
  if (bytes.ends) atomicMin(&end, bytes.at + __ffs(bytes.ends) - 1);
  __syncthreads();
  atomicAdd(&counts, bytes.count_before(end));
  __syncthreads();
  if (threadIdx.x == 0) {
    reinterpret_cast<Tile*>(args.tiles)[blockIdx.x] = {counts & 0xFFFF, counts >> 16, end};
  }
}

// Whether the table is one that libjpeg accepts. The host has checked that it lies in the file.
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

DEVICE u32 lookup_entry(const Code& code, u32 index, u32 bits, bool is_dc) {
  const u32 window = index << (32 - bits), first = code.decode<1>(window, is_dc);
  if (step_length(first) - value_size(first) > bits) return 0;
  u32 length = step_length(first), advance = step_advance(first);
  while (!is_dc && length < bits && advance < END_OF_BLOCK) {
    const u32 next = code.decode<1>(window << length, false);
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

DEVICE bool build_tables(const Image& image, i32 component) {
  __shared__ Code codes[2];
  const i32* offsets = image.file.tables + 3 * component;
  const i32 t = threadIdx.x;
  const bool valid = read_code(image.bytes() + offsets[1], true, codes[0]) &
                     read_code(image.bytes() + offsets[2], false, codes[1]);
  if (__syncthreads_or(!valid)) return false;
  Lookups& lookups = image.tables.lookups[component];
  for (i32 i = t; i < 1 << DC_BITS; i += THREADS) {
    lookups.dc[i] = lookup_entry(codes[0], i, DC_BITS, true);
  }
  for (i32 i = t; i < 1 << AC_BITS; i += THREADS) {
    lookups.ac[i] = lookup_entry(codes[1], i, AC_BITS, false);
  }
  if (t < i32(sizeof codes / 4)) {
    reinterpret_cast<u32*>(image.tables.codes[component])[t] = reinterpret_cast<u32*>(codes)[t];
  }
  if (t < 64) {
    const u8* table = image.bytes() + offsets[0];
    const u32 factor = table[0] & 16 ? table[1 + 2 * t] << 8 | table[2 + 2 * t] : table[1 + t];
    image.tables.quantisers[component][t] = factor << 8 | natural_order(t);
  }
  return true;
}

// Turns the tiles' counts into offsets, and says whether the scan ends as it should.
DEVICE bool place_tiles(const Decoding& args, const Image& image) {
  __shared__ u32 end;
  Tile* tiles = reinterpret_cast<Tile*>(args.tiles) + image.file.first_tile;
  const i32 count = image.file.tiles;
  if (threadIdx.x == 0) end = NO_END;
  __syncthreads();
  for (i32 i = threadIdx.x; i < count; i += THREADS) {
    if (tiles[i].end != NO_END) atomicMin(&end, tiles[i].end);
  }
  __syncthreads();
  if (end >= image.file.size - 1 || image.bytes()[end + 1] != 0xD9) return false;

  const i32 last = (end - image.file.scan / 16 * 16) / TILE_BYTES;
  u64 carried = 0;
  for (i32 i = threadIdx.x; i < (count + THREADS - 1) / THREADS * THREADS; i += THREADS) {
    u64 total;
    const u64 own = i <= last ? tiles[i].kept | u64(tiles[i].restarts) << 32 : 0;
    const u64 before = carried + sum_block<THREADS>(own, total);
    if (i < count) tiles[i] = {u32(before), u32(before >> 32), end};
    carried += total;
  }
  const u32 bytes = u32(carried);
  if (threadIdx.x == 0) {
    image.tables.stream_bytes = bytes;
    image.stream(args)[bytes / 4] = 0;  // the last word may be only partly written
    image.segment_ends()[image.frame.segments - 1] = 8 * bytes;
  }
  return carried >> 32 >= u64(image.frame.segments - 1);
}

// Four blocks for each image: one for each component's tables, and one for the tiles.
KERNEL(THREADS) jpeg_prepare(const Decoding args) {
  const Image image(args, blockIdx.x / 4);
  const i32 part = blockIdx.x % 4;
  if (part < 3 && part >= image.frame.component_count) return;
  const bool valid = part == 3 ? place_tiles(args, image) : build_tables(image, part);
  if (!valid && threadIdx.x == 0) image.reject(DAMAGED);
}

KERNEL(THREADS) jpeg_unstuff(const Decoding args) {
  __shared__ u8 packed[TILE_BYTES];
  const Image image = Image::of_block(args, &File::first_tile);
  if (image.block_skips()) return;
  const Tile tile = reinterpret_cast<const Tile*>(args.tiles)[blockIdx.x];
  Bytes bytes(image);
  u32 total;
  const u32 before = sum_block<THREADS>(bytes.count_before(tile.end), total);
  const u32 first = before & 0xFFFF;

  u32 segment = tile.restarts + (before >> 16);
  for (u32 marks = bytes.restarts; marks; marks &= marks - 1, segment++) {
    if (segment + 1 >= u32(image.frame.segments)) break;
    const u32 i = __ffs(marks) - 1;
    const u8* marker = image.bytes() + bytes.at + i;
    const bool is_empty =
        bytes.at + i == image.file.scan || (marker[-2] == 0xFF && marker[-1] != 0);
    if (is_empty || marker[1] != 0xD0 + segment % 8) image.reject(DAMAGED);
    image.segment_ends()[segment] = 8 * (tile.kept + first + __popc(bytes.kept & ((1u << i) - 1)));
  }

  u32 next = first;
#pragma unroll
  for (i32 i = 0; i < 16; i++) {
    if (bytes.kept >> i & 1) packed[next++] = bytes.byte(i);
  }
  __syncthreads();
  u8* stream = reinterpret_cast<u8*>(image.stream(args));
  for (u32 i = threadIdx.x; i < (total & 0xFFFF); i += THREADS) {
    stream[(tile.kept + i) ^ 3] = packed[i];
  }
}
