// Evaluates an expression into memory. A thread does one tile; operand 0 is the target.

KERNEL(THREADS) map(const Tiles args) {
  Cursor at = locate(args, thread_number());
  // A thread past the end must still stage tables and reach the barrier. It stores nothing.
  if (at.lanes[0] == 0) at = {};
  Value tile[WIDTH][LANES];
  evaluate(args, at, tile);
  store(place(args.operands[0], at), at, tile);
}
