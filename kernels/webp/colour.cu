// Upsamples the chroma and converts to RGB, with libwebp's arithmetic.

// Gives U and V in the halves of a word. The planes' edges are repeated.
DEVICE u32 chroma_at(const Picture& picture, i32 y, i32 x) {
  y = clamp(y, 0, (picture.height - 1) / 2);
  x = clamp(x, 0, (picture.width - 1) / 2);
  const u8* u = &tile_at(picture, y >> 3, x >> 3)->chroma[y & 7][x & 7];
  return __ldg(u) | __ldg(u + 8) << 16;
}

// A thread makes COLOUR_PIXELS pixels of a row.
KERNEL(THREADS) webp_colour(const Decoding args) {
  const Picture* pictures = reinterpret_cast<const Picture*>(args.pictures);
  const Picture picture = pictures[job_of_block(pictures, args.count, &Picture::first_colour)];
  const u32 index = (blockIdx.x - picture.first_colour) * THREADS + threadIdx.x;
  const u32 in_row = picture.pitch / (3 * COLOUR_PIXELS);
  const u32 y = index / in_row, x = index % in_row * COLOUR_PIXELS;
  if (y >= picture.height || picture.status) return;

  // In each direction the nearer sample of chroma counts three times, and the further one once.
  const i32 nearer = y / 2, further = y % 2 ? nearer + 1 : nearer - 1;
  u32 columns[4];
#pragma unroll
  for (i32 i = 0; i < 4; i++) {
    const i32 column = i32(x / 2) - 1 + i;
    columns[i] = 3 * chroma_at(picture, nearer, column) + chroma_at(picture, further, column);
  }
  const Tile* tile = tile_at(picture, y / 16, x / 16);
  const u32 lumas = __ldg(reinterpret_cast<const u32*>(&tile->luma[y % 16][x % 16]));
  i32 rgb[3 * COLOUR_PIXELS];
#pragma unroll
  for (i32 i = 0; i < COLOUR_PIXELS; i++) {
    const u32 sums = 3 * columns[1 + i / 2] + columns[i / 2 + i % 2 * 2] + 0x80008;
    const i32 u = sums >> 4 & 255, v = sums >> 20, luma = byte_of(lumas, i) * 19077 >> 8;
    rgb[3 * i] = (luma + (v * 26149 >> 8) - 14234) >> 6;
    rgb[3 * i + 1] = (luma - (u * 6419 >> 8) - (v * 13320 >> 8) + 8708) >> 6;
    rgb[3 * i + 2] = (luma + (u * 33050 >> 8) - 17685) >> 6;
  }
  u32* words = reinterpret_cast<u32*>(picture.macroblocks) + 3 * index;
#pragma unroll
  for (i32 i = 0; i < 3; i++) words[i] = saturate_quad(rgb + 4 * i);
}
