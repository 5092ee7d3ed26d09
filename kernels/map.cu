// Evaluates an expression into memory. A thread does one tile; operand 0 is the target.

KERNEL(THREADS) map(const Tiles args) {
  const Cursor at = locate(args);
  if (at.lanes[0] == 0) return;
  Value tile[WIDTH][LANES];
  evaluate(args, at, tile);
  store(place<false>(args.operands[0], at), at, tile);
}
