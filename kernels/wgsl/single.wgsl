// IEEE f32 arithmetic in 32-bit integers.
//
// An adapter's own floats will not do: WGSL lets it fuse a product with a sum, round quotients
// and roots loosely, and flush subnormals, and real GPUs do all three.

const SIGN = 0x80000000u;
const INFINITY = 0x7F800000u;
const NAN = 0x7FC00000u;

// A finite size is digits * 2^(field - 150).
struct Parts { field: i32, digits: u32 }

fn parts(size: u32) -> Parts {
  let field = max(size >> 23, 1);
  return Parts(i32(field), size - ((field - 1) << 23));
}

// Here bit 23 leads the digits of a subnormal too.
fn normal_parts(size: u32) -> Parts {
  let stored = parts(size);
  let zeros = countLeadingZeros(stored.digits) - 8;
  return Parts(stored.field - i32(zeros), stored.digits << zeros);
}

fn shifted_sticky(digits: u32, count: i32) -> u32 {
  let n = u32(min(count, 31));
  return (digits >> n) | u32((digits >> n) << n != digits);
}

// Gives the size nearest to digits * 2^(field - 157). The last of the 31 digits marks any loss.
fn nearest(field: i32, digits: u32) -> u32 {
  let zeros = countLeadingZeros(digits) - 1;
  let normal_field = field - i32(zeros);
  let placed = shifted_sticky(digits << zeros, max(1 - normal_field, 0));
  let size = (u32(clamp(normal_field, 1, 255) - 1) << 23) +
             ((placed + 0x3F + (placed >> 7 & 1)) >> 7);
  return select(min(size, INFINITY), 0, digits == 0);
}

fn add_f32(a: Bits, b: Bits) -> Bits {
  let large = max(a.x & ~SIGN, b.x & ~SIGN);
  let small = min(a.x & ~SIGN, b.x & ~SIGN);
  let x = parts(large);
  let y = parts(small);
  let aligned = shifted_sticky(y.digits << 6, x.field - y.field);
  let is_opposed = (a.x ^ b.x) >= SIGN;
  let size = nearest(x.field + 1, (x.digits << 6) + select(aligned, 0 - aligned, is_opposed));
  let sign = select(select(b.x, a.x, large == (a.x & ~SIGN)), a.x & b.x, size == 0) & SIGN;
  let special = select(large | sign, NAN, is_opposed & (small == INFINITY));
  return Bits(select(size | sign, special, large >= INFINITY), 0);
}

fn mul_f32(a: Bits, b: Bits) -> Bits {
  let large = max(a.x & ~SIGN, b.x & ~SIGN);
  let small = min(a.x & ~SIGN, b.x & ~SIGN);
  // If the larger one is subnormal too, the product is zero whatever its digits.
  let x = parts(large);
  let y = normal_parts(small);
  let exact = wide_product(x.digits << 8, y.digits << 7);
  let size = nearest(x.field + y.field - 126, exact.y | u32(exact.x != 0));
  let special = select(large, NAN, small == 0);
  return Bits(select(size, special, large >= INFINITY) | ((a.x ^ b.x) & SIGN), 0);
}

// One step of a long division, on the quotient so far and its remainder.
fn seven_more_digits(state: vec2u, divisor: u32) -> vec2u {
  let digits = (state.y << 7) / divisor;
  return vec2u((state.x << 7) + digits, (state.y << 7) - digits * divisor);
}

fn div_f32(a: Bits, b: Bits) -> Bits {
  let over = a.x & ~SIGN;
  let under = b.x & ~SIGN;
  let x = normal_parts(over);
  let y = normal_parts(under);
  var state = seven_more_digits(seven_more_digits(vec2u(0, x.digits), y.digits), y.digits);
  state = seven_more_digits(seven_more_digits(state, y.digits), y.digits);
  var size = nearest(x.field - y.field + 128, (state.x << 1) | u32(state.y != 0));
  size = select(select(size, 0, under == INFINITY), INFINITY, (under == 0) | (over == INFINITY));
  let is_undefined = (over == under) & ((over == 0) | (over == INFINITY));
  size = select(size, NAN, is_undefined | (max(over, under) > INFINITY));
  return Bits(size | ((a.x ^ b.x) & SIGN), 0);
}

// One step of a long-hand root, on the root so far, its remainder, and the digits still to come.
fn one_more_digit(state: vec3u) -> vec3u {
  let rest = (state.y << 2) | (state.z >> 30);
  let trial = (state.x << 2) | 1;
  let fits = rest >= trial;
  return vec3u((state.x << 1) | u32(fits), select(rest, rest - trial, fits), state.z << 2);
}

fn five_more_digits(state: vec3u) -> vec3u {
  return one_more_digit(one_more_digit(one_more_digit(one_more_digit(one_more_digit(state)))));
}

fn sqrt_f32(a: Bits) -> Bits {
  let x = normal_parts(a.x & ~SIGN);
  let exponent = x.field - 127;
  var state = five_more_digits(vec3u(0, 0, x.digits << u32(7 + (exponent & 1))));
  state = five_more_digits(five_more_digits(five_more_digits(five_more_digits(state))));
  let size = nearest((exponent >> 1) + 127, (state.x << 6) | u32(state.y != 0));
  let is_its_own_root = ((a.x & ~SIGN) == 0) | (a.x == INFINITY);
  return Bits(select(select(size, NAN, a.x > INFINITY), a.x, is_its_own_root), 0);
}
