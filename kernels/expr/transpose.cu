// `map`, for an input that is dense along another axis than the target is.
//
// A block evaluates a rectangle with its lanes along the input's dense axis, turns it in shared
// memory, and stores it with its lanes along the target's. The first two dimensions count the
// rectangles along those two axes.

constexpr i32 ALONG = SIDE * LANES, ACROSS = SIDE * WIDTH;  // the rectangle's size
static_assert(SIDE * SIDE == THREADS && LANES % WIDTH == 0);

// Neighbours in the target, which go through shared memory together.
struct __align__(WIDTH * sizeof(Value) < 16 ? WIDTH * sizeof(Value) : 16) Neighbours {
  Value values[WIDTH];
};

// Moves to the tile (`first`, `second`) of a rectangle that has `firsts` by `seconds` of them. An
// operand's strides along those two dimensions are from one of its tiles to the next.
DEVICE Cursor within(Cursor at, i32 first, i32 firsts, i32 second, i32 seconds) {
  at.index[0] = at.index[0] * firsts + first;
  at.index[1] = at.index[1] * seconds + second;
  return at;
}

DEVICE void count_lanes(Cursor& at, i64 lanes_left, i64 runs_left) {
#pragma unroll
  for (i32 c = 0; c < WIDTH; c++) {
    at.lanes[c] = c < runs_left ? clamp<i64>(lanes_left, 0, LANES) : 0;
  }
}

KERNEL(THREADS) transpose(const Tiles args) {
  // Each thread's lines have their own order, which spreads a warp's stores over the banks.
  __shared__ Neighbours lines[ALONG][SIDE];
  const Cursor rectangle = position(args, blockIdx.x);
  Value tile[WIDTH][LANES] = {};

  i32 first = threadIdx.x % SIDE, second = threadIdx.x / SIDE;
  Cursor at = within(rectangle, first, SIDE, second, SIDE);
  count_lanes(at, args.length - i64(at.index[0]) * LANES, args.steps - i64(at.index[1]) * WIDTH);
  if (at.lanes[0]) evaluate(args, at, tile);
#pragma unroll
  for (i32 l = 0; l < LANES; l++) {
    Neighbours neighbours;
#pragma unroll
    for (i32 c = 0; c < WIDTH; c++) neighbours.values[c] = tile[c][l];
    lines[first * LANES + l][second ^ first] = neighbours;
  }
  __syncthreads();

  first = threadIdx.x / (ACROSS / LANES), second = threadIdx.x % (ACROSS / LANES);
#pragma unroll
  for (i32 c = 0; c < WIDTH; c++) {
    const i32 line = first * WIDTH + c;
#pragma unroll
    for (i32 l = 0; l < LANES; l += WIDTH) {
      const Neighbours neighbours = lines[line][((second * LANES + l) / WIDTH) ^ (line / LANES)];
#pragma unroll
      for (i32 i = 0; i < WIDTH; i++) tile[c][l + i] = neighbours.values[i];
    }
  }
  at = within(rectangle, first, ALONG / WIDTH, second, ACROSS / LANES);
  count_lanes(at, args.steps - i64(at.index[1]) * LANES, args.length - i64(at.index[0]) * WIDTH);
  store(place(args.operands[0], at), at, tile);
}
