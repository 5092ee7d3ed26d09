// From files to plain bit streams. In the data, FF 00 stands for FF, FF D0..D7 ends a
// restart interval, and any other marker ends the scan. A block does a tile, and a thread 16 bytes.

constexpr u32 NO_END = 0xFFFFFFFF;
static_assert(TILE_BYTES == 16 * THREADS);

struct Tile {
  u32 kept, restarts;  // in this tile; after `jpeg_measure`, in those before it
  u32 end;             // where the scan ends, if that is in this tile; then, for the whole scan
};
static_assert(sizeof(Tile) == TILE_RECORD_BYTES);

// Where in the file a scan's first tile begins.
DEVICE u32 origin(const Stream& stream) { return stream.header.start & -16; }

// A thread's bytes, and a bit for each that is data, starts a restart marker, or ends the scan.
struct Bytes {
  u32 at, words[4] = {}, kept = 0, restarts = 0, ends = 0;

  DEVICE Bytes(const Stream& stream) {
    const u32 scan = stream.header.start, size = stream.header.limit;
    at = origin(stream) + (blockIdx.x - stream.scan.first_tile) * TILE_BYTES + threadIdx.x * 16;
    if (at >= size) return;
    const uint4 vector = *reinterpret_cast<const uint4*>(stream.bytes() + at);
    words[0] = vector.x, words[1] = vector.y, words[2] = vector.z, words[3] = vector.w;
    const u32 present = below(size) & ~below(scan);
    u32 marks = 0;
#pragma unroll
    for (i32 i = 0; i < 16; i++) marks |= (byte(i) == 0xFF) << i;
    marks &= present;
    kept = present & ~(marks << 1 | (at > scan && stream.bytes()[at - 1] == 0xFF));
    for (; marks; marks &= marks - 1) {
      const u32 i = __ffs(marks) - 1, next = at + i + 1 < size ? stream.bytes()[at + i + 1] : 0xFF;
      if (next != 0) kept &= ~(1u << i);
      if (next / 8 == 0xD0 / 8) restarts |= 1u << i;
      else if (next != 0) ends |= 1u << i;
    }
  }

  DEVICE u32 byte(i32 i) const { return byte_of(words[i / 4], i % 4); }
  DEVICE u32 below(u32 offset) const { return (1u << (clamp(offset, at, at + 16) - at)) - 1; }

  // Drops what lies past `end`, and gives the two counts in the halves of a word.
  DEVICE u32 count_before(u32 end) {
    kept &= below(end);
    restarts &= below(end);
    return __popc(kept) | __popc(restarts) << 16;
  }
};

KERNEL(THREADS) jpeg_count(const Decoding args) {
  __shared__ u32 end;
  if (threadIdx.x == 0) end = NO_END;
  const Stream stream = Stream::of_block(args, &Scan::first_tile);
  if (stream.block_skips()) return;
  Bytes bytes(stream);
  if (bytes.ends) atomicMin(&end, bytes.at + __ffs(bytes.ends) - 1);
  __syncthreads();
  u32 counts;
  sum_block<THREADS>(bytes.count_before(end), counts);
  if (threadIdx.x == 0) {
    reinterpret_cast<Tile*>(args.tiles)[blockIdx.x] = {counts & 0xFFFF, counts >> 16, end};
  }
}

// A block for each scan turns the tiles' counts into offsets, and checks how the scan ends.
KERNEL(THREADS) jpeg_measure(const Decoding args) {
  const Stream stream(args, blockIdx.x);
  if (stream.block_skips()) return;
  __shared__ u32 end;
  Tile* tiles = reinterpret_cast<Tile*>(args.tiles) + stream.scan.first_tile;
  const i32 count = (stream.header.limit - origin(stream)) / TILE_BYTES + 1;
  if (threadIdx.x == 0) end = NO_END;
  __syncthreads();
  for (i32 i = threadIdx.x; i < count; i += THREADS) {
    if (tiles[i].end != NO_END) atomicMin(&end, tiles[i].end);
  }
  __syncthreads();
  // The host has read what follows a progressive scan.
  const bool has_marker = end < stream.header.limit - 1;
  if (!has_marker || (!PROGRESSIVE && stream.bytes()[end + 1] != 0xD9)) {
    return stream.reject(DAMAGED);
  }

  const i32 last = (end - origin(stream)) / TILE_BYTES;
  u64 carried = 0;
  for (i32 i = threadIdx.x; i < (count + THREADS - 1) / THREADS * THREADS; i += THREADS) {
    u64 total;
    const u64 tile_counts = i <= last ? tiles[i].kept | u64(tiles[i].restarts) << 32 : 0;
    const u64 before = carried + sum_block<THREADS>(tile_counts, total);
    if (i < count) tiles[i] = {u32(before), u32(before >> 32), end};
    carried += total;
  }
  const u32 bytes = u32(carried);
  if (threadIdx.x == 0) {
    stream.tables.stream_bytes = bytes;
    stream.words[bytes / 4] = 0;  // the last word may be only partly written
    stream.segment_ends()[stream.header.segments - 1] = 8 * bytes;
  }
  if (carried >> 32 < stream.header.segments - 1) stream.reject(DAMAGED);
}

KERNEL(THREADS) jpeg_unstuff(const Decoding args) {
  __shared__ u8 packed[TILE_BYTES];
  const Stream stream = Stream::of_block(args, &Scan::first_tile);
  if (stream.block_skips()) return;
  const Tile tile = reinterpret_cast<const Tile*>(args.tiles)[blockIdx.x];
  Bytes bytes(stream);
  u32 total;
  const u32 before = sum_block<THREADS>(bytes.count_before(tile.end), total);
  const u32 first = before & 0xFFFF;

  u32 segment = tile.restarts + (before >> 16);
  for (u32 marks = bytes.restarts; marks; marks &= marks - 1, segment++) {
    const u32 i = __ffs(marks) - 1;
    if (segment + 1 >= stream.header.segments) {
      // Some encoders end the last interval with a marker too. Elsewhere it cuts the data short.
      if (bytes.at + i + 2 != tile.end) stream.reject(DAMAGED);
      continue;
    }
    const u8* marker = stream.bytes() + bytes.at + i;
    const bool is_empty =
        bytes.at + i == stream.header.start || (marker[-2] == 0xFF && marker[-1] != 0);
    if (is_empty || marker[1] != 0xD0 + segment % 8) stream.reject(DAMAGED);
    stream.segment_ends()[segment] = 8 * (tile.kept + first + __popc(bytes.kept & ((1u << i) - 1)));
  }

  u32 next = first;
#pragma unroll
  for (i32 i = 0; i < 16; i++) {
    if (bytes.kept >> i & 1) packed[next++] = bytes.byte(i);
  }
  __syncthreads();
  u8* target = reinterpret_cast<u8*>(stream.words);
  for (u32 i = threadIdx.x; i < (total & 0xFFFF); i += THREADS) {
    target[(tile.kept + i) ^ 3] = packed[i];
  }
}
