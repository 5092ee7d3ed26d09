// Reads the fields of a frame's header, with which its first partition starts.
#pragma once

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

DEVICE void read_fields(Booleans& bits, Header& header) {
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
}
