// The decoder of progressive JPEGs, whose scans each give some bits of a band of coefficients.
// Once every scan knows where its blocks start, one thread collects a block from all of them.
constexpr bool PROGRESSIVE = true;
#include "jpeg/common.cuh"
#include "jpeg/skip.cu"

// A block for each scan. It takes over the status of the host's index, or else clears what
// `jpeg_index` fills only in part. A DC refinement is one plain bit for each block, so only its
// length needs a check.
KERNEL(THREADS) jpeg_prepare(const Decoding args) {
  const Stream stream(args, blockIdx.x);
  const Header& header = stream.header;
  if (stream.status) return;
  if (stream.scan.is_indexed) {
    if (threadIdx.x == 0) stream.reject(*stream.scratch<u32>(stream.scan.host_status));
    return;
  }
  if (header.first && !header.is_refinement) {
    for (u32 block = threadIdx.x; block < header.blocks; block += THREADS) {
      stream.positions()[block] = IN_RUN, stream.masks()[block] = 0;
    }
  }
  if (header.first || !header.is_refinement) return;
  const u32 each = header.interval * header.mcu_blocks, *ends = stream.segment_ends();
  for (u32 segment = threadIdx.x; segment < header.segments; segment += THREADS) {
    const u32 bits = ends[segment] - (segment ? ends[segment - 1] : 0);
    if (bits - least(each, header.blocks - segment * each) >= 8) stream.reject(DAMAGED);
  }
}

// One thread's coefficients in shared memory, in zig-zag order.
struct Coefficients {
  i16* column;
  DEVICE i16& operator[](u32 k) const { return column[k * IDCT_THREADS]; }
};

// The earlier kernels have checked every symbol that these two read.
DEVICE void read_band(const Stream& stream, u32 position, Coefficients coefficients) {
  const Reader reader(stream, 0);
  const u32 last = stream.last(), one = 1u << stream.header.shift;
  for (u32 k = position & IN_RUN ? 64 : stream.first(); k <= last;) {
    const u32 window = reader.window(position), symbol = reader.symbol(window);
    k += step_advance(symbol), position += step_length(symbol);
    if (k <= last + 1 && value_size(symbol)) {
      coefficients[k - 1] = coded_value(window, symbol) * one;
    }
  }
}

// A symbol passes some zeros and may set the next. Each other coefficient on the way takes a bit.
// The loop is over the band and not the symbols, so that a warp's threads stay together.
DEVICE void refine_band(const Stream& stream, u32 position, Coefficients coefficients) {
  const Reader reader(stream, 0);
  const i32 one = 1 << stream.header.shift;
  i32 zeros = position & IN_RUN ? END_OF_BLOCK : 0, value = 0;  // those up to the one that is set
  position &= ~IN_RUN;
  for (u32 k = stream.first(), last = stream.last(); k <= last; k++) {
    if (zeros == 0) {
      const u32 window = reader.window(position), symbol = reader.symbol(window);
      zeros = step_advance(symbol), position += step_length(symbol);
      value = coded_value(window, symbol) * one;
    }
    const i32 old = coefficients[k];
    if (old) coefficients[k] = old + i32(reader.bit(position++)) * (old > 0 ? one : -one);
    else if (--zeros == 0) coefficients[k] = value;
  }
}

// A template, since `v` stays in registers only if its indices are constants.
template <i32 K> DEVICE void dequantise(Coefficients from, const u32* quantisers, i32 (&v)[64]) {
  constexpr u32 PLACE = natural_order(K);
  v[PLACE] = from[K] * i32(__ldg(quantisers + K) >> 8);
  if constexpr (K < 63) dequantise<K + 1>(from, quantisers, v);
}

KERNEL(IDCT_THREADS) jpeg_idct(const Decoding args) {
  __shared__ i16 columns[64][IDCT_THREADS];
  transform(args, [&](const Image& image, i32 c, u32 y, u32 x, i32 (&v)[64]) -> u32 {
    const Coefficients coefficients{&columns[0][0] + threadIdx.x};
#pragma unroll
    for (i32 k = 1; k < 64; k++) coefficients[k] = 0;
    i32 dc = 0;
    for (i32 index = image.first_scan; index < image.file.scans_to; index++) {
      const Stream stream(args, index);
      const Header& header = stream.header;
      if (!header.parts[c].across) continue;
      const u32 block = stream.block_at(c, y, x);
      if (header.first && header.is_refinement) {
        refine_band(stream, stream.positions()[block], coefficients);
      } else if (header.first) {
        read_band(stream, stream.positions()[block], coefficients);
      } else if (header.is_refinement) {
        const u32 each = header.interval * header.mcu_blocks, segment = block / each;
        const u32 start = segment ? stream.segment_ends()[segment - 1] : 0;
        dc |= Reader(stream, 0).bit(start + block % each) << header.shift;
      } else {
        dc = stream.dc_values()[block] * (1 << header.shift);
      }
    }
    if (dc != i16(dc)) return OUT_OF_RANGE;
    coefficients[0] = dc;
    const u32* quantisers = Stream(args, image.first_scan).tables.quantisers[c];
    dequantise<0>(coefficients, quantisers, v);
    return all_within<-LARGEST_COEFFICIENT, LARGEST_COEFFICIENT>(v) ? 0 : OUT_OF_RANGE;
  });
}
