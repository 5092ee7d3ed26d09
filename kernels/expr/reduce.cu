// Evaluates an expression and shortens one axis by some levels of the reduction tree: neighbours
// are combined in pairs, then those results in pairs. Launches repeat until one element is left.
// The generated code gives `combine`, its neutral element `identity`, and ALONG_LANES.

// Carries the tree on over threads that are `nearest` apart, within each `span` of the block.
// Returns whether this thread has the results. Every thread of the block must call this.
template <i32 N> DEVICE bool combine_in_block(Value (&values)[N], i32 nearest, i32 span) {
  __shared__ Value handed[N][THREADS];  // a thread writes once, so one barrier a level is enough
  const i32 offset = threadIdx.x & (span - 1) & -nearest;
#pragma unroll 1
  for (i32 distance = nearest; distance < span; distance *= 2) {
    const i32 in_pair = offset & (2 * distance - 1);
    if (in_pair == distance) {
#pragma unroll
      for (i32 i = 0; i < N; i++) handed[i][threadIdx.x] = values[i];
    }
    __syncthreads();
    if (in_pair == 0) {
#pragma unroll
      for (i32 i = 0; i < N; i++) values[i] = combine(values[i], handed[i][threadIdx.x + distance]);
    }
  }
  return offset == 0;
}

// Evaluates a tile, and combines the lanes of each run.
DEVICE void combine_lanes(const Tiles& args, const Cursor& at, Value (&runs)[WIDTH]) {
  Value tile[WIDTH][LANES];
  evaluate(args, at, tile);
  if (!at.is_whole()) {
#pragma unroll
    for (i32 i = 0; i < WIDTH * LANES; i++) {
      if (i % LANES >= at.lanes[i / LANES]) tile[i / LANES][i % LANES] = identity();
    }
  }
#pragma unroll
  for (i32 c = 0; c < WIDTH; c++) {
#pragma unroll
    for (i32 distance = 1; distance < LANES; distance *= 2) {
#pragma unroll
      for (i32 l = 0; l < LANES; l += 2 * distance) {
        tile[c][l] = combine(tile[c][l], tile[c][l + distance]);
      }
    }
    runs[c] = tile[c][0];
  }
}

// The axis is the tile's own, and `group` threads make one result. Those of a warp read four
// stretches of the axis, one after another, and each has a run in each stretch.
DEVICE void along_lanes(const Tiles& args) {
  const i32 in_warp = least(args.group, 32);
  Cursor at = position(args, thread_number());
  at.step = at.index[0] & (in_warp - 1);
  at.index[0] -= at.step;
  count_lanes(args, at, i64(at.index[0]) * WIDTH + at.step);
  Value runs[] = {identity(), identity(), identity(), identity()};
  if (at.lanes[0]) combine_lanes(args, at, runs);
#pragma unroll
  for (i32 distance = 1; distance < 32; distance *= 2) {
    if (distance >= in_warp) break;
#pragma unroll
    for (i32 c = 0; c < WIDTH; c++) {
      runs[c] = combine(runs[c], __shfl_down_sync(WHOLE_WARP, runs[c], distance));
    }
  }
  Value total[] = {combine(combine(runs[0], runs[1]), combine(runs[2], runs[3]))};
  if (combine_in_block(total, in_warp, args.group) && at.step == 0 && at.lanes[0]) {
    at.index[0] >>= __ffs(args.group) - 1;
    *reinterpret_cast<Value*>(place(args.operands[0], at).address) = total[0];
  }
}

// The axis is the last dimension, and a tile's runs are four steps along it. A block combines
// `group` steps, in `slices` that each have their own threads. A thread keeps an unfinished subtree
// for each level, as a binary counter keeps carries.
DEVICE void across_tiles(const Tiles& args) {
  constexpr i32 LEVELS = 3;
  static_assert(WIDTH << LEVELS == MAX_SLICE);
  const i32 shift = __ffs(args.slices) - 1;
  const i32 tiles = THREADS >> shift, each = args.group >> shift;
  Cursor start = locate(args, u64(blockIdx.x) * tiles + (threadIdx.x & (tiles - 1)));
  if (start.lanes[0] == 0) start = {};  // it must reach the barriers, and stores nothing
  const i32 first = (threadIdx.x << shift) / THREADS * each;
  const i32 steps = least<i64>(args.steps - i64(start.index[RANK - 1]) * args.group, args.group);
  Value total[1][LANES], waiting[LEVELS][LANES] = {};
  Cursor at = start;
#pragma unroll 1
  for (i32 turn = 0; turn * WIDTH < each; turn++) {
    Value tile[WIDTH][LANES];
    // Past the last step, it reads the first again. A branch around the loads costs many registers.
    const i32 left = steps - (first + turn * WIDTH);
    at.step = left > 0 ? steps - left : 0;
#pragma unroll
    for (i32 c = 1; c < WIDTH; c++) at.lanes[c] = c < left ? at.lanes[0] : 0;
    evaluate(args, at, tile);
#pragma unroll
    for (i32 l = 0; l < LANES; l++) {
      const auto step = [&](i32 c) { return c < left ? tile[c][l] : identity(); };
      total[0][l] = combine(combine(step(0), step(1)), combine(step(2), step(3)));
    }
    bool carrying = true;
#pragma unroll
    for (i32 level = 0; level < LEVELS; level++) {
      const bool is_waiting = turn >> level & 1;
#pragma unroll
      for (i32 l = 0; l < LANES; l++) {
        if (carrying && is_waiting) total[0][l] = combine(waiting[level][l], total[0][l]);
        else if (carrying) waiting[level][l] = total[0][l];
      }
      carrying &= is_waiting;
    }
  }
  if (combine_in_block(total[0], tiles, THREADS)) {
    store(place(args.operands[0], start), start, total);
  }
}

KERNEL(THREADS) reduce(const Tiles args) {
  static_assert(WIDTH == 4);
  if constexpr (ALONG_LANES) along_lanes(args);
  else across_tiles(args);
}
