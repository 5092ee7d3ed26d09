// Takes a block of threads through the Deflate blocks of one segment.
#pragma once

#include "png/codes.cuh"
#include "png/stream.cuh"

// A state's `header` may be one of these. Blocks in the fixed code are alike wherever they start.
constexpr u64 FIXED = 0, FINAL_FIXED = 1, FINISHED = 2, FAILED = 3;
constexpr u64 FIRST_HEADER = 16;  // it follows zlib's two bytes

constexpr u32 STEPS_IN_A_ROW = 4;
// An exit is a bit of the staged words, with these if the chunk has met the end of Deflate's block.
constexpr u32 ENDED = 1 << 30, BROKEN = 1u << 31;

struct Workbench {
  u32 words[THREADS * CHUNK_WORDS + 4];  // the chunks
  u32 header[HEADER_WORDS];
  u32 entries[2 * LOOKUPS];  // of the literals, and then of the distances
  Code codes[2];
  u8 lengths[288 + 32];
  u32 header_end;
};

struct Walked {
  u32 exit, bytes;
};

// Decodes this thread's chunk from `bit` on, and moves that along. `emit` hears of each step, which
// may give a token. The end that a guess meets is mostly false, above all in the fixed code. So a
// guess takes `bit` on to the end of the chunk all the same, and may yet fall into step.
template <bool IS_GUESS, class Emit>
DEVICE Walked walk(const Workbench& bench, u32& bit, Emit emit) {
  Walked ended{};
  u32 end = (threadIdx.x + 1) * CHUNK_BITS;
  u32 bytes = 0, place = 0, table = 0, window = peek(bench.words, bit), entry;
  const auto take = [&] {
    const u32 value = value_of(entry, window);
    place = table ? place : bytes;
    emit(entry && !(entry & COUNTS), place, value);
    bytes += entry & COUNTS ? value : entry / SINGLE & 1;
    bit += bits_of(entry), table ^= entry & SWITCHES;
  };
  const auto goes_on = [&] { return (bit < end) | (table != 0); };
  // A branch costs as much as a step, so several go in a row. An entry of zero does nothing.
  while (goes_on()) {
#pragma unroll
    for (u32 i = 0; i < STEPS_IN_A_ROW; i++) {
      const u32 following = peek(bench.words + 1, bit);
      entry = bench.entries[table | window % LOOKUPS] & -u32(goes_on());
      take();
      window = __funnelshift_r(window, following, entry);
    }
    if (entry == 0 && goes_on()) {
      entry = bench.codes[table != 0].search(table ? DISTANCES : LITERALS, window);
      // A `return` here would keep the warp's threads from meeting again after this branch.
      if (entry & END) {
        bit += most(bits_of(entry), 1u);
        if (!ended.exit) ended = {bit | (entry & INVALID ? ENDED | BROKEN : ENDED), bytes};
        if (!IS_GUESS) end = 0;
        entry = table = 0;
      }
      take();
      window = peek(bench.words, bit);
    }
  }
  return ended.exit ? ended : Walked{bit, bytes};
}

// The part of a coded Deflate block that lies in a segment. It may end before `last_chunk`.
struct Stretch {
  u32 bit;  // of the staged words, at which it starts
  u32 last_chunk;
  u32 block;  // as in a Chunk
};

// Every thread has a copy, and they all agree. A method that gives false has found damage.
struct BlockReader {
  Workbench& bench;
  const Picture& picture;
  State state;
  u64 built = FAILED;  // the header whose codes are on the bench
  bool is_final = false;
  u32 made = 0;  // the segment's bytes so far
  State entry{};  // the state at the segment's start, but for a position in the run-in

  // The bit of the stream at which a segment's staged words start.
  static DEVICE i64 origin_of(u32 segment) {
    return i64(segment) * SEGMENT_BITS - RUN_IN_CHUNKS * CHUNK_BITS;
  }

  // Goes from the state to the first one at or past the segment's end, or until it has FAILED.
  // A pass has three methods: `goes_on` is asked before each header, `stored` is given a stored
  // block's bytes, and `coded` walks a stretch.
  template <class Pass> DEVICE void run(u32 segment, Pass& pass) {
    const i64 origin = origin_of(segment);
    const u64 end = least<u64>(origin + THREADS * CHUNK_BITS, 8 * picture.stream_bytes);
    made = 0, entry = state;
    const u32 last_chunk = u32(end - origin - 1) / CHUNK_BITS;
    u32 blocks = 0;
    while (state.position < end && state.header != FINISHED && state.header != FAILED) {
      if (state.header != built) {
        const bool is_early = i64(state.position) < i64(segment) * SEGMENT_BITS;
        if (!pass.goes_on() || !read_header(pass)) state.header = FAILED;
        if (is_early) entry = state;
        continue;
      }
      if (blocks == 0) stage(bench.words, picture, origin / 32);
      const Walked walked = pass.coded({u32(state.position - origin), last_chunk, ++blocks}, made);
      made += walked.bytes;
      state.position = origin + (walked.exit & ~(ENDED | BROKEN));
      if (walked.exit & ENDED) end_block();
      if (walked.exit & BROKEN) state.header = FAILED;
    }
  }

  DEVICE void end_block() { state.header = is_final ? FINISHED : state.position; }

  // Builds the state's codes, and moves it past their header. A stored block is taken whole.
  template <class Pass> DEVICE bool read_header(Pass& pass) {
    u32 literals = 288, distances = 32;
    if (state.header >= FIRST_HEADER) {
      const u64 origin = state.header / 32 * 32;
      stage(bench.header, picture, origin / 32);
      u32 bit = state.header % 32;
      const u32 kind = peek(bench.header, bit) >> 1 & 3;
      is_final = peek(bench.header, bit) & 1, bit += 3;
      if (kind == 0) return state.position == state.header && take_stored(origin, bit, pass);
      if (kind == 3 || (kind == 2 && !read_dynamic(bit, literals, distances))) return false;
      if (kind == 1) state.header = is_final ? FINAL_FIXED : FIXED;
      state.position = most(state.position, origin + bit);
    }
    if (state.header < FIRST_HEADER) {
      is_final = state.header == FINAL_FIXED;
      for (u32 s = threadIdx.x; s < sizeof bench.lengths; s += THREADS) {
        bench.lengths[s] = s < 144 ? 8 : s < 256 ? 9 : s < 280 ? 7 : s < 288 ? 8 : 5;
      }
      __syncthreads();
    }
    built = state.header;
    // As a loop this is compiled once, which shortens the first call.
#pragma unroll 1
    for (u32 n = LITERALS; n <= DISTANCES; n++) {
      const u8* const lengths = bench.lengths + n * literals;
      u32* const entries = bench.entries + n * LOOKUPS;
      const u32 count = n == LITERALS ? literals : distances;
      if (!bench.codes[n].build(Alphabet(n), lengths, count, entries)) return false;
    }
    return true;
  }

  template <class Pass> DEVICE bool take_stored(u64 origin, u32 bit, Pass& pass) {
    bit = (bit + 7) / 8 * 8;
    const u32 both = peek(bench.header, bit), bytes = both & 0xFFFF;
    const u64 first = (origin + bit + 32) / 8;
    if (bytes != (~both >> 16) || first + bytes > picture.stream_bytes) return false;
    pass.stored(reinterpret_cast<const u8*>(picture.stream) + first, bytes, made);
    made += bytes;
    state.position = 8 * (first + bytes);
    end_block();
    return true;
  }

  // Puts the lengths of a block's own codes on the bench, and moves `bit` past them.
  DEVICE bool read_dynamic(u32& bit, u32& literals, u32& distances) {
    const u32 t = threadIdx.x, counts = peek(bench.header, bit), given = 4 + (counts >> 10 & 15);
    literals = 257 + (counts & 31), distances = 1 + (counts >> 5 & 31);
    if (literals > 286 || distances > 30) return false;
    if (t < 19) {
      bench.lengths[symbol_in_header(t)] = t < given ? peek(bench.header, bit + 14 + 3 * t) & 7 : 0;
    }
    __syncthreads();
    if (!bench.codes[0].build(CODE_LENGTHS, bench.lengths, 19, bench.entries)) return false;
    if (t == 0) bench.header_end = read_lengths(bit + 14 + 3 * given, literals + distances);
    __syncthreads();
    bit = bench.header_end;
    return bit != 0;
  }

  // Gives the bit after so many lengths of codes, or zero.
  DEVICE u32 read_lengths(u32 bit, u32 count) const {
    u32 window = peek(bench.header, bit);
    for (u32 done = 0, length = 0; done < count;) {
      const u32 following = peek(bench.header + 1, bit), entry = bench.entries[window % 128];
      if (entry & SINGLE) {
        bench.lengths[done++] = length = entry >> 16;
      } else {
        const u32 stop = done + value_of(entry, window);
        if (stop > count || (done == 0 && !(entry & ZEROS))) return 0;
        if (entry & ZEROS) length = 0;
#pragma unroll 1
        while (done < stop) bench.lengths[done++] = length;
      }
      bit += bits_of(entry), window = __funnelshift_r(window, following, entry);
    }
    return bit;
  }
};
