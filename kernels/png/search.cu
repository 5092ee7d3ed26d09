// Searches each segment for the header of a Deflate block that has codes of its own.
//
// Three tests follow each other, of which each is dearer and far fewer bits reach it. What passes
// all is still only a guess, so a header that is missed or imagined costs nothing but time.
#include "png/stream.cuh"

constexpr u32 FULL_PRECODE = 1 << 7;  // the precode is the code of the other codes' lengths
constexpr u64 EACH_BYTE = 0x0101010101010101;

// Gives the bits of `low` at which the first 17 bits of a header may start.
DEVICE u32 likely_starts(u32 low, u32 high) {
  const auto bit = [&](u32 n) { return __funnelshift_r(low, high, n); };
  const u32 is_dynamic = ~bit(1) & bit(2);
  const u32 too_many_literals = bit(4) & bit(5) & bit(6) & bit(7);
  const u32 too_many_distances = bit(9) & bit(10) & bit(11) & bit(12);
  // Some distance has a code of four bits or fewer, and such lengths come twelfth or later.
  const u32 has_twelve_lengths = bit(16);
  return is_dynamic & has_twelve_lengths & ~too_many_literals & ~too_many_distances;
}

// A header's precode, which one thread keeps nearly all in registers.
struct Precode {
  // Byte n of these is for the codes of up to n bits.
  u64 limits = 0;  // the first code beyond them, at the top of 7 bits
  u64 totals = 0;  // how many they are
  u8* symbols;     // in the order of their codes

  // `fields` has three bits for each length, in the header's order. They must make a full code.
  DEVICE Precode(u64 fields, u8* symbols) : symbols(symbols) {
    u64 lengths = 0;  // in the symbols' order
#pragma unroll
    for (u32 n = 0; n < 19; n++) {
      const u32 length = fields >> 3 * n & 7;
      const u64 from_length_on = length ? EACH_BYTE << 8 * length : 0;
      limits += from_length_on * (FULL_PRECODE >> length), totals += from_length_on;
      lengths |= u64(length) << 3 * symbol_in_header(n);
    }
    u64 next = totals << 8;
    for (u32 symbol = 0; symbol < 19; symbol++, lengths >>= 3) {
      const u32 shift = 8 * (lengths & 7);
      if (shift) symbols[u8(next >> shift)] = symbol, next += 1ull << shift;
    }
  }

  // Gives the symbol at the bottom of `window`, and its code's length.
  DEVICE u32 read(u32 window, u32& length) const {
    const u32 code = __brev(window) >> 25;
    length = __popcll(((code | 128) * EACH_BYTE - limits) & 128 * EACH_BYTE);
    const u32 shift = 8 * (length - 1);
    return symbols[u8(totals >> shift) + ((code - u8(limits >> shift)) >> (7 - length))];
  }
};

struct Verdict {
  bool has_full_codes, is_flat;
};

// Reads the header at `bit`, whose precode is full.
DEVICE Verdict judge(const u32* words, u32 bit, u8* symbols) {
  constexpr u32 FULL = 1 << 15;
  const u32 counts = peek(words, bit + 3), given = 4 + (counts >> 10 & 15);
  const u32 literals = 257 + (counts & 31), all = literals + 1 + (counts >> 5 & 31);
  const u64 fields = peek(words, bit + 17) | u64(peek(words, bit + 49)) << 32;
  const Precode precode(fields & ((1ull << 3 * given) - 1), symbols);
  bit += 17 + 3 * given;
  u32 done = 0, share = 0, of_literals = 0, of_distances = 0, of_eight_bits = 0;
  while (done < all && most(of_literals, of_distances) <= FULL) {
    u32 length;
    const u32 window = peek(words, bit), symbol = precode.read(window, length);
    const u32 extra = symbol < 16 ? 0 : symbol == 18 ? 7 : symbol - 14;
    const u32 shortest = symbol < 16 ? 1 : symbol == 18 ? 11 : 3;
    const u32 run = shortest + (window >> length & ((1 << extra) - 1));
    if (symbol != 16) share = symbol && symbol < 16 ? FULL >> symbol : 0;
    const u32 among_literals = clamp<i32>(literals - done, 0, run);
    of_literals += share * among_literals, of_distances += share * (run - among_literals);
    if (share == FULL >> 8) of_eight_bits += share * among_literals;
    done += run, bit += length + extra;
  }
  // A lone distance fills half of its code.
  const bool has_distances = of_distances == FULL || of_distances == FULL / 2;
  return {done == all && of_literals == FULL && has_distances, of_eight_bits > FULL / 4 * 3};
}

KERNEL(THREADS) png_search(const Decoding args) {
  __shared__ u32 words[SEGMENT_WORDS + HEADER_WORDS];
  __shared__ u8 shares[1 << 12];  // how much of a precode four lengths fill
  __shared__ u8 symbols[THREADS][20];
  __shared__ u32 candidates[THREADS], count, last;
  const Picture& picture = picture_of(args, &Picture::first_segment);
  const u32 t = threadIdx.x, index = blockIdx.x - picture.first_segment;
  if (index + 1 == segment_count(picture)) return;  // only later segments need the answer

  const auto share = [](u32 fields) { return (FULL_PRECODE >> (fields & 7)) % FULL_PRECODE; };
  for (u32 i = t; i < sizeof shares; i += THREADS) {
    shares[i] = least(share(i) + share(i >> 3) + share(i >> 6) + share(i >> 9), 255u);
  }
  Segment& segment = segments_of(picture)[index];
  if (t == 0) count = last = 0, segment.last_header = 0, segment.is_flat = false;
  stage(words, picture, i64(index) * SEGMENT_WORDS);

  for (u32 w = t; w < SEGMENT_WORDS; w += THREADS) {
    const u32 first = words[w], second = words[w + 1];
    const u32 fields[] = {peek(words + w, 17), peek(words + w, 49), peek(words + w, 81)};
    for (u32 starts = likely_starts(first, second); starts; starts &= starts - 1) {
      const u32 bit = __ffs(starts) - 1;
      const u32 given = 4 + (__funnelshift_r(first, second, bit) >> 13 & 15);
      const u32 low = __funnelshift_r(fields[0], fields[1], bit);
      const u32 high = __funnelshift_r(fields[1], fields[2], bit) & ((1 << (3 * given - 32)) - 1);
      const u32 filled = shares[low & 4095] + shares[low >> 12 & 4095] +
                         shares[__funnelshift_r(low, high, 24) & 4095] + shares[high >> 4 & 4095] +
                         shares[high >> 16];
      if (filled != FULL_PRECODE) continue;
      const u32 place = atomicAdd(&count, 1);
      if (place < THREADS) candidates[place] = 32 * w + bit;
    }
  }
  __syncthreads();
  const Verdict verdict = t < count ? judge(words, candidates[t], symbols[t]) : Verdict{};
  if (verdict.has_full_codes) atomicMax(&last, candidates[t]);
  __syncthreads();
  if (!verdict.has_full_codes || candidates[t] != last) return;
  segment.last_header = u64(index) * SEGMENT_BITS + last, segment.is_flat = verdict.is_flat;
}
