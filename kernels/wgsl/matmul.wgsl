// Adds some terms to each sum of a matrix product, in order. A term is two loads and many
// integer instructions, so the operands are not tiled in workgroup memory.

fn element(index: u32) -> Bits {
  let row = index / args.columns;
  let column = index % args.columns;
  var total = load_32(args.sums + row * args.sums_down + column * args.sums_across);
  for (var k = 0u; k < args.terms; k++) {
    let a = load_32(args.left + row * args.left_down + k * args.left_across);
    let b = load_32(args.right + k * args.right_down + column * args.right_across);
    total = add_f32(total, mul_f32(a, b));
  }
  return total;
}
