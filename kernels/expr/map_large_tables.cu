// `map`, for an expression with tables of 65,536 entries. They fill most of a multiprocessor's
// shared memory, so each block copies them once and then does many tiles.
//
// Random entries collide in the banks, and a warp's lookup takes about four cycles. At the speed
// of a copy on an H100, it has ten.

KERNEL(THREADS, 1) map_large_tables(const Tiles args) {
  stage_large_tables(args);
  __syncthreads();
  for (u64 thread = thread_number();; thread += gridDim.x * THREADS) {
    const Cursor at = locate(args, thread);
    if (at.lanes[0] == 0) return;
    Value tile[WIDTH][LANES];
    evaluate(args, at, tile);
    store(place(args.operands[0], at), at, tile);
  }
}
