// The resizes in f32 that weigh four corners in one sum: `one_pass` in ../interpolation.cuh.
// The detail of some terms is the fraction of the way from one sample to the next.

const UNIT = Bits(0x3F800000, 0);

fn rest_of(fraction: Bits) -> Bits { return add_f32(UNIT, fraction ^ Bits(SIGN, 0)); }
fn widened(x: Bits) -> Bits { return to_float(from_float(x, F32), F64); }

// Mixes two f64 by a fraction that is first rounded to 11 bits.
fn mixed(a: Bits, b: Bits, fraction: Bits) -> Bits {
  let steps = add_f32(mul_f32(fraction, Bits(0x45000000, 0)), Bits(0x3F000000, 0));  // * 2048 + 0.5
  let share = mul_f32(whole(steps, F32, DOWNWARDS), Bits(0x3A000000, 0));  // / 2048
  return add_f64(mul_f64(widened(rest_of(share)), a), mul_f64(widened(share), b));
}

fn blend(y: Terms, x: Terms, channel: u32) -> Bits {
  let top_left = value_of(y, y.count - 1, x, x.count - 1, channel);
  let top_right = value_of(y, y.count - 1, x, 0, channel);
  let bottom_left = value_of(y, 0, x, x.count - 1, channel);
  let bottom_right = value_of(y, 0, x, 0, channel);
  let u = Bits(x.detail, 0);
  let v = Bits(y.detail, 0);
  if HAS_ELEVEN_BITS {
    let upper = mixed(widened(top_left), widened(top_right), u);
    let lower = mixed(widened(bottom_left), widened(bottom_right), u);
    let raised = add_f64(mixed(upper, lower, v), Bits(0, 0x3FE00000));  // + 0.5
    return to_float(from_float(whole(raised, F64, DOWNWARDS), F64), F32);
  }
  var total = mul_f32(mul_f32(rest_of(v), u), top_right);
  total = fused_f32(mul_f32(rest_of(v), rest_of(u)), top_left, total);
  total = fused_f32(mul_f32(v, rest_of(u)), bottom_left, total);
  return fused_f32(mul_f32(v, u), bottom_right, total);
}
