// Predicts each macroblock from its neighbours, and adds its differences. A warp has one at a time.

constexpr i32 CANVAS_PITCH = 24, CANVAS_MARGIN = 4;

// A warp's shared memory.
struct alignas(16) Canvas {
  // Y, U and V, each with the row above it, the column to its left and four columns to its right.
  u8 samples[3][17][CANVAS_PITCH];
  i32 dcs[16];
  i16 differences[16][16];  // of the luma blocks

  DEVICE u8* at(i32 plane, i32 y, i32 x) { return &samples[plane][1 + y][CANVAS_MARGIN + x]; }
};

DEVICE u8* sample_at(Tile* tile, i32 plane, i32 y, i32 x) {
  return plane ? &tile->chroma[y][8 * (plane - 1) + x] : &tile->luma[y][x];
}

// A warp's 32 threads have the 16 lines of Y, the 8 of U and the 8 of V: rows, or else columns.
struct Line {
  i32 plane, index, length;
};

DEVICE Line line_of_thread() {
  const i32 lane = threadIdx.x % 32;
  return lane < 16 ? Line{0, lane, 16} : Line{lane / 8 - 1, lane % 8, 8};
}

// Gives the coefficients in raster order. `steps` are the quantiser's for DC and for AC.
DEVICE void dequantise(const i16* levels, const i16* steps, i32 (&block)[16]) {
  const uint4 halves[2] = {reinterpret_cast<const uint4*>(levels)[0],
                           reinterpret_cast<const uint4*>(levels)[1]};
  const i32 dc = steps[0], ac = steps[1];
#pragma unroll
  for (i32 i = 0; i < 16; i++) {
    const uint4 half = halves[i / 8];
    const u32 pairs[4] = {half.x, half.y, half.z, half.w};
    block[raster_place(i)] = i16(pairs[i / 2 % 4] >> i % 2 * 16) * (i ? ac : dc);
  }
}

DEVICE void load_borders(const Picture& picture, i32 row, i32 column, Canvas& canvas) {
  const auto [plane, index, length] = line_of_thread();
  const i32 last = length - 1;
  Tile* const here = tile_at(picture, row, column);
  Tile* const above = here - picture.columns;
  const u8 top = row ? *sample_at(above, plane, last, index) : ABOVE_PICTURE;
  const u8 left = column ? *sample_at(here - 1, plane, index, last) : LEFT_OF_PICTURE;
  u8 corner = ABOVE_PICTURE, top_right = ABOVE_PICTURE;
  if (row) {
    corner = column ? *sample_at(above - 1, plane, last, last) : LEFT_OF_PICTURE;
    top_right = column + 1 < picture.columns ? above[1].luma[15][index % 4] : above->luma[15][15];
  }
  *canvas.at(plane, -1, index) = top;
  *canvas.at(plane, index, -1) = left;
  if (index == 0) *canvas.at(plane, -1, -1) = corner;
  // All four blocks at the right edge take these from the macroblock row above.
  if (plane == 0) *canvas.at(0, index / 4 * 4 - 1, 16 + index % 4) = top_right;
}

// Gives the mean of a plane's borders, as far as they are in the picture.
DEVICE i32 mean_of_borders(Canvas& canvas, i32 plane, bool has_top, bool has_left) {
  if (!has_top && !has_left) return 128;
  const i32 length = plane ? 8 : 16;
  // A lone border counts twice.
  const u8* top = canvas.at(plane, -1, 0);
  const u8* left = canvas.at(plane, 0, -1);
  i32 sum = length;
  for (i32 i = 0; i < length; i++) {
    const i32 from_top = top[i], from_left = left[i * CANVAS_PITCH];
    sum += (has_top ? from_top : from_left) + (has_left ? from_left : from_top);
  }
  return sum >> (plane ? 4 : 5);
}

// Draws the block at (top, left) of a plane that is predicted as a whole.
DEVICE void draw_part(Canvas& canvas, i32 plane, i32 top, i32 left, u32 mode, i32 mean,
                      const i32 (&differences)[16]) {
  // Each mode is a sum of a term for the row and a term for the column.
  const bool uses_top = mode == VERTICAL || mode == TRUE_MOTION;
  const bool uses_left = mode == HORIZONTAL || mode == TRUE_MOTION;
  const i32 base = mode == TRUE_MOTION ? -*canvas.at(plane, -1, -1) : mode == MEAN ? mean : 0;
  const u32 above = uses_top ? *reinterpret_cast<u32*>(canvas.at(plane, -1, left)) : 0;
#pragma unroll
  for (i32 y = 0; y < 4; y++) {
    const i32 of_row = base + (uses_left ? *canvas.at(plane, top + y, -1) : 0);
    i32 sums[4];
#pragma unroll
    for (i32 x = 0; x < 4; x++) {
      sums[x] = clamp(of_row + i32(byte_of(above, x)), 0, 255) + differences[4 * y + x];
    }
    *reinterpret_cast<u32*>(canvas.at(plane, top + y, left)) = saturate_quad(sums);
  }
}

// Gives one pixel's prediction, for the luma block that starts at `block` on the canvas.
DEVICE i32 predict_pixel(const u8* block, u32 mode, i32 pixel) {
  const auto border = [&](i32 place) {
    place = clamp(place, 0, 12);
    return i32(block[place < 4 ? (3 - place) * CANVAS_PITCH - 1 : place - 5 - CANVAS_PITCH]);
  };
  if (mode == TRUE_MOTION) {
    return clamp(border(3 - pixel / 4) + border(5 + pixel % 4) - border(4), 0, 255);
  }
  if (mode == MEAN) {
    i32 sum = 4;
    for (i32 i = 0; i < 4; i++) sum += border(i) + border(5 + i);
    return sum >> 3;
  }
  const i32 halves = BORDER_PLACES[mode][pixel], place = halves >> 1;
  const i32 other = halves & 1 ? place + 1 : place - 1;
  return (border(other) + 2 * border(place) + border(place + 1) + 2) >> 2;
}

// The luma blocks are a wavefront too, with at most two at a step. Half of the warp has each.
DEVICE void draw_split_luma(Canvas& canvas, const Macroblock& macroblock) {
  const i32 pixel = threadIdx.x % 16, half = threadIdx.x / 16 % 2;
  for (i32 step = 0; step < 10; step++) {
    const i32 y = step / 2 - half, x = step - 2 * y;
    if (y >= 0 && y < 4) {
      u8* block = canvas.at(0, 4 * y, 4 * x);
      const i32 predicted = predict_pixel(block, byte_of(macroblock.luma_modes[y], x), pixel);
      const i32 sum = predicted + canvas.differences[4 * y + x][pixel];
      block[pixel / 4 * CANVAS_PITCH + pixel % 4] = clamp(sum, 0, 255);
    }
    __syncwarp();
  }
}

// Gives whether this thread's coefficients were within bounds.
DEVICE bool draw_macroblock(const Picture& picture, i32 row, i32 column, Canvas& canvas) {
  Macroblock& macroblock = *macroblock_at(picture, row, column);
  const Segment& segment = header_of(picture).segments[macroblock.segment];
  const bool is_split = macroblock.is_split;
  // A thread has a block. Those that are left over repeat the last, and draw nothing.
  const i32 lane = threadIdx.x % 32, block = least(lane, BLOCKS - 1);
  const bool is_luma = block >= FIRST_LUMA && block < FIRST_CHROMA;
  const i16* steps = is_luma ? segment.luma_steps : segment.chroma_steps;
  i32 values[16];
  dequantise(macroblock.levels[block], block == Y2_BLOCK ? segment.y2_steps : steps, values);
  load_borders(picture, row, column, canvas);
  bool is_bounded = true;
  if (block == Y2_BLOCK && !is_split) {
    is_bounded = inverse_walsh(values);
#pragma unroll
    for (i32 i = 0; i < 16; i++) canvas.dcs[i] = values[i];
  }
  __syncwarp();

  if (block != Y2_BLOCK && lane < BLOCKS) {
    const i32 index = is_luma ? block - FIRST_LUMA : (block - FIRST_CHROMA) % 4;
    if (is_luma && !is_split) values[0] = canvas.dcs[index];
    if (is_split || values[0]) macroblock.has_inner_edges = true;
    is_bounded = inverse_dct(values);
    if (is_luma && is_split) {
#pragma unroll
      for (i32 i = 0; i < 16; i++) canvas.differences[index][i] = values[i];
    } else {
      const i32 plane = is_luma ? 0 : 1 + (block - FIRST_CHROMA) / 4;
      const i32 top = is_luma ? index / 4 : index / 2, left = is_luma ? index % 4 : index % 2;
      const u32 mode = is_luma ? macroblock.luma_modes[0] & 255 : macroblock.chroma_mode;
      const i32 mean = mode == MEAN ? mean_of_borders(canvas, plane, row, column) : 0;
      draw_part(canvas, plane, 4 * top, 4 * left, mode, mean, values);
    }
  }
  __syncwarp();
  if (is_split) draw_split_luma(canvas, macroblock);

  const auto [plane, y, length] = line_of_thread();
  for (i32 x = 0; x < length; x += 4) {
    *reinterpret_cast<u32*>(sample_at(tile_at(picture, row, column), plane, y, x)) =
        *reinterpret_cast<u32*>(canvas.at(plane, y, x));
  }
  __syncwarp();  // the next macroblock overwrites the canvas
  return is_bounded;
}

// A block for each image. It ends by writing the status to the host's pinned memory.
KERNEL(THREADS, 3) webp_predict(const Decoding args) {
  __shared__ Canvas canvases[THREADS / 32];
  const Picture picture = picture_of_block(args);
  // A macroblock needs the one above it and to its right.
  const i32 steps = picture.status ? 0 : picture.columns + 2 * (picture.rows - 1);
  bool is_bounded = true;
  for (i32 step = 0; step < steps; step++) {
    each_at_step<2>(picture, step, [&](i32 row, i32 column) {
      is_bounded &= draw_macroblock(picture, row, column, canvases[threadIdx.x / 32]);
    });
    __syncthreads();
  }
  const u32 status = __syncthreads_or(!is_bounded) ? DAMAGED : picture.status;
  if (threadIdx.x == 0) reinterpret_cast<u32*>(args.report)[picture.index] = status;
}
