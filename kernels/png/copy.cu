// Undoes the matches: a block turns the tokens of one span into bytes, in the same cells.
//
// It takes a tile at a time, and each thread COPY_CELLS in a row. A byte that copies one of an
// earlier tile is known at once. Any other points at a cell of this tile, and takes over what that
// cell holds until it is known, which halves every chain in each round. The bytes before the span
// are not known yet, so a copy of one gets a marker, which is copied on like any byte.

constexpr i32 WINDOW = 1 << 15;  // how far back a match can reach
// A cell holds a byte, or a marker: SPAN_START less how far before the span its byte lies. Within
// a tile it may hold POINTER plus a place in shared memory.
constexpr u32 MARKER = 256, SPAN_START = MARKER + WINDOW, POINTER = SPAN_START;

// A spare word after each thread's cells spreads the banks.
DEVICE constexpr u32 shared_place(u32 cell) { return cell + cell / COPY_CELLS * 2; }
static_assert(POINTER + shared_place(TILE_CELLS) < 1 << 16 && COPY_CELLS % 8 == 0);

// Makes cells of a thread's tokens. `run` is the place and the value of the last token before them.
// The span has `done` cells before the tile.
DEVICE void point(u32 (&cells)[COPY_CELLS], u32 run, const u16* tile, i32 done) {
  const i32 first = threadIdx.x * COPY_CELLS;
  i32 start = run >> 16, token = run & 0xFFFF;
  // A match that overlaps itself repeats the bytes before its start.
  i32 behind = token - DISTANCE - (first - start) % most<i32>(token - DISTANCE, 1);
#pragma unroll
  for (i32 i = 0; i < COPY_CELLS; i++, behind--) {
    if (cells[i] != CONTINUED) start = first + i, token = cells[i], behind = 0;
    if (behind == 0) behind = token - DISTANCE;
    const i32 source = start - behind;
    const u32 earlier = source < -done ? SPAN_START + done + source : source;
    const u32 copied = source < 0 ? earlier : POINTER + shared_place(source);
    cells[i] = token <= i32(DISTANCE) ? token - LITERAL : copied;
  }
  // In a loop of their own, the loads do not wait for each other.
#pragma unroll
  for (i32 i = 0; i < COPY_CELLS; i++) {
    if (i32(cells[i]) < 0) cells[i] = tile[i32(cells[i])];
  }
}

DEVICE void follow_pointers(u32 (&cells)[COPY_CELLS]) {
  __shared__ u32 pairs[shared_place(TILE_CELLS) / 2];
  u32* const own = pairs + shared_place(threadIdx.x * COPY_CELLS) / 2;
  for (bool has_changed = true;;) {
    u32 highest = 0;
    if (has_changed) {
#pragma unroll
      for (i32 i = 0; i < COPY_CELLS; i += 2) {
        own[i / 2] = cells[i] | cells[i + 1] << 16;
        highest = most(highest, most(cells[i], cells[i + 1]));
      }
    }
    has_changed = highest >= POINTER;
    if (!__syncthreads_or(has_changed)) return;
    if (has_changed) {
#pragma unroll
      for (i32 i = 0; i < COPY_CELLS; i++) {
        if (cells[i] >= POINTER) cells[i] = reinterpret_cast<const u16*>(pairs)[cells[i] - POINTER];
      }
    }
    __syncthreads();
  }
}

KERNEL(THREADS, 4) png_copy(const Decoding args) {
  Picture& picture = picture_of(args, &Picture::first_span);
  if (__syncthreads_or(picture.status)) return;  // the first span may be setting it
  const Span span(picture);
  const u32 first = threadIdx.x * COPY_CELLS;
  u32 carried = 0;  // the last token of the tiles before
  u32 all_pairs = 0;
  for (u32 done = 0; done < span.count; done += TILE_CELLS) {
    uint4* const own = reinterpret_cast<uint4*>(span.cells + done + first);
    u32 cells[COPY_CELLS], run = 0, latest;
#pragma unroll
    for (i32 i = 0; i < COPY_CELLS; i += 8) {
      const uint4 vector = own[i / 8];
      const u32 pairs[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
      for (i32 j = 0; j < 8; j++) {
        cells[i + j] = pairs[j / 2] >> j % 2 * 16 & 0xFFFF;
        if (cells[i + j] != CONTINUED) run = (first + i + j) << 16 | cells[i + j];
      }
    }
    run = scan_block<THREADS>(run, latest, [](u32 a, u32 b) { return b ? b : a; });
    point(cells, run ? run : carried, span.cells + done, done);
    carried = latest ? latest & 0xFFFF : carried;
    follow_pointers(cells);
#pragma unroll
    for (i32 i = 0; i < COPY_CELLS; i += 8) {
      const auto pair = [&](i32 j) { return cells[i + j] | cells[i + j + 1] << 16; };
      own[i / 8] = {pair(0), pair(2), pair(4), pair(6)};
      all_pairs |= pair(0) | pair(2) | pair(4) | pair(6);
    }
  }
  const bool has_markers = all_pairs & 0xFF00FF00;
  if (span.is_first && has_markers) picture.status = DAMAGED;  // nothing lies before it
}
