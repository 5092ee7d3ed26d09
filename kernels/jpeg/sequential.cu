// The decoder of JPEGs that have one scan, with all of each block's coefficients in a row.
constexpr bool PROGRESSIVE = false;
#include "jpeg/common.cuh"

KERNEL(IDCT_THREADS) jpeg_idct(const Decoding args) {
  __shared__ u32 pairs[32][IDCT_THREADS];  // a thread's column holds its block
  transform(args, [&](const Image& image, i32 c, u32 y, u32 x, i32 (&v)[64]) -> u32 {
    const Stream stream(args, image.first_scan);
    const Reader reader(stream, stream.header.parts[c].set);
    const u32 block = stream.block_at(c, y, x), *quantisers = stream.tables.quantisers[c];
    u32 position = stream.positions()[block], widest = 0;
    const auto put = [&](u32 k, i32 value) {
      const u32 quantiser = __ldg(quantisers + k);
      value *= i32(quantiser >> 8);
      widest = most(widest, u32(value) + LARGEST_COEFFICIENT);
      const i16 half = value;
      u32* pair = &pairs[quantiser / 2 % 32][threadIdx.x];
      memcpy(reinterpret_cast<i16*>(pair) + quantiser % 2, &half, 2);
    };
#pragma unroll
    for (i32 i = 0; i < 32; i++) pairs[i][threadIdx.x] = 0;
    put(0, stream.dc_values()[block]);
    for (u32 k = 1; k < 64;) {
      const u32 window = reader.window(position), symbol = reader.symbol(window);
      k += step_advance(symbol);
      if (value_size(symbol)) {
        if (k > 64) return DAMAGED;
        put(k - 1, coded_value(window, symbol));
      }
      position += step_length(symbol);
    }
#pragma unroll
    for (i32 i = 0; i < 32; i++) {
      const u32 pair = pairs[i][threadIdx.x];
      v[2 * i] = i16(pair);
      v[2 * i + 1] = i32(pair) >> 16;
    }
    return widest > 2 * LARGEST_COEFFICIENT ? OUT_OF_RANGE : 0;
  });
}
