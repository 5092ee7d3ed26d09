// The first two launches lay out a frame's bytes as words, and read its header.

// Starts on the frame's bytes from `start` to `end`. Gives whether those can be a stream.
DEVICE bool open_stream(const Picture& picture, u32 start, u32 end, Stream& stream) {
  if (start >= end || end > picture.frame_bytes) return false;
  stream = {f32(reinterpret_cast<const u8*>(picture.frame)[start]), 255, 8 * start + 8, 8 * end};
  return stream.value < stream.range;  // every decision then keeps this true
}

// The sizes of all but the last partition of tokens come first, in three bytes each.
DEVICE bool open_partitions(const Picture& picture, u32 count) {
  const u8* size = reinterpret_cast<const u8*>(picture.frame) + picture.modes_end;
  u32 start = picture.modes_end + 3 * (count - 1);
  if (start > picture.frame_bytes) return false;
  for (u32 i = 0; i < count; i++, size += 3) {
    u32 end = picture.frame_bytes;
    if (i + 1 < count) end = start + (size[0] | size[1] << 8 | size[2] << 16);
    if (!open_stream(picture, start, end, reinterpret_cast<Stream*>(picture.row_starts)[i])) {
      return false;
    }
    start = end;
  }
  return true;
}

// Gives whether the header is whole.
DEVICE bool read_header(const Picture& picture, Header& header) {
  Stream start;
  if (!open_stream(picture, picture.modes_start, picture.modes_end, start)) return false;
  Booleans bits(picture, start);
  read_fields(bits, header);
  header.modes = bits.state();
  return !bits.has_run_out() && open_partitions(picture, header.partitions);
}

// A block for each image.
KERNEL(THREADS) webp_words(const Decoding args) {
  const Picture picture = picture_of_block(args);
  const u8* frame = reinterpret_cast<const u8*>(picture.frame);
#pragma unroll 4
  for (u32 first = 4 * threadIdx.x; first < picture.frame_bytes; first += 4 * THREADS) {
    u32 word = 0;
    for (u32 i = 0; i < 4; i++) {
      word = word << 8 | __ldg(frame + least(first + i, picture.frame_bytes - 1));
    }
    reinterpret_cast<u32*>(picture.words)[first / 4] = word;
  }
}

// A block for each image. While one warp reads the header, the others clear the macroblocks.
KERNEL(THREADS) webp_header(const Decoding args) {
  const Picture picture = picture_of_block(args);
  if (threadIdx.x == 0 && !read_header(picture, header_of(picture))) {
    picture_of_block(args).status = DAMAGED;
  }
  if (threadIdx.x < 32) return;
  const u32 count = picture.rows * picture.columns * (sizeof(Macroblock) / sizeof(uint4));
  for (u32 i = threadIdx.x - 32; i < count; i += THREADS - 32) {
    reinterpret_cast<uint4*>(picture.macroblocks)[i] = {};
  }
}
