// Deflate's Huffman codes, which all the threads of a block build together in shared memory.
#pragma once

enum Alphabet { CODE_LENGTHS, LITERALS, DISTANCES };

// An entry has 5 bits for the length of a code with its extra bits, 4 for that of the code alone,
// these flags, and in its upper half the value to which the extra bits add. Zero is no entry.
constexpr u32 MATCH = 1 << 9, END = 1 << 10, INVALID = 1 << 11;
DEVICE u32 bits_of(u32 entry) { return entry & 31; }
DEVICE u32 value_of(u32 entry, u32 window) {
  return (entry >> 16) + ((window & ((1u << bits_of(entry)) - 1)) >> (entry >> 5 & 15));
}

template <Alphabet ALPHABET> DEVICE u32 entry_of(u32 symbol, u32 length) {
  u32 value = symbol, extra = 0, flags = 0;
  if (ALPHABET == DISTANCES) {
    extra = most<i32>(symbol / 2 - 1, 0), flags = symbol < 30 ? 0 : INVALID;
    value = 1 + (symbol < 4 ? symbol : (2 + symbol % 2) << extra);
  } else if (ALPHABET == LITERALS && symbol >= 256) {
    const u32 n = symbol - 257;
    extra = n < 28 ? most<i32>(n / 4 - 1, 0) : 0;
    value = n < 8 ? 3 + n : n < 28 ? 3 + ((4 + n % 4) << extra) : 258;
    flags = symbol == 256 ? END : n <= 28 ? MATCH : END | INVALID;
  }
  return (length + extra) | length << 5 | flags | value << 16;
}

// Codes of up to BITS bits are looked up, and the others are searched for.
template <Alphabet ALPHABET, i32 BITS> struct Code {
  static constexpr u32 FULL = 1 << 15;
  u32 entries[1 << BITS];
  u32 limits[16];   // for each length, the first code beyond it, at the top of 15 bits
  i32 offsets[16];  // from a code of that length to its symbol's index
  u16 symbols[ALPHABET == LITERALS ? 288 : 32];

  // Gives whether the lengths make a code that every decoder accepts.
  DEVICE bool build(const u8* lengths, u32 count) {
    if (const u32 own = threadIdx.x; own >= 1 && own <= 15) {
      u32 shorter = 0, first = 0;
      for (u32 s = 0; s < count; s++) {
        const bool is_shorter = lengths[s] - 1u < own - 1;
        shorter += is_shorter, first += is_shorter ? FULL >> lengths[s] : 0;
      }
      u32 next = shorter;
      for (u32 s = 0; s < count; s++) {
        if (lengths[s] == own) symbols[next++] = s;
      }
      limits[own] = first + (next - shorter) * (FULL >> own);
      offsets[own] = shorter - (first >> (15 - own));
    }
    __syncthreads();
    // A block with one distance or none has a code with gaps.
    const bool is_lone = ALPHABET == DISTANCES && limits[15] == limits[1] && limits[1] < FULL;
    if (limits[15] != FULL && !is_lone) return false;
    for (u32 i = threadIdx.x; i < 1 << BITS; i += THREADS) {
      const u32 entry = search<1>(i);
      entries[i] = (entry >> 5 & 15) <= BITS ? entry : 0;
    }
    __syncthreads();
    return true;
  }

  template <i32 SHORTEST> DEVICE u32 search(u32 window) const {
    const u32 code = __brev(window) >> 17;
    u32 length = SHORTEST;
#pragma unroll
    for (i32 i = SHORTEST; i <= 15; i++) length += code >= limits[i];
    if (length > 15) return END | INVALID;
    return entry_of<ALPHABET>(symbols[offsets[length] + (code >> (15 - length))], length);
  }

  // Gives the entry for the code at the bottom of `window`.
  DEVICE u32 decode(u32 window) const {
    const u32 entry = entries[window % (1 << BITS)];
    return entry ? entry : search<BITS + 1>(window);
  }
};
