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

DEVICE i32 read_number(Booleans& bits, i32 length) {
  i32 number = 0;
#pragma unroll 1
  for (i32 i = 0; i < length; i++) number = 2 * number + bits.read();
  return number;
}

// Reads a flag and, if that is set, a magnitude and a sign.
DEVICE i32 read_optional(Booleans& bits, i32 length) {
  if (!bits.read()) return 0;
  const i32 magnitude = read_number(bits, length);
  return bits.read() ? -magnitude : magnitude;
}

// What each segment has in place of the frame's quantiser and filter level, or in addition.
struct Adjustments {
  bool are_absolute;
  i32 quantisers[SEGMENTS], levels[SEGMENTS];
};

DEVICE Adjustments read_segmentation(Booleans& bits, Header& header) {
  Adjustments adjustments{};
  header.has_segment_map = false;
  if (!bits.read()) return adjustments;
  header.has_segment_map = bits.read();
  adjustments.are_absolute = true;  // so libwebp takes them if they are left out
  if (bits.read()) {
    adjustments.are_absolute = bits.read();
    for (i32& quantiser : adjustments.quantisers) quantiser = read_optional(bits, 7);
    for (i32& level : adjustments.levels) level = read_optional(bits, 6);
  }
  if (header.has_segment_map) {
    for (u8& probability : header.segment_probabilities) {
      probability = bits.read() ? read_number(bits, 8) : 255;
    }
  }
  return adjustments;
}

DEVICE Strength strength_of(i32 level, i32 sharpness) {
  if (level <= 0) return {};
  level = least(level, 63);
  i32 interior = level;
  if (sharpness) interior = clamp(level >> (sharpness > 4 ? 2 : 1), 1, 9 - sharpness);
  return {u8(2 * level + interior), u8(interior), u8((level >= 15) + (level >= 40))};
}

DEVICE void read_filter(Booleans& bits, const Adjustments& adjustments, Header& header) {
  header.has_simple_filter = bits.read();
  const i32 frame_level = read_number(bits, 6);
  const i32 sharpness = read_number(bits, 3);
  // Of the eight differences, only two bear on a key frame.
  i32 for_all = 0, for_split = 0;
  if (bits.read() && bits.read()) {
#pragma unroll 1
    for (i32 i = 0; i < 8; i++) {
      const i32 difference = read_optional(bits, 6);
      if (i == 0) for_all = difference;
      if (i == 4) for_split = difference;
    }
  }
  for (i32 i = 0; i < SEGMENTS; i++) {
    const i32 base = adjustments.are_absolute ? 0 : frame_level;
    const i32 level = base + adjustments.levels[i] + for_all;
    Strength* strengths = header.segments[i].strengths;
    strengths[false] = strength_of(frame_level ? level : 0, sharpness);
    strengths[true] = strength_of(frame_level ? level + for_split : 0, sharpness);
  }
}

DEVICE void read_quantisers(Booleans& bits, const Adjustments& adjustments, Header& header) {
  const i32 frame_index = read_number(bits, 7);
  const i32 luma_dc = read_optional(bits, 4);
  const i32 y2_dc = read_optional(bits, 4);
  const i32 y2_ac = read_optional(bits, 4);
  const i32 chroma_dc = read_optional(bits, 4);
  const i32 chroma_ac = read_optional(bits, 4);
  for (i32 i = 0; i < SEGMENTS; i++) {
    const i32 index = adjustments.quantisers[i] + (adjustments.are_absolute ? 0 : frame_index);
    const auto dc = [&](i32 offset) { return i32(DC_STEPS[clamp(index + offset, 0, 127)]); };
    const auto ac = [&](i32 offset) { return i32(AC_STEPS[clamp(index + offset, 0, 127)]); };
    Segment& segment = header.segments[i];
    segment.y2_steps[0] = 2 * dc(y2_dc);
    segment.y2_steps[1] = most(ac(y2_ac) * 155 / 100, 8);
    segment.luma_steps[0] = dc(luma_dc);
    segment.luma_steps[1] = ac(0);
    segment.chroma_steps[0] = least(dc(chroma_dc), 132);
    segment.chroma_steps[1] = ac(chroma_ac);
  }
}

// Gives whether the header is whole.
DEVICE bool read_header(const Picture& picture, Header& header) {
  Stream start;
  if (!open_stream(picture, picture.modes_start, picture.modes_end, start)) return false;
  Booleans bits(picture, start);
  read_number(bits, 2);  // libwebp ignores the colour space, and always clamps
  const Adjustments adjustments = read_segmentation(bits, header);
  read_filter(bits, adjustments, header);
  header.partitions = 1 << read_number(bits, 2);
  read_quantisers(bits, adjustments, header);
  bits.read();  // whether later frames keep the probabilities
#pragma unroll 1
  for (i32 i = 0; i < TOKEN_PROBABILITIES; i++) {
    const u8 usual = DEFAULT_TOKEN_PROBABILITIES[i];
    const bool is_new = bits.read(share_of(KEEP_PROBABILITIES[i]));
    header.token_probabilities[i] = is_new ? read_number(bits, 8) : usual;
  }
  header.has_skips = bits.read();
  if (header.has_skips) header.skip_probability = read_number(bits, 8);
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
