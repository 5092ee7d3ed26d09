// Evaluates an expression and shortens one axis by a few levels of the reduction tree: neighbours
// are combined in pairs, then those results in pairs. Launches repeat until one element is left.
// The generated code gives `combine`, its neutral element `identity`, and ALONG_LANES.

// The axis is the tile's own. A thread combines its lanes, then `group` threads of a warp combine.
DEVICE void along_lanes(const Tiles& args, const Cursor& at) {
  Value tile[WIDTH][LANES] = {};
  if (at.lanes) evaluate(args, at, tile);
  Cursor out = at;
  out.index[0] /= args.group;
#pragma unroll
  for (i32 c = 0; c < WIDTH; c++) {
#pragma unroll
    for (i32 l = 0; l < LANES; l++) {
      if (l >= at.lanes) tile[c][l] = identity();
    }
#pragma unroll
    for (i32 distance = 1; distance < LANES; distance *= 2) {
#pragma unroll
      for (i32 l = 0; l < LANES; l += 2 * distance) {
        tile[c][l] = combine(tile[c][l], tile[c][l + distance]);
      }
    }
    Value value = tile[c][0];
    for (i32 distance = 1; distance < args.group; distance *= 2) {
      value = combine(value, __shfl_down_sync(WHOLE_WARP, value, distance));
    }
    if (at.lanes && threadIdx.x % args.group == 0) {
      const Place target = place<false>(args.operands[0], out);
      *reinterpret_cast<Value*>(target.address + c * target.channel) = value;
    }
  }
}

// The axis is the last dimension. A thread combines `group` tiles, keeping one unfinished
// subtree for each level, as a binary counter keeps its carries.
DEVICE void across_tiles(const Tiles& args, Cursor at) {
  if (at.lanes == 0) return;
  const i64 steps = args.reduced_length - i64(at.index[RANK - 1]) * args.group;
  Value tile[WIDTH][LANES], waiting[LEVELS][WIDTH][LANES] = {};
  for (; at.step < args.group; at.step++) {
    if (at.step < steps) {
      evaluate(args, at, tile);
    } else {
#pragma unroll
      for (i32 i = 0; i < WIDTH * LANES; i++) tile[i / LANES][i % LANES] = identity();
    }
#pragma unroll
    for (i32 level = 0; level < LEVELS; level++) {
      const bool carries = at.step >> level & 1;
#pragma unroll
      for (i32 i = 0; i < WIDTH * LANES; i++) {
        Value &left = waiting[level][i / LANES][i % LANES], &right = tile[i / LANES][i % LANES];
        if (carries) right = combine(left, right);
        else left = right;
      }
      if (!carries) break;
    }
  }
  at.step = 0;
  store(place<false>(args.operands[0], at), at.lanes, tile);
}

KERNEL(THREADS) reduce(const Tiles args) {
  if constexpr (ALONG_LANES) along_lanes(args, locate(args));
  else across_tiles(args, locate(args));
}
