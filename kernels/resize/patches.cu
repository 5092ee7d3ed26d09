// Gathers a batch's images, of any sizes and strides, into one dense array of square patches:
// [patch][channel][row][column]. A thread copies one row of one channel of a patch.

KERNEL(THREADS) patches(const Patches args) {
  const Picture* pictures = reinterpret_cast<const Picture*>(args.pictures);
  const Picture& picture = pictures[job_of_block(pictures, args.count, &Picture::first_block)];
  const u32 size = args.size, group = args.group;
  const u64 line = u64(blockIdx.x - picture.first_block) * THREADS + threadIdx.x;
  const u32 patch = line / (BANDS * size), within = line % (BANDS * size);
  if (patch >= picture.patches) return;

  // Patches run row by row within squares of `group` x `group`, and so do the squares.
  const u32 square = patch / (group * group), member = patch % (group * group);
  const u32 across = picture.across / group;
  const i64 y = i64(square / across * group + member / group) * size + within % size;
  const i64 x = i64(square % across * group + member % group) * size;
  const i64 step = picture.strides[1];
  const u8* source = reinterpret_cast<const u8*>(
      picture.address + y * picture.strides[0] + x * step + within / size * picture.strides[2]);
  Pixel* target = reinterpret_cast<Pixel*>(args.target);
  target += (picture.first_patch * BANDS * size + line) * size;
  for (u32 i = 0; i < size; i++) {
    target[i] = __ldg(reinterpret_cast<const Pixel*>(source + i * step));
  }
}
