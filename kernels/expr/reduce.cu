// Evaluates an expression and shortens one axis by a few levels of the reduction tree: neighbours
// are combined in pairs, then those results in pairs. Launches repeat until one element is left.
// The generated code gives `combine`, its neutral element `identity`, and ALONG_LANES.

// The axis is the tile's own. A thread combines each run, then `group` threads of a warp combine.
DEVICE void along_lanes(const Tiles& args, const Cursor& at) {
  Value tile[WIDTH][LANES] = {};
  if (at.lanes[0]) evaluate(args, at, tile);
  Cursor out = at;
  out.index[0] >>= __ffs(args.group) - 1;
#pragma unroll
  for (i32 c = 0; c < WIDTH; c++) {
#pragma unroll
    for (i32 l = 0; l < LANES; l++) {
      if (l >= at.lanes[c]) tile[c][l] = identity();
    }
#pragma unroll
    for (i32 distance = 1; distance < LANES; distance *= 2) {
#pragma unroll
      for (i32 l = 0; l < LANES; l += 2 * distance) {
        tile[c][l] = combine(tile[c][l], tile[c][l + distance]);
      }
    }
    Value value = tile[c][0];
#pragma unroll
    for (i32 distance = 1; distance < MAX_GROUP; distance *= 2) {
      const Value other = __shfl_down_sync(WHOLE_WARP, value, distance);
      if (distance < args.group) value = combine(value, other);
    }
    if (at.lanes[c] && (threadIdx.x & (args.group - 1)) == 0) {
      const Place target = place(args.operands[0], out);
      *reinterpret_cast<Value*>(target.address + c * target.run) = value;
    }
  }
}

// The axis is the last dimension, and a tile's runs are four steps along it. A thread combines
// `group` steps, keeping an unfinished subtree for each level, as a binary counter keeps carries.
DEVICE void across_tiles(const Tiles& args, const Cursor& start) {
  constexpr i32 LEVELS = 3;
  static_assert(WIDTH == 4 && WIDTH << LEVELS == MAX_GROUP);
  if (start.lanes[0] == 0) return;
  const i64 left = args.reduced_length - i64(start.index[RANK - 1]) * args.group;
  const i32 steps = least<i64>(left, args.group);
  Value total[1][LANES], waiting[LEVELS][LANES] = {};
#pragma unroll 1
  for (Cursor at = start; at.step < args.group; at.step += WIDTH) {
    Value tile[WIDTH][LANES] = {};
#pragma unroll
    for (i32 c = 0; c < WIDTH; c++) at.lanes[c] = at.step + c < steps ? start.lanes[0] : 0;
    if (at.lanes[0]) evaluate(args, at, tile);
#pragma unroll
    for (i32 l = 0; l < LANES; l++) {
      const auto step = [&](i32 c) { return at.lanes[c] ? tile[c][l] : identity(); };
      total[0][l] = combine(combine(step(0), step(1)), combine(step(2), step(3)));
    }
    bool carrying = true;
#pragma unroll
    for (i32 level = 0; level < LEVELS; level++) {
      const bool is_waiting = at.step / WIDTH >> level & 1;
#pragma unroll
      for (i32 l = 0; l < LANES; l++) {
        if (carrying && is_waiting) total[0][l] = combine(waiting[level][l], total[0][l]);
        else if (carrying) waiting[level][l] = total[0][l];
      }
      carrying &= is_waiting;
    }
  }
  store(place(args.operands[0], start), start, total);
}

KERNEL(THREADS) reduce(const Tiles args) {
  if constexpr (ALONG_LANES) along_lanes(args, locate(args));
  else across_tiles(args, locate(args));
}
