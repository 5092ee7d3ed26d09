// Reads the bits of a file's stream through shared memory.
#pragma once

constexpr u32 CHUNK_BITS = 32 * CHUNK_WORDS, SEGMENT_BITS = 32 * SEGMENT_WORDS;
constexpr u32 HEADER_WORDS = 76;  // the longest header of a Deflate block has 2,286 bits

// Gives the 32 bits from `bit` on.
DEVICE u32 peek(const u32* words, u32 bit) {
  return __funnelshift_r(words[bit / 32], words[bit / 32 + 1], bit);
}

// The symbol of the nth length in a header: 16, 17, 18, 0, and then 8, 7, 9, 6 and so on outwards.
DEVICE constexpr u32 symbol_in_header(u32 n) {
  return n < 3 ? 16 + n : n == 3 ? 0 : n % 2 ? 8 - (n - 3) / 2 : 6 + n / 2;
}

// Has the whole block fill `words` from the stream's word `first` on. Beyond its ends are zeros.
template <u32 COUNT> DEVICE void stage(u32 (&words)[COUNT], const Picture& picture, i64 first) {
  const u32* const stream = reinterpret_cast<const u32*>(picture.stream);
  const u64 stream_words = (picture.stream_bytes + 3) / 4;
  __syncthreads();
#pragma unroll 6
  for (u32 i = threadIdx.x; i < COUNT; i += THREADS) {
    words[i] = u64(first + i) < stream_words ? __ldg(stream + first + i) : 0;
  }
  __syncthreads();
}

DEVICE u32 segment_count(const Picture& picture) {
  return (picture.stream_bytes + 4 * SEGMENT_WORDS - 1) / (4 * SEGMENT_WORDS);
}

DEVICE Segment* segments_of(const Picture& picture) {
  return reinterpret_cast<Segment*>(picture.segments);
}
