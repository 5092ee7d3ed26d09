// Turns a batch's frames, of any sizes and strides, into packed RGB. The target's rows are padded
// to four pixels.
#include "video/planes.cuh"

// vispipe/backends/cuda/planes.py writes this, in this order of fields.
struct Conversion {
  i64 first_block, target;
  Frame frame;
};

// For 4:2:0 in swscale's arithmetic, as clips are. A thread makes four pixels of two rows, which
// share two pairs of chroma samples.
KERNEL(THREADS) planes_to_rgb(const Conversions args) {
  const Conversion* all = reinterpret_cast<const Conversion*>(args.conversions);
  const Conversion& job = all[job_of_block(all, args.count, &Conversion::first_block)];
  const Frame frame = job.frame;
  const i32 height = frame.height, width = frame.width, extra = frame.extra_bits;
  const u32 quads = (width + 3) / 4, index = (blockIdx.x - job.first_block) * THREADS + threadIdx.x;
  const i32 top = index / quads * 2, left = index % quads * 4;
  if (top >= height) return;
  Tint tints[2];
#pragma unroll
  for (i32 i = 0; i < 2; i++) {
    const i32 column = least(left + 2 * i, width - 1) / 2;
    tints[i] = tint_of(frame.matrix, sample(frame.u, extra, top / 2, column),
                       sample(frame.v, extra, top / 2, column));
  }
  for (i32 row = top; row < least(top + 2, height); row++) {
    u32 words[3] = {};
#pragma unroll
    for (i32 i = 0; i < 4; i++) {
      const i32 y = sample(frame.y, extra, row, least(left + i, width - 1));
      const i32 tint[3] = {tints[i / 2].red, tints[i / 2].green, tints[i / 2].blue};
#pragma unroll
      for (i32 c = 0; c < 3; c++) {
        const u32 value = level(brightness(frame.matrix, y), tint[c]);
        words[(3 * i + c) / 4] |= value << (3 * i + c) % 4 * 8;
      }
    }
    u32* const to = reinterpret_cast<u32*>(job.target + 3 * (i64(row) * 4 * quads + left));
#pragma unroll
    for (i32 i = 0; i < 3; i++) to[i] = words[i];
  }
}

// For any other frame. A thread makes four pixels of one row.
KERNEL(THREADS) other_planes_to_rgb(const Conversions args) {
  const Conversion* all = reinterpret_cast<const Conversion*>(args.conversions);
  const Conversion& job = all[job_of_block(all, args.count, &Conversion::first_block)];
  const Frame frame = job.frame;
  const i32 width = frame.width, extra = frame.extra_bits;
  const u32 quads = (width + 3) / 4, index = (blockIdx.x - job.first_block) * THREADS + threadIdx.x;
  const i32 row = index / quads, left = index % quads * 4;
  if (row >= frame.height) return;
  const i32 chroma_row = row / i32(frame.chroma_rows);
  u32 words[3] = {};
#pragma unroll
  for (i32 i = 0; i < 4; i++) {
    const i32 column = least(left + i, width - 1);
    const i32 y = sample(frame.y, extra, row, column);
    const i32 u = sample(frame.u, extra, chroma_row, column / 2);
    const i32 v = sample(frame.v, extra, chroma_row, column / 2);
    const Tint tint = frame.is_opencv ? opencv_tint_of(u, v) : tint_of(frame.matrix, u, v);
    const i32 tints[3] = {tint.red, tint.green, tint.blue};
#pragma unroll
    for (i32 c = 0; c < 3; c++) {
      const u32 value = frame.is_opencv ? opencv_level(opencv_brightness(y), tints[c])
                                        : level(brightness(frame.matrix, y), tints[c]);
      words[(3 * i + c) / 4] |= value << (3 * i + c) % 4 * 8;
    }
  }
  u32* const to = reinterpret_cast<u32*>(job.target + 12 * i64(index));
#pragma unroll
  for (i32 i = 0; i < 3; i++) to[i] = words[i];
}
