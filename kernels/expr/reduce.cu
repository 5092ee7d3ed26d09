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

// Combines the lanes of each run. Unless the tile is WHOLE, some of them do not exist.
template <bool WHOLE>
DEVICE void combine_lanes(const Cursor& at, Value (&tile)[WIDTH][LANES], Value (&runs)[WIDTH]) {
#pragma unroll
  for (i32 c = 0; c < WIDTH; c++) {
    Value lanes[LANES];
#pragma unroll
    for (i32 l = 0; l < LANES; l++) lanes[l] = WHOLE || l < at.lanes[c] ? tile[c][l] : identity();
#pragma unroll
    for (i32 distance = 1; distance < LANES; distance *= 2) {
#pragma unroll
      for (i32 l = 0; l < LANES; l += 2 * distance) {
        lanes[l] = combine(lanes[l], lanes[l + distance]);
      }
    }
    runs[c] = lanes[0];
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
  if (at.lanes[0]) {
    Value tile[WIDTH][LANES];
    evaluate(args, at, tile);
    if (at.is_whole()) combine_lanes<true>(at, tile, runs);
    else combine_lanes<false>(at, tile, runs);
  }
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

// Combines the `count` steps from `first` on, for each lane. `count` is a power of two, and is
// limited to MOST. The steps from `end` on do not exist.
template <i32 MOST>
DEVICE void combine_steps(const Tiles& args, Cursor at, i32 first, i32 count, i32 end,
                          Value (&total)[LANES]) {
  if constexpr (MOST == WIDTH) {
    // Past the end, it reads step 0 again. A branch around the loads costs many registers.
    const i32 left = end - first;
    at.step = left > 0 ? first : 0;
#pragma unroll
    for (i32 c = 1; c < WIDTH; c++) at.lanes[c] = c < left ? at.lanes[0] : 0;
    Value tile[WIDTH][LANES];
    evaluate(args, at, tile);
#pragma unroll
    for (i32 l = 0; l < LANES; l++) {
      const auto step = [&](i32 c) { return c < left ? tile[c][l] : identity(); };
      total[l] = combine(combine(step(0), step(1)), combine(step(2), step(3)));
    }
  } else {
#pragma unroll
    for (i32 l = 0; l < LANES; l++) total[l] = identity();
#pragma unroll 1
    for (i32 done = 0; done < least(count, MOST); done += MOST / 2) {
      Value half[LANES];
      combine_steps<MOST / 2>(args, at, first + done, count, end, half);
#pragma unroll
      for (i32 l = 0; l < LANES; l++) total[l] = combine(total[l], half[l]);
    }
  }
}

// The axis is the last dimension, and a tile's runs are four steps along it. A block combines
// `group` steps, in `slices` that each have their own threads.
DEVICE void across_tiles(const Tiles& args) {
  const i32 shift = __ffs(args.slices) - 1;
  const i32 tiles = THREADS >> shift, each = args.group >> shift;
  Cursor at = locate(args, u64(blockIdx.x) * tiles + (threadIdx.x & (tiles - 1)));
  if (at.lanes[0] == 0) at = {};  // it must reach the barriers, and stores nothing
  const i32 slice = (threadIdx.x << shift) / THREADS;
  const i32 end = least<i64>(args.steps - i64(at.index[RANK - 1]) * args.group, args.group);
  Value total[1][LANES];
  combine_steps<MAX_SLICE>(args, at, slice * each, each, end, total[0]);
  if (combine_in_block(total[0], tiles, THREADS)) store(place(args.operands[0], at), at, total);
}

KERNEL(THREADS) reduce(const Tiles args) {
  static_assert(WIDTH == 4);
  if constexpr (ALONG_LANES) along_lanes(args);
  else across_tiles(args);
}
