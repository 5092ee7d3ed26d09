// The loop filter, which smooths the edges of blocks in place. A warp has a macroblock at a time,
// and a thread one line of it.

DEVICE i32 signed_byte(i32 value) { return clamp(value, -128, 127); }

// Smooths the edge between at[-1] and at[0].
DEVICE void filter_edge(i32* at, Strength strength, bool is_outer, bool is_simple) {
  const auto gap = [&](i32 a, i32 b) { return abs(at[a] - at[b]); };
  const auto draw_together = [&](i32 distance, i32 before, i32 after) {
    at[-1 - distance] = clamp(at[-1 - distance] + before, 0, 255);
    at[distance] = clamp(at[distance] - after, 0, 255);
  };
  if (2 * gap(-1, 0) + gap(-2, 1) / 2 > strength.edge + (is_outer ? 4 : 0)) return;
  const i32 near = most(gap(-2, -1), gap(0, 1));
  const i32 far = most(most(gap(-4, -3), gap(-3, -2)), most(gap(1, 2), gap(2, 3)));
  if (!is_simple && most(near, far) > strength.interior) return;

  const bool is_narrow = is_simple || near > strength.variance;
  const i32 outer_gap = is_narrow || is_outer ? signed_byte(at[-2] - at[1]) : 0;
  const i32 jump = signed_byte(3 * (at[0] - at[-1]) + outer_gap);
  if (is_outer && !is_narrow) {
#pragma unroll
    for (i32 distance = 0; distance < 3; distance++) {
      const i32 change = (9 * (3 - distance) * jump + 63) >> 7;
      draw_together(distance, change, change);
    }
    return;
  }
  const i32 change = least(jump + 4, 127) >> 3;
  draw_together(0, least(jump + 3, 127) >> 3, change);
  if (!is_narrow) draw_together(1, (change + 1) >> 1, (change + 1) >> 1);
}

// Filters along a macroblock's rows, or else down its columns.
template <bool IS_ALONG_ROWS>
DEVICE void filter_lines(const Picture& picture, i32 row, i32 column) {
  constexpr i32 STEP = IS_ALONG_ROWS ? 1 : sizeof(Tile::luma[0]);
  const Header& header = header_of(picture);
  const Macroblock& macroblock = *macroblock_at(picture, row, column);
  const Strength strength = header.segments[macroblock.segment].strengths[macroblock.is_split];
  const bool is_simple = header.has_simple_filter, has_inner = macroblock.has_inner_edges;
  const auto [plane, index, length] = line_of_thread();
  if (!strength.edge || (is_simple && plane)) return;

  // The line starts with the last four samples of the macroblock before it.
  const bool has_outer = IS_ALONG_ROWS ? column : row;
  u8* const own = sample_at(tile_at(picture, row, column), plane, IS_ALONG_ROWS ? index : 0,
                            IS_ALONG_ROWS ? 0 : index);
  u8* const before = own + length * STEP - (IS_ALONG_ROWS ? 1 : picture.columns) * sizeof(Tile);
  const i32 first = has_outer ? -4 : 0, end = has_inner ? length : 4;
  i32 samples[20] = {};
  i32* const line = samples + 4;
#pragma unroll
  for (i32 i = -4; i < 16; i++) {
    if (i >= first && i < end) line[i] = (i < 0 ? before : own)[i * STEP];
  }
#pragma unroll
  for (i32 edge = 0; edge < 16; edge += 4) {
    if (edge > first && edge < end) filter_edge(line + edge, strength, edge == 0, is_simple);
  }
#pragma unroll
  for (i32 i = -3; i < 14; i++) {
    if (i >= first && i < end) (i < 0 ? before : own)[i * STEP] = line[i];
  }
}

// A block for each image. The format filters in raster order, and each macroblock's rows before its
// columns. Those columns need only the rows of the next macroblock above, so a lag of one will do.
KERNEL(THREADS) webp_filter(const Decoding args) {
  const Picture picture = picture_of_block(args);
  const i32 steps = picture.status ? 0 : picture.columns + picture.rows - 1;
  for (i32 step = 0; step < steps; step++) {
    each_at_step<1>(picture, step, [&](i32 y, i32 x) { filter_lines<true>(picture, y, x); });
    __syncthreads();
    each_at_step<1>(picture, step, [&](i32 y, i32 x) { filter_lines<false>(picture, y, x); });
    __syncthreads();
  }
}
