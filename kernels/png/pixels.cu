// Turns inflated rows into RGB.
//
// A byte depends on those to its left and above it. So a warp takes a band of rows, and each thread
// stays one step behind the thread that has the row above. The bands follow each other likewise.

constexpr u32 STEP_WORDS = STEP_BYTES / 4;
constexpr u32 STEPS_AHEAD = 4;  // a thread loads so many steps while it works on the last ones

// A band's last row also goes to the cells, which are free by now, for the band below. Each word
// is stored in one piece with this mark, so whoever sees the mark has the word, with no fence.
constexpr u64 POSTED = 0xFFFFFFFFull << 32;
static_assert(SPAN_START < 0xFFFF, "no cell may look like the mark");

DEVICE void post(volatile u64* to, uint4 step) {
  to[0] = POSTED | step.x;
  to[1] = POSTED | step.y;
  to[2] = POSTED | step.z;
  to[3] = POSTED | step.w;
}

DEVICE u8* samples_of(const Picture& picture, u32 y) {
  return reinterpret_cast<u8*>(picture.samples + u64(y) * picture.pitch + STEP_BYTES);
}

DEVICE u32 filter_of(const Picture& picture, u32 y) {
  return y < picture.layout.height ? samples_of(picture, y)[-1] : 0;
}

// Unfilters one row, a step at a time. A step need not hold whole pixels.
//
// A warp's rows have different filters, so it must not branch on them. Paeth's filter gives the
// same as each simpler one if the bytes that this ignores are zero.
template <u32 CHANNELS> struct RowFilter {
  const u32 left_mask, up_mask, corner_mask, average_mask;
  i32 left[CHANNELS] = {}, corner[CHANNELS] = {};  // of the next bytes, in their order

  DEVICE explicit RowFilter(u32 filter)
      : left_mask(filter == SUB || filter > UP ? 255 : 0),
        up_mask(filter >= UP ? ~0u : 0),
        corner_mask(filter == PAETH ? 255 : 0),
        average_mask(filter == AVERAGE ? 255 : 0) {}

  DEVICE u32 undo(u32 stored, u32 above) {
    u32 made = 0;
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
      const i32 up = byte_of(above & up_mask, i);
      const u32 nearest = paeth(left[0], up, corner[0]), average = (left[0] + up) >> 1;
      const u32 byte = (stored >> 8 * i) + (nearest ^ ((nearest ^ average) & average_mask));
#pragma unroll
      for (u32 c = 1; c < CHANNELS; c++) left[c - 1] = left[c], corner[c - 1] = corner[c];
      left[CHANNELS - 1] = byte & left_mask, corner[CHANNELS - 1] = up & corner_mask;
      made = __funnelshift_r(made, byte, 8);
    }
    return made;
  }

  DEVICE uint4 undo(uint4 stored, uint4 above) {
    return {undo(stored.x, above.x), undo(stored.y, above.y), undo(stored.z, above.z),
            undo(stored.w, above.w)};
  }
};

using Above = uint4[STEPS_AHEAD][BAND_ROWS + 1];  // the step above, for each turn and thread

template <u32 CHANNELS> DEVICE void unfilter(const Picture& picture, u32 band, Above& above) {
  const u32 t = threadIdx.x, y = band * BAND_ROWS + t, height = picture.layout.height;
  const u32 steps = picture.pitch / STEP_BYTES - 1, words = steps * STEP_WORDS;
  const u32 own_steps = y < height ? steps : 0;
  uint4* const row = reinterpret_cast<uint4*>(samples_of(picture, y));
  RowFilter<CHANNELS> filter(filter_of(picture, y));
  volatile u64* const outbox = reinterpret_cast<u64*>(picture.cells) + u64(band) * words;
  const bool posts = t == BAND_ROWS - 1 && y + 1 < height;
  const bool waits = band && filter_of(picture, band * BAND_ROWS) > SUB;

  // The first threads each fetch a word of the row above the band.
  const auto fetch = [&](u32 turn) -> u64 {
    const u32 word = turn * STEP_WORDS + t;
    return waits && t < STEPS_AHEAD * STEP_WORDS && word < words ? (outbox - words)[word] : POSTED;
  };
  uint4 ahead[STEPS_AHEAD] = {};
  const auto load = [&](u32 i, u32 turn) {
    if (turn - t < own_steps) ahead[i] = row[turn - t];
  };
#pragma unroll
  for (u32 i = 0; i < STEPS_AHEAD; i++) load(i, i);
  u64 fetched = fetch(0);
  const u32 turns = steps + least<u32>(height - band * BAND_ROWS, BAND_ROWS) - 1;
  for (u32 turn = 0; turn < turns; turn += STEPS_AHEAD) {
    while (__syncthreads_or(fetched < POSTED)) fetched = fetch(turn);
    if (t < STEPS_AHEAD * STEP_WORDS) {
      reinterpret_cast<u32*>(above[t / STEP_WORDS])[t % STEP_WORDS] = u32(fetched);
    }
    fetched = fetch(turn + STEPS_AHEAD);
    uint4 stored[STEPS_AHEAD];
#pragma unroll
    for (u32 i = 0; i < STEPS_AHEAD; i++) stored[i] = ahead[i];
#pragma unroll
    for (u32 i = 0; i < STEPS_AHEAD; i++) load(i, turn + STEPS_AHEAD + i);
#pragma unroll 1
    for (u32 i = 0; i < STEPS_AHEAD; i++) {
      const u32 step = turn + i - t;
      __syncthreads();
      if (step < own_steps) {
        const uint4 made = filter.undo(stored[0], above[i][t]);
        row[step] = above[(i + 1) % STEPS_AHEAD][t + 1] = made;
        if (posts) post(outbox + step * STEP_WORDS, made);
      }
#pragma unroll
      for (u32 j = 1; j < STEPS_AHEAD; j++) stored[j - 1] = stored[j];
    }
  }
}

// A block for each band. They take the bands in the order in which they start, so the band that
// one waits for is always under way, however few blocks the GPU has room for.
KERNEL(BAND_ROWS) png_unfilter(const Decoding args) {
  __shared__ Above above;
  u32 ticket = threadIdx.x ? 0 : atomicAdd(reinterpret_cast<u32*>(args.tickets), 1);
  ticket = __shfl_sync(WHOLE_WARP, ticket, 0);
  Picture& picture = picture_of(args, &Picture::first_band, ticket);
  if (picture.status) return;
  const u32 band = ticket - picture.first_band, channels = picture.layout.channels;
  if (filter_of(picture, band * BAND_ROWS + threadIdx.x) > PAETH) picture.has_bad_filter = true;
  if (channels == 1) unfilter<1>(picture, band, above);
  if (channels == 2) unfilter<2>(picture, band, above);
  if (channels == 3) unfilter<3>(picture, band, above);
  if (channels == 4) unfilter<4>(picture, band, above);
}

// A thread makes EXPAND_PIXELS pixels of four bytes, from a palette or on a background.
KERNEL(THREADS) png_expand(const Decoding args) {
  const Picture picture = picture_of(args, &Picture::first_expand);
  const Layout& layout = picture.layout;
  const u32* palette = reinterpret_cast<const u32*>(picture.palette);
  const u32 first = (blockIdx.x - picture.first_expand) * THREADS * EXPAND_PIXELS + threadIdx.x;
  for (u32 i = 0; i < EXPAND_PIXELS; i++) {
    const u32 pixel = first + i * THREADS, y = pixel / layout.width, x = pixel % layout.width;
    if (y >= layout.height) return;
    const u8* row = samples_of(picture, y);
    reinterpret_cast<u32*>(picture.rgb)[pixel] = expanded(layout, palette, row, x);
  }
}

// A thread writes one image's status to the host's pinned memory.
KERNEL(THREADS) png_report(const Decoding args) {
  const u32 index = blockIdx.x * THREADS + threadIdx.x;
  if (index >= args.count) return;
  const Picture& picture = reinterpret_cast<const Picture*>(args.pictures)[index];
  const u32 verdict = has_its_checksum(picture) && !picture.has_bad_filter ? DECODED : DAMAGED;
  reinterpret_cast<u32*>(args.report)[index] = picture.status ? picture.status : verdict;
}
