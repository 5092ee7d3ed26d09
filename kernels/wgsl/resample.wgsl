// The 8-bit resizes, in integers. The detail of some terms is their weights' fractional bits.

fn line(y: Terms, i: u32, x: Terms, channel: u32) -> i32 {
  var total = 0u;
  for (var j = 0u; j < x.count; j++) {
    total += weight_of(x, j) * load_8(address_of(y, i, x, j, channel)).x;
  }
  return i32(total);
}

fn level(total: i32, bits: u32) -> i32 { return clamp((total + (1 << bits) / 2) >> bits, 0, 255); }

fn blend(y: Terms, x: Terms, channel: u32) -> Bits {
  var total = 0;
  for (var i = 0u; i < y.count; i++) {
    let wide = line(y, i, x, channel);
    let weight = i32(weight_of(y, i));
    // OpenCV keeps its sums wide between the axes, and drops bits at these points.
    total += select(level(wide, x.detail) * weight, ((wide >> 4) * weight) >> 16, IS_OPENCV);
  }
  return Bits(u32(level(total, select(y.detail, 2, IS_OPENCV))), 0);
}
