// Finds where each chunk's tokens start, and how many bytes come before them.
//
// A decoder that starts at a wrong bit soon falls into step, if it has the right codes. So each
// chunk is decoded from a guess, and again whenever its predecessor's exit differs from its own
// entry. The same then holds of whole segments, which guess their codes as well.
#include "png/blocks.cuh"

constexpr i64 GUESSED_ROUNDS = 96;  // a segment that needs more waits until its entry is known

// Tiny blocks, or bits that never fall into step, take longer here than on the CPU.
DEVICE i64 rounds_allowed(const Picture& picture) {
  return 64 + picture.stream_bytes / 1024 + picture.size / 32768;
}

// The pass over a segment that fills its record. Every thread has a copy.
struct Counter {
  const Workbench& bench;
  i64 rounds_left;
  Chunk chunk{};
  u32 guessed_bit = 0;  // this thread's entry, in a stretch that began before the segment

  DEVICE bool goes_on() { return rounds_left-- > 0; }
  DEVICE void stored(const u8*, u32, u32) {}

  DEVICE Walked coded(const Stretch& stretch, u32 made) {
    __shared__ u32 exits[THREADS], last, last_exit;
    const u32 t = threadIdx.x, first = stretch.bit / CHUNK_BITS;
    const bool follows = t > first && t <= stretch.last_chunk;
    u32 entry = follows ? t * CHUNK_BITS : stretch.bit;
    Walked walked{};
    for (bool is_stale = follows || t == first;;) {
      if (!goes_on()) return {BROKEN, 0};
      if (is_stale) {
        u32 bit = entry;
        walked = walk<true>(bench, bit, [](bool, u32, u32) {});
        exits[t] = bit;
      }
      if (t == 0) last = stretch.last_chunk;
      __syncthreads();
      // An end among the chunks of the run-in is most likely a wrong guess's.
      if (walked.exit & ENDED && t >= RUN_IN_CHUNKS) atomicMin(&last, t);
      const u32 before = follows ? exits[t - 1] : entry;
      is_stale = before != entry, entry = before;
      __syncthreads();
      if (!__syncthreads_or(is_stale && t <= last)) break;
    }
    const bool is_data = t >= RUN_IN_CHUNKS && t <= last;
    if (t == last) last_exit = walked.exit;
    u32 bytes;
    made += sum_block<THREADS>(is_data ? walked.bytes : 0, bytes);
    if (is_data && follows) chunk = {made, i16(entry % CHUNK_BITS), i16(stretch.block)};
    if (first < RUN_IN_CHUNKS) guessed_bit = entry;
    return {last_exit, bytes};
  }

  // Decodes a segment from the reader's state, and records how.
  DEVICE void count(BlockReader& reader, u32 index) {
    Segment& segment = segments_of(reader.picture)[index];
    chunk = {};
    reader.run(index, *this);
    segment.chunks[threadIdx.x] = chunk;
    if (threadIdx.x != RUN_IN_CHUNKS) return;  // that thread has the segment's own first chunk
    State entry = reader.entry;
    if (guessed_bit) entry.position = reader.origin_of(index) + guessed_bit;
    if (rounds_left < 0) entry.header = FAILED;
    segment.entry = entry, segment.exit = reader.state, segment.bytes = reader.made;
  }
};

// A block for each segment. It assumes the codes of the last header that was found before it.
// With none nearby, the file may be one long Deflate block.
KERNEL(THREADS, 5) png_count(const Decoding args) {
  __shared__ Workbench bench;
  const Picture& picture = picture_of(args, &Picture::first_segment);
  const u32 t = threadIdx.x, index = blockIdx.x - picture.first_segment;
  u64 header = t < index ? segments_of(picture)[index - 1 - t].last_header : 0;
  scan_block<THREADS>(header, header, [](u64 a, u64 b) { return most(a, b); });
  header = most(header, FIRST_HEADER);
  const u64 position = most<i64>(header, BlockReader::origin_of(index));
  BlockReader reader{bench, picture, {position, header}};
  Counter counter{bench, least(rounds_allowed(picture), GUESSED_ROUNDS)};
  counter.count(reader, index);
}

// Checks zlib's two bytes before the Deflate blocks, and reads its checksum after them.
DEVICE bool read_wrapper(Picture& picture, u64 last_bit) {
  const u8* const stream = reinterpret_cast<const u8*>(picture.stream);
  const u64 at = (last_bit + 7) / 8;
  if (at + 4 > picture.stream_bytes) return false;
  for (u32 i = 0; i < 4; i++) picture.checksum = picture.checksum << 8 | stream[at + i];
  const u32 header = stream[0] << 8 | stream[1];
  return (header & 0x8F20) == 0x0800 && header % 31 == 0;
}

DEVICE bool meet(State exit, State entry) {
  return exit.position == entry.position && exit.header == entry.header && exit.header != FAILED;
}

// A block for each file. A segment is true if it was entered as the true one before it was left.
// Any other is decoded again, from there.
KERNEL(THREADS) png_link(const Decoding args) {
  __shared__ Workbench bench;
  Picture& picture = reinterpret_cast<Picture*>(args.pictures)[blockIdx.x];
  Segment* const segments = segments_of(picture);
  const u32 t = threadIdx.x, count = segment_count(picture);
  BlockReader reader{bench, picture, {FIRST_HEADER, FIRST_HEADER}};
  Counter counter{bench, rounds_allowed(picture)};
  u64 made = 0;
  for (u32 done = 0; done < count && reader.state.header != FAILED;) {
    const u32 index = done + t;
    const bool is_linked =
        index < count && meet(t ? segments[index - 1].exit : reader.state, segments[index].entry);
    u32 rest;  // the threads from the first that is not linked
    scan_block<THREADS>(is_linked ? 0 : THREADS - t, rest, [](u32 a, u32 b) { return most(a, b); });
    const u32 linked = THREADS - rest;
    if (linked) {
      u64 bytes;
      const u64 before = sum_block<THREADS, u64>(t < linked ? segments[index].bytes : 0, bytes);
      if (t < linked) segments[index].first_byte = made + before;
      made += bytes, done += linked;
      reader.state = segments[done - 1].exit;
    }
    if (rest && done < count) {
      if (t == 0) segments[done].first_byte = made;
      counter.count(reader, done++);
      made += reader.made;
    }
  }
  if (t) return;
  const bool is_whole = reader.state.header == FINISHED && made == picture.size;
  if (is_whole && read_wrapper(picture, reader.state.position)) return;
  picture.status = counter.rounds_left < 0 ? TOO_SLOW : DAMAGED;
}
