// Deflate's Huffman codes, which all the threads of a block build together in shared memory.
#pragma once

// Each inflated byte gets a token. The bytes of a match after its first get CONTINUED.
constexpr u32 CONTINUED = 0, LITERAL = 1, DISTANCE = 256;

enum Alphabet { LITERALS, DISTANCES, CODE_LENGTHS };
constexpr u32 LOOKUP_BITS = 11, LOOKUPS = 1 << LOOKUP_BITS;

// An entry has 5 bits for the length of a code with its extra bits, 4 for that of the code alone,
// these flags, and in its upper half the value to which the extra bits add. The value is a token,
// or with COUNTS a length. SWITCHES changes between the tables of literals and of distances.
constexpr u32 SINGLE = 1 << 9, COUNTS = 1 << 10, SWITCHES = LOOKUPS;
constexpr u32 END = 1 << 12, INVALID = 1 << 13, ZEROS = 1 << 14;
DEVICE u32 bits_of(u32 entry) { return entry & 31; }
DEVICE u32 code_bits_of(u32 entry) { return entry >> 5 & 15; }
DEVICE u32 value_of(u32 entry, u32 window) {
  return (entry >> 16) + ((window & ((1u << bits_of(entry)) - 1)) >> code_bits_of(entry));
}

DEVICE u32 entry_of(Alphabet alphabet, u32 symbol, u32 length) {
  const auto entry = [&](u32 flags, u32 value, u32 extra = 0) {
    return (length + extra) | length << 5 | flags | value << 16;
  };
  if (alphabet == CODE_LENGTHS) {
    if (symbol < 16) return entry(SINGLE, symbol);
    return symbol == 16 ? entry(0, 3, 2) : symbol == 17 ? entry(ZEROS, 3, 3) : entry(ZEROS, 11, 7);
  }
  if (alphabet == DISTANCES) {
    const u32 extra = most<i32>(symbol / 2 - 1, 0);
    const u32 distance = 1 + (symbol < 4 ? symbol : (2 + symbol % 2) << extra);
    return symbol < 30 ? entry(SWITCHES, DISTANCE + distance, extra) : END | INVALID;
  }
  if (symbol <= 256) return symbol < 256 ? entry(SINGLE, LITERAL + symbol) : entry(END, 0);
  const u32 n = symbol - 257, extra = n < 28 ? most<i32>(n / 4 - 1, 0) : 0;
  const u32 count = n < 8 ? 3 + n : n < 28 ? 3 + ((4 + n % 4) << extra) : 258;
  return n <= 28 ? entry(COUNTS | SWITCHES, count, extra) : END | INVALID;
}

// A canonical Huffman code.
struct __align__(16) Code {
  static constexpr u32 FULL = 1 << 15;
  u32 limits[16];   // for each length, the first code beyond it, at the top of 15 bits
  i32 offsets[16];  // from a code of that length to its symbol's index
  u16 symbols[288];

  // Gives whether the lengths make a code that every decoder accepts. The entries for a longer
  // code than they have room for, and for the end, are zero.
  DEVICE bool build(Alphabet alphabet, const u8* lengths, u32 count, u32* entries) {
    constexpr u32 PARTS = THREADS / 16;  // so many threads share the symbols of one length
    const u32 length = threadIdx.x / PARTS, share = (count + PARTS - 1) / PARTS;
    const u32 from = threadIdx.x % PARTS * share, to = length ? least(from + share, count) : 0;
    u32 matches = 0;
    for (u32 s = from; s < to; s++) matches += lengths[s] == length;
    // The lower half counts the symbols before these, and the upper their part of all the codes.
    u64 total;
    const u64 before = sum_block<THREADS>(matches | u64(matches * (FULL >> length)) << 32, total);
    u32 next = u32(before);
    if (length && from == 0) {
      limits[length - 1] = before >> 32, offsets[length] = next - (before >> 32 >> (15 - length));
    }
    if (length == 0 && from == 0) limits[15] = total >> 32;
    for (u32 s = from; s < to; s++) {
      if (lengths[s] == length) symbols[next++] = s;
    }
    __syncthreads();
    // A block with one distance or none has a code with gaps.
    const bool is_lone = alphabet == DISTANCES && limits[15] == limits[1] && limits[1] < FULL;
    if (limits[15] != FULL && !is_lone) return false;
    // A thread's entries share their first eight bits, so one search serves all if the code is that
    // short. In this order the longer codes fall to few warps.
    static_assert(THREADS == 1 << 8);
    u32 entry = 0;
#pragma unroll 1
    for (u32 i = __brev(threadIdx.x) >> 24; i < LOOKUPS; i += THREADS) {
      if (i < THREADS || code_bits_of(entry) > 8) entry = search(alphabet, i);
      entries[i] = code_bits_of(entry) > LOOKUP_BITS || entry & END ? 0 : entry;
    }
    __syncthreads();
    return true;
  }

  // Gives the entry for the code at the bottom of `window`, without a look-up table.
  DEVICE u32 search(Alphabet alphabet, u32 window) const {
    const u32 code = __brev(window) >> 17;
    u32 length = 1;
#pragma unroll
    for (i32 i = 1; i <= 15; i++) length += code >= limits[i];
    if (length > 15) return END | INVALID;
    return entry_of(alphabet, symbols[offsets[length] + (code >> (15 - length))], length);
  }
};
