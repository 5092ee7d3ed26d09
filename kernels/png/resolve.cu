// Replaces the markers by their bytes, and lays the rows out for unfiltering.
//
// A marker names a cell at the end of the span before, which may hold a marker too. So a thread
// follows it back, a span at a time. It then leaves the byte in its own cell, which cuts short the
// way of later threads. None waits for that: the marker and the byte are both right.

constexpr u32 ADLER = 65521;

// The cells of four bytes in a row of samples. Those of its padding are zero.
struct Quad {
  u32 first;  // the number of the first cell
  u32 cells[4];
  u32 markers;  // a bit for each cell that began as one
};

KERNEL(THREADS) png_resolve(const Decoding args) {
  Picture& picture = picture_of(args, &Picture::first_resolve);
  if (picture.status) return;
  u16* const cells = reinterpret_cast<u16*>(picture.cells);
  const u32 height = picture.layout.height, stride = picture.layout.row_bytes + 1;
  const u32 span_cells = picture.span_cells, row_words = picture.pitch / 4;
  const u32 block = blockIdx.x - picture.first_resolve;
  const u32 first_word = block * THREADS * RESOLVE_WORDS + threadIdx.x;

  Quad quads[RESOLVE_WORDS];
  u32 any = 0;
#pragma unroll
  for (u32 q = 0; q < RESOLVE_WORDS; q++) {
    const u32 word = first_word + q * THREADS, y = word / row_words;
    const u32 x = word % row_words * 4 - (STEP_BYTES - 1);  // wraps before the filter's number
    Quad& quad = quads[q];
    quad.first = y * stride + x, quad.markers = 0;
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
      quad.cells[i] = y < height && x + i < stride ? cells[quad.first + i] : 0;
      quad.markers |= (quad.cells[i] >= MARKER) << i;
    }
    any |= quad.markers;
  }
  for (u32 back = SPAN_START; any; back += span_cells) {
    any = 0;
#pragma unroll
    for (Quad& quad : quads) {
#pragma unroll
      for (u32 i = 0; i < 4; i++) {
        u32& cell = quad.cells[i];
        if (cell >= MARKER) cell = cells[((quad.first + i) & -span_cells) - back + cell];
      }
    }
#pragma unroll
    for (const Quad& quad : quads) {
      any |= (quad.cells[0] | quad.cells[1] | quad.cells[2] | quad.cells[3]) / MARKER;
    }
  }

  u64 plain = 0, weighted = 0;  // this thread's parts of the two sums of Adler's checksum
#pragma unroll
  for (u32 q = 0; q < RESOLVE_WORDS; q++) {
    const Quad& quad = quads[q];
    const u32 word = first_word + q * THREADS;
    const u32 markers = (quad.first & (span_cells - 1)) >= span_cells - WINDOW ? quad.markers : 0;
    u32 bytes = 0, sum = 0, moment = 0;
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
      if (markers >> i & 1) cells[quad.first + i] = quad.cells[i];
      bytes |= quad.cells[i] << 8 * i, sum += quad.cells[i], moment += i * quad.cells[i];
    }
    if (word < height * row_words) reinterpret_cast<u32*>(picture.samples)[word] = bytes;
    plain += sum, weighted += u64(picture.size - quad.first) * sum - moment;
  }
  u64 both;
  sum_block<THREADS>(plain | weighted % ADLER << 32, both);
  if (threadIdx.x) return;
  atomicAdd(&picture.plain_sum, u64(u32(both)));
  atomicAdd(&picture.weighted_sum, both >> 32);
}

DEVICE bool has_its_checksum(const Picture& picture) {
  const u32 weighted = (picture.size + picture.weighted_sum) % ADLER;
  return picture.checksum == (weighted << 16 | (1 + picture.plain_sum) % ADLER);
}
