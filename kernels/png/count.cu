// Finds where each chunk's tokens start, and how many bytes come before them.
//
// A decoder that starts at a wrong bit soon falls into step, if it has the right codes. So each
// chunk is decoded from a guess, and again whenever its predecessor's exit differs from its own
// entry. The same then holds of whole segments, which guess their codes as well.
#include "png/blocks.cuh"

constexpr i64 GUESSED_ROUNDS = 128;  // a segment that needs more waits until its entry is known
constexpr u32 PLAIN_ROUNDS = 12;     // nearly every stretch is in step by then
constexpr u32 MAX_CATCH_UP = 8;      // segments

// Some bits hardly ever fall into step, such as those of noise or of a blank page, and the truth
// would advance by one chunk in each round. For those, each chunk is decoded from all its first
// bits. One thread can then follow the truth through many chunks.
struct Survey {
  static constexpr u32 BITS = 16;
  u8 overshoots[THREADS][BITS];  // how far past its end a chunk is left, for each entry

  DEVICE void make(const Workbench& bench) {
#pragma unroll 1
    for (u32 i = 0; i < BITS; i++) {
      u32 bit = threadIdx.x * CHUNK_BITS + i;
      walk<true>(bench, bit, [](bool, u32, u32) {});
      overshoots[threadIdx.x][i] = bit % CHUNK_BITS;
    }
  }

  // Has each exit follow from the one before, where the survey knows it.
  DEVICE void follow(u32* exits, u32 first, u32 last) const {
#pragma unroll 1
    for (u32 chunk = first; chunk <= last; chunk++) {
      const u32 i = exits[chunk - 1] - chunk * CHUNK_BITS;
      if (i < BITS) exits[chunk] = (chunk + 1) * CHUNK_BITS + overshoots[chunk][i];
    }
  }
};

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
    __shared__ Survey survey;
    const u32 t = threadIdx.x, first = stretch.bit / CHUNK_BITS;
    const bool follows = t > first && t <= stretch.last_chunk;
    u32 entry = follows ? t * CHUNK_BITS : stretch.bit;
    Walked walked{};
    bool is_stale = follows || t == first;
    for (u32 round = 0;; round++) {
      if (!goes_on()) return {BROKEN, 0};
      if (is_stale) {
        u32 bit = entry;
        walked = walk<true>(bench, bit, [](bool, u32, u32) {});
        exits[t] = bit;
      }
      if (round == PLAIN_ROUNDS) {
        rounds_left -= Survey::BITS;
        if (follows) survey.make(bench);
      }
      if (round >= PLAIN_ROUNDS) {
        __syncthreads();
        if (t == 0) survey.follow(exits, first + 1, stretch.last_chunk);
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

  // Decodes a segment from the reader's state.
  DEVICE void count(BlockReader& reader, u32 index) {
    chunk = {};
    reader.run(index, *this);
  }

  // Fills the record of the segment that was counted last.
  DEVICE void record(const BlockReader& reader, u32 index) const {
    Segment& segment = segments_of(reader.picture)[index];
    segment.chunks[threadIdx.x] = chunk;
    if (threadIdx.x != RUN_IN_CHUNKS) return;  // that thread has the segment's own first chunk
    State entry = reader.entry;
    if (guessed_bit) entry.position = reader.origin_of(index) + guessed_bit;
    if (reader.state.header == FAILED) entry.header = FAILED;
    segment.entry = entry, segment.exit = reader.state, segment.bytes = reader.made;
  }
};

// A block for each segment. It assumes the codes of the last header that was found before it.
// With none nearby, the file may be one long Deflate block.
KERNEL(THREADS, 5) png_count(const Decoding args) {
  __shared__ Workbench bench;
  const Picture& picture = picture_of(args, &Picture::first_segment);
  const u32 t = threadIdx.x, index = blockIdx.x - picture.first_segment;
  const Segment* const segments = segments_of(picture);
  u64 header = t < index ? segments[index - 1 - t].last_header : 0;
  scan_block<THREADS>(header, header, [](u64 a, u64 b) { return most(a, b); });
  header = most(header, FIRST_HEADER);
  // In a flat code the run-in is too short to fall into step, so it starts at the header itself.
  const u32 home = header / SEGMENT_BITS;
  const bool catches_up = index && index - home <= MAX_CATCH_UP && segments[home].is_flat;
  const u32 first = catches_up ? home : index;
  const u64 position = most<i64>(header, BlockReader::origin_of(first));
  BlockReader reader{bench, picture, {position, header}};
  Counter counter{bench};
#pragma unroll 1
  for (u32 at = first; at <= index; at++) {
    counter.rounds_left = GUESSED_ROUNDS;
    counter.count(reader, at);
  }
  counter.record(reader, index);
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
      counter.count(reader, done);
      counter.record(reader, done++);
      made += reader.made;
    }
  }
  if (t) return;
  const bool is_whole = reader.state.header == FINISHED && made == picture.size;
  if (is_whole && read_wrapper(picture, reader.state.position)) return;
  picture.status = counter.rounds_left < 0 ? TOO_SLOW : DAMAGED;
}
