// Writes a batch's images, of any sizes and strides, as packed RGB. A thread makes four pixels,
// which are three whole words. An image's memory is padded, so its last thread may write them all.

KERNEL(THREADS) interleave(const Images args) {
  const Image* images = reinterpret_cast<const Image*>(args.images);
  const Image& image = images[job_of_block(images, args.count, &Image::first_block)];
  const auto [height, width] = image.size;
  const auto [address, row, column, channel] = image.source;
  const i64 first = 4 * ((blockIdx.x - image.first_block) * THREADS + threadIdx.x);
  i64 y = first / width, x = first - y * width;
  if (y >= height) return;
  u32 words[3] = {};
#pragma unroll
  for (i32 i = 0; i < 4; i++) {
    const u8* pixel = reinterpret_cast<const u8*>(address + least(y, height - 1) * row + x * column);
#pragma unroll
    for (i32 c = 0; c < 3; c++) {
      words[(3 * i + c) / 4] |= u32(__ldg(pixel + c * channel)) << (3 * i + c) % 4 * 8;
    }
    if (++x == width) x = 0, y++;
  }
#pragma unroll
  for (i32 i = 0; i < 3; i++) reinterpret_cast<u32*>(image.target + 3 * first)[i] = words[i];
}
