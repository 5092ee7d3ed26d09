// The blur before a resize in f32. Its weights are a matrix, so the terms give only the samples.

fn blend(y: Terms, x: Terms, channel: u32) -> Bits {
  var total = Bits();
  for (var i = 0u; i < y.count; i++) {
    for (var j = 0u; j < x.count; j++) {
      let weight = load_32(args.weights + 4 * (i * x.count + j));
      total = fused_f32(value_of(y, i, x, j, channel), weight, total);
    }
  }
  return total;
}
