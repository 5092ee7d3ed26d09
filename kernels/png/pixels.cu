// Turns inflated rows into RGB.

// A byte depends on those to its left and above it. So each thread takes every THREADS-th row,
// and stays one step behind the thread that has the row above. It gives its highest filter.
template <u32 CHANNELS> DEVICE u32 unfilter(const Picture& picture) {
  constexpr u32 BYTES = step_bytes(CHANNELS), WORDS = BYTES / 4;
  const u32 t = threadIdx.x, height = picture.layout.height, stride = picture.layout.row_bytes + 1;
  const u32 steps = picture.pitch / BYTES, period = most<u32>(steps, THREADS);
  u32 y = t, filter = 0, highest = 0;
  i32 step = -i32(t), left[CHANNELS] = {}, corner[CHANNELS] = {};
  for (u32 turns = (height - 1) / THREADS * period + (height - 1) % THREADS + steps; turns--;) {
    if (u32(step) < steps && y < height) {
      const u64 row = picture.rows + u64(y) * stride, from = row + 1 + step * BYTES;
      u32* const out = reinterpret_cast<u32*>(picture.samples + u64(y) * picture.pitch);
      const u32* const above = out - (y ? picture.pitch / 4 : 0);
      u32 stored[WORDS + 1], ups[WORDS];
#pragma unroll
      for (u32 i = 0; i <= WORDS; i++) stored[i] = __ldg(reinterpret_cast<u32*>(from & -4ll) + i);
#pragma unroll
      for (u32 i = 0; i < WORDS; i++) ups[i] = y ? above[step * WORDS + i] : 0;
      if (step == 0) {
        filter = *reinterpret_cast<const u8*>(row), highest = most(highest, filter);
#pragma unroll
        for (u32 c = 0; c < CHANNELS; c++) left[c] = corner[c] = 0;
      }
#pragma unroll
      for (u32 i = 0; i < WORDS; i++) {
        const u32 word = __funnelshift_r(stored[i], stored[i + 1], 8 * u32(from));
        u32 made = 0;
#pragma unroll
        for (u32 j = 0; j < 4; j++) {
          const u32 c = (4 * i + j) % CHANNELS, up = byte_of(ups[i], j);
          left[c] = (byte_of(word, j) + predicted(filter, left[c], up, corner[c])) & 255;
          corner[c] = up, made |= u32(left[c]) << 8 * j;
        }
        out[step * WORDS + i] = made;
      }
    }
    if (++step == i32(period)) step = 0, y += THREADS;
    __syncthreads();
  }
  return highest;
}

// A block for each image. It ends by writing the status to the host's pinned memory.
KERNEL(THREADS) png_unfilter(const Decoding args) {
  const Picture picture = picture_of_block(args);
  const u32 channels = picture.status ? 0 : picture.layout.channels;
  u32 highest = 0;
  if (channels == 1) highest = unfilter<1>(picture);
  if (channels == 2) highest = unfilter<2>(picture);
  if (channels == 3) highest = unfilter<3>(picture);
  if (channels == 4) highest = unfilter<4>(picture);
  const u32 status = __syncthreads_or(highest > PAETH) ? DAMAGED : picture.status;
  if (threadIdx.x == 0) reinterpret_cast<u32*>(args.report)[blockIdx.x] = status;
}

// A thread makes EXPAND_PIXELS pixels of four bytes, from a palette or on a background.
KERNEL(THREADS) png_expand(const Decoding args) {
  const Picture* pictures = reinterpret_cast<const Picture*>(args.pictures);
  const Picture picture = pictures[job_of_block(pictures, args.count, &Picture::first_expand)];
  const Layout& layout = picture.layout;
  const u32* palette = reinterpret_cast<const u32*>(picture.palette);
  const u32 first = (blockIdx.x - picture.first_expand) * THREADS * EXPAND_PIXELS + threadIdx.x;
  for (u32 i = 0; i < EXPAND_PIXELS; i++) {
    const u32 pixel = first + i * THREADS, y = pixel / layout.width, x = pixel % layout.width;
    if (y >= layout.height) return;
    const u8* row = reinterpret_cast<const u8*>(picture.samples + u64(y) * picture.pitch);
    reinterpret_cast<u32*>(picture.rgb)[pixel] = expanded(layout, palette, row, x);
  }
}
