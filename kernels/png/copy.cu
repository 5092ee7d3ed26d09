// The second half of inflating: a block turns one file's tokens into bytes, in the same memory.
//
// It takes a tile at a time, and each thread COPY_BYTES in a row. A byte that copies one of an
// earlier tile is known at once. Any other points at a cell of this tile, and takes over what that
// cell holds until it is known, which halves every chain in each round.

constexpr u32 POINTER = 256;  // a cell holds a byte, or this plus the number of another cell
constexpr u32 ADLER = 65521;
static_assert(POINTER + TILE_BYTES < 1 << 16 && COPY_BYTES % 8 == 0);

// Makes cells of a thread's tokens. `run` is the place and the value of the last token before them.
DEVICE void point(u32 (&cells)[COPY_BYTES], u32 run, const u8* tile) {
  const i32 first = threadIdx.x * COPY_BYTES;
  i32 start = run >> 16, token = run & 0xFFFF;
  // A match that overlaps itself repeats the bytes before its start.
  i32 behind = token - DISTANCE - (first - start) % most<i32>(token - DISTANCE, 1);
#pragma unroll
  for (i32 i = 0; i < COPY_BYTES; i++, behind--) {
    if (cells[i] != CONTINUED) start = first + i, token = cells[i], behind = 0;
    if (behind == 0) behind = token - DISTANCE;
    const i32 source = start - behind;
    cells[i] = token <= i32(DISTANCE) ? token - LITERAL : source < 0 ? source : POINTER + source;
  }
  // In a loop of their own, the loads do not wait for each other.
#pragma unroll
  for (i32 i = 0; i < COPY_BYTES; i++) {
    if (i32(cells[i]) < 0) cells[i] = tile[i32(cells[i])];
  }
}

DEVICE void resolve(u32 (&cells)[COPY_BYTES]) {
  __shared__ uint4 shared[TILE_BYTES / 8];
  for (;;) {
    u32 any = 0;
#pragma unroll
    for (i32 i = 0; i < COPY_BYTES; i += 8) {
      const auto pair = [&](i32 j) {
        any |= cells[i + j] | cells[i + j + 1];
        return cells[i + j] | cells[i + j + 1] << 16;
      };
      shared[(threadIdx.x * COPY_BYTES + i) / 8] = {pair(0), pair(2), pair(4), pair(6)};
    }
    if (!__syncthreads_or(any >= POINTER)) return;
#pragma unroll
    for (i32 i = 0; i < COPY_BYTES; i++) {
      if (cells[i] >= POINTER) cells[i] = reinterpret_cast<const u16*>(shared)[cells[i] - POINTER];
    }
    __syncthreads();
  }
}

KERNEL(THREADS) png_copy(const Decoding args) {
  Picture& picture = picture_of_block(args);
  if (picture.status) return;
  const u64 size = picture.size, rows = picture.rows;
  const u32 first = threadIdx.x * COPY_BYTES;
  u64 plain = 0, weighted = 0;  // this thread's parts of the two sums of Adler's checksum
  u32 carried = 0;              // the last token of the tiles before
  for (u64 base = 0; base < size; base += TILE_BYTES) {
    u32 cells[COPY_BYTES], run = 0, latest;
#pragma unroll
    for (i32 i = 0; i < COPY_BYTES; i += 8) {
      const uint4 vector = *reinterpret_cast<const uint4*>(rows + 2 * (base + first + i));
      const u32 pairs[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
      for (i32 j = 0; j < 8; j++) {
        cells[i + j] = pairs[j / 2] >> j % 2 * 16 & 0xFFFF;
        if (cells[i + j] != CONTINUED) run = (first + i + j) << 16 | cells[i + j];
      }
    }
    run = scan_block<THREADS>(run, latest, [](u32 a, u32 b) { return b ? b : a; });
    u8* const tile = reinterpret_cast<u8*>(rows + base);
    point(cells, run ? run : carried, tile);
    carried = latest ? latest & 0xFFFF : carried;
    resolve(cells);

    const i64 left = size - base - first;
    const i32 count = clamp<i64>(left, 0, COPY_BYTES);
    u32 sum = 0, moment = 0;
#pragma unroll
    for (i32 i = 0; i < COPY_BYTES; i += 8) {
      u32 words[2] = {};
#pragma unroll
      for (i32 j = 0; j < 8; j++) {
        const u32 byte = i + j < count ? cells[i + j] : 0;
        words[j / 4] |= byte << j % 4 * 8, sum += byte, moment += (i + j) * byte;
      }
      *reinterpret_cast<uint2*>(tile + first + i) = {words[0], words[1]};
    }
    plain += sum, weighted += (u64(left) % ADLER + ADLER) * sum - moment;
  }
  sum_block<THREADS>(plain, plain), sum_block<THREADS>(weighted, weighted);
  const u32 checksum = (size + weighted) % ADLER << 16 | (1 + plain) % ADLER;
  if (threadIdx.x == 0 && checksum != picture.checksum) picture.status = DAMAGED;
}
