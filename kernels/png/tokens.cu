// Undoes the Huffman codes: each literal and match becomes a token, in the cell of its first byte.
#include "png/blocks.cuh"

// The cells of a span, in whole tiles.
struct Span {
  u16* cells;
  u32 count;
  bool is_first;

  DEVICE explicit Span(const Picture& picture) {
    const u32 start = (blockIdx.x - picture.first_span) * picture.span_cells;
    cells = reinterpret_cast<u16*>(picture.cells) + start;
    const u32 tiles_left = (picture.size - start + TILE_CELLS - 1) / TILE_CELLS;
    count = least(tiles_left * TILE_CELLS, picture.span_cells);
    is_first = start == 0;
  }
};

// A block for each span. Its cells start as CONTINUED.
KERNEL(THREADS) png_clear(const Decoding args) {
  const Span span(picture_of(args, &Picture::first_span));
  for (u32 i = threadIdx.x; i < span.count / 8; i += THREADS) {
    reinterpret_cast<uint4*>(span.cells)[i] = {};
  }
}

// The pass over a segment that follows its record. Every thread has a copy.
struct Writer {
  const Workbench& bench;
  u16* const cells;
  const u32 first_byte, span_cells;
  const Chunk chunk;

  DEVICE bool goes_on() const { return true; }

  DEVICE void stored(const u8* from, u32 bytes, u32 made) const {
    u16* const to = cells + first_byte + made;
#pragma unroll 8
    for (u32 i = threadIdx.x; i < bytes; i += THREADS) to[i] = LITERAL + __ldg(from + i);
  }

  DEVICE Walked coded(const Stretch& stretch, u32 made) const {
    __shared__ Walked whole;
    const u32 t = threadIdx.x;
    const bool follows = chunk.block == stretch.block;
    const u32 before = follows ? chunk.made : made, first = first_byte + before;
    Walked walked{};
    if (follows || t == stretch.bit / CHUNK_BITS) {
      u16* const to = cells + first;
      const auto emit = [&](bool is_token, u32 place, u32 token) {
        store_if(is_token, to + place, u16(token));
      };
      u32 bit = follows ? t * CHUNK_BITS + chunk.bit : stretch.bit;
      walked = walk<false>(bench, bit, emit);
      if (walked.exit & ENDED || t == stretch.last_chunk) {
        whole = {walked.exit, before - made + walked.bytes};
      }
    }
    __syncthreads();
    split_matches(first, walked.bytes);
    return whole;
  }

  // Repeats the token of a match that runs into a span, so that each span starts with a token.
  DEVICE void split_matches(u32 first, u32 bytes) const {
    for (u32 at = -first & (span_cells - 1); at < bytes; at += span_cells) {
      const u16* token = cells + first + at;
      while (*token == CONTINUED) token--;
      cells[first + at] = *token;
    }
  }
};

// A block for each segment. Their bytes are known to fill the cells exactly.
KERNEL(THREADS, 5) png_tokens(const Decoding args) {
  __shared__ Workbench bench;
  const Picture& picture = picture_of(args, &Picture::first_segment);
  const u32 index = blockIdx.x - picture.first_segment;
  const Segment& segment = segments_of(picture)[index];
  if (picture.status || segment.bytes == 0) return;
  Writer writer{bench, reinterpret_cast<u16*>(picture.cells), segment.first_byte,
                picture.span_cells, segment.chunks[threadIdx.x]};
  BlockReader{bench, picture, segment.entry}.run(index, writer);
}
