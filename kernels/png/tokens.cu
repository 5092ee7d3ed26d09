// The first half of inflating: a block of threads undoes one file's Huffman codes.
//
// Deflate's own blocks are taken in turn. Within one, the next stretch of bits is cut into a chunk
// for each thread. A decoder that starts at a wrong bit soon falls into step, so each chunk is
// decoded from a guess, and again whenever its predecessor's exit differs from its own entry.
#include "png/codes.cuh"

constexpr u32 CHUNK_WORDS = 17, CHUNK_BITS = 32 * CHUNK_WORDS;  // an odd number spreads the banks
constexpr u32 STAGED_WORDS = THREADS * CHUNK_WORDS + 4, STEPS_IN_A_ROW = 4;
// An exit is a bit of the stretch, with these if the chunk has met the end of Deflate's block.
constexpr u32 ENDED = 1 << 30, BROKEN = 1 << 31;

struct Workbench {
  u32 words[STAGED_WORDS];
  u32 entries[2 * LOOKUPS];  // of the literals, and then of the distances
  Code codes[2];
  u8 lengths[288 + 32];
  u32 exits[THREADS], last, header_end;

  DEVICE u32 peek(u32 bit, u32 words_ahead = 0) const {
    const u32* at = words + bit / 32 + words_ahead;
    return __funnelshift_r(at[0], at[1], bit);
  }
};

struct Walked {
  u32 exit, bytes;
};

// Every thread has a copy, and they all agree. A method that gives false has found damage.
struct Inflater {
  Workbench& bench;
  const u32* const stream;
  const u64 stream_bytes, size;
  u16* const tokens;
  u64 position = 0, made = 0, cleared = 0;
  // Tiny blocks, or bits that never fall into step, take longer here than on the CPU.
  i64 rounds_left = 64 + stream_bytes / 1024 + size / 32768;

  // Stages the stretch that starts here, and gives this position within it.
  DEVICE u32 stage() {
    __syncthreads();
#pragma unroll 6
    for (u32 i = threadIdx.x; i < STAGED_WORDS; i += THREADS) {
      const u64 word = position / 32 + i;
      bench.words[i] = 4 * word < stream_bytes ? __ldg(stream + word) : 0;
    }
    __syncthreads();
    return position % 32;
  }

  DEVICE bool advance_to(u32 bit) {
    position += bit - position % 32;
    return position <= 8 * stream_bytes;
  }

  // Checks that so many more bytes fit, and has their tokens start as CONTINUED, by whole tiles.
  DEVICE bool make_room(u32 bytes) {
    if (made + bytes > size) return false;
    for (; cleared < made + bytes; cleared += TILE_BYTES) {
      uint4* tile = reinterpret_cast<uint4*>(tokens + cleared);
      for (u32 i = threadIdx.x; i < TILE_BYTES / 8; i += THREADS) tile[i] = {};
    }
    __syncthreads();
    return true;
  }

  // Decodes this thread's chunk. `emit` hears of each step, which may give a token.
  template <class Emit> DEVICE Walked walk(u32 bit, Emit emit) const {
    u32 end = (threadIdx.x + 1) * CHUNK_BITS, ending = 0;
    u32 bytes = 0, place = 0, table = 0, window = bench.peek(bit), entry;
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
        const u32 following = bench.peek(bit, 1);
        entry = bench.entries[table | window % LOOKUPS] & -u32(goes_on());
        take();
        window = __funnelshift_r(window, following, entry);
      }
      if (entry == 0 && goes_on()) {
        entry = bench.codes[table != 0].search(table ? DISTANCES : LITERALS, window);
        // A `return` here would keep the warp's threads from meeting again after this branch.
        if (entry & END) {
          ending = entry & INVALID ? ENDED | BROKEN : ENDED, bit += bits_of(entry);
          entry = end = table = 0;
        }
        take();
        window = bench.peek(bit);
      }
    }
    return {bit | ending, bytes};
  }

  // Gives this thread's true entry and its walk from there, unless its chunk lies past `last`.
  DEVICE Walked synchronise(u32& entry) {
    const u32 t = threadIdx.x;
    Walked walked{};
    for (bool is_stale = true; rounds_left-- > 0;) {
      if (is_stale) walked = walk(entry, [](bool, u32, u32) {});
      if (t == 0) bench.last = THREADS - 1;
      bench.exits[t] = walked.exit;
      __syncthreads();
      if (walked.exit & ENDED) atomicMin(&bench.last, t);
      const u32 before = t ? bench.exits[t - 1] : entry;
      is_stale = before != entry && !(before & ENDED);
      if (is_stale) entry = before;
      __syncthreads();
      if (!__syncthreads_or(is_stale && t <= bench.last)) break;
    }
    return walked;
  }

  DEVICE bool coded_block() {
    for (u32 exit = 0; !(exit & ENDED);) {
      const u32 start = stage();
      u32 entry = threadIdx.x ? threadIdx.x * CHUNK_BITS : start, total;
      const Walked walked = synchronise(entry);
      if (rounds_left < 0) return false;
      const bool is_data = threadIdx.x <= bench.last;
      const u64 first = made + sum_block<THREADS>(is_data ? walked.bytes : 0, total);
      exit = bench.exits[bench.last];
      if (exit & BROKEN || !advance_to(exit & ~ENDED) || !make_room(total)) return false;
      const u32 reach = DISTANCE + least<u64>(first, 1 << 15);
      bool is_too_far = false;
      const auto emit = [&](bool is_token, u32 place, u32 token) {
        store_if(is_token, tokens + first + place, u16(token));
        is_too_far |= is_token & (token > reach + place);
      };
      if (is_data) walk(entry, emit);
      if (__syncthreads_or(is_too_far)) return false;
      made += total;
    }
    return true;
  }

  DEVICE bool stored_block(u32 bit) {
    bit = (bit + 7) & -8;
    const u32 both = bench.peek(bit), bytes = both & 0xFFFF;
    if (bytes != (~both >> 16) || !advance_to(bit + 32 + 8 * bytes) || !make_room(bytes)) {
      return false;
    }
    const u8* from = reinterpret_cast<const u8*>(stream) + position / 8 - bytes;
#pragma unroll 8
    for (u32 i = threadIdx.x; i < bytes; i += THREADS) tokens[made + i] = LITERAL + __ldg(from + i);
    made += bytes;
    return true;
  }

  DEVICE bool fixed_codes(u32 bit) {
    for (u32 s = threadIdx.x; s < sizeof bench.lengths; s += THREADS) {
      bench.lengths[s] = s < 144 ? 8 : s < 256 ? 9 : s < 280 ? 7 : s < 288 ? 8 : 5;
    }
    __syncthreads();
    return advance_to(bit) && build(288, 32);
  }

  DEVICE bool dynamic_codes(u32 bit) {
    const u32 t = threadIdx.x, counts = bench.peek(bit), given = 4 + (counts >> 10 & 15);
    const u32 literals = 257 + (counts & 31), distances = 1 + (counts >> 5 & 31);
    if (literals > 286 || distances > 30) return false;
    // They come in the order 16, 17, 18, 0, and then 8, 7, 9, 6 and so on outwards.
    const u32 symbol = t < 3 ? 16 + t : t == 3 ? 0 : t % 2 ? 8 - (t - 3) / 2 : 6 + t / 2;
    if (t < 19) bench.lengths[symbol] = t < given ? bench.peek(bit + 14 + 3 * t) & 7 : 0;
    __syncthreads();
    if (!bench.codes[0].build(CODE_LENGTHS, bench.lengths, 19, bench.entries)) return false;
    if (t == 0) bench.header_end = read_lengths(bit + 14 + 3 * given, literals + distances);
    __syncthreads();
    return bench.header_end && advance_to(bench.header_end) && build(literals, distances);
  }

  // Gives the bit after so many lengths of codes, or zero.
  DEVICE u32 read_lengths(u32 bit, u32 count) const {
    for (u32 done = 0, length = 0; done < count;) {
      const u32 window = bench.peek(bit), entry = bench.entries[window % 128];
      const u32 value = value_of(entry, window), stop = done + (entry & SINGLE ? 1 : value);
      if (stop > count || (done == 0 && !(entry & (SINGLE | ZEROS)))) return 0;
      length = entry & SINGLE ? value : entry & ZEROS ? 0 : length, bit += bits_of(entry);
#pragma unroll 1
      do bench.lengths[done++] = length;
      while (done < stop);
    }
    return bit;
  }

  DEVICE bool build(u32 literals, u32 distances) {
    const u8* lengths = bench.lengths;
    return bench.codes[0].build(LITERALS, lengths, literals, bench.entries) &&
           bench.codes[1].build(DISTANCES, lengths + literals, distances, bench.entries + LOOKUPS);
  }

  DEVICE bool run(u32& checksum) {
    const u32 header = __byte_perm(bench.peek(stage()), 0, 0x4401);
    if ((header & 0x8F20) != 0x0800 || header % 31 || !advance_to(16)) return false;
    for (bool is_final = false; !is_final;) {
      if (--rounds_left < 0) return false;
      const u32 bit = stage(), kind = bench.peek(bit) >> 1 & 3;
      is_final = bench.peek(bit) & 1;
      const bool is_valid = kind == 0   ? stored_block(bit + 3)
                            : kind == 1 ? fixed_codes(bit + 3)
                                        : kind == 2 && dynamic_codes(bit + 3);
      if (!is_valid || (kind != 0 && !coded_block())) return false;
    }
    const u32 bit = (stage() + 7) & -8;
    if (threadIdx.x == 0) checksum = __byte_perm(bench.peek(bit), 0, 0x0123);
    return made == size && advance_to(bit + 32);
  }
};

KERNEL(THREADS) png_tokens(const Decoding args) {
  __shared__ Workbench bench;
  Picture& picture = picture_of_block(args);
  Inflater inflater{bench, reinterpret_cast<const u32*>(picture.stream), picture.stream_bytes,
                    picture.size, reinterpret_cast<u16*>(picture.rows)};
  const bool is_whole = inflater.run(picture.checksum);
  if (is_whole || threadIdx.x) return;
  picture.status = inflater.rounds_left < 0 ? TOO_SLOW : DAMAGED;
}
