// Unsigned integers of 64 bits, which WGSL lacks. A value of any type is held as its bits in one.

alias Bits = vec2u;  // the low word, and then the high one
const ONE = Bits(1, 0);

fn truth(holds: bool) -> Bits { return Bits(u32(holds), 0); }
fn below(a: Bits, b: Bits) -> bool { return (a.y < b.y) | ((a.y == b.y) & (a.x < b.x)); }
fn least(a: Bits, b: Bits) -> Bits { return select(b, a, below(a, b)); }
fn plus(a: Bits, b: Bits) -> Bits { return a + b + Bits(0, u32(a.x + b.x < a.x)); }
fn minus(a: Bits, b: Bits) -> Bits { return a - b - Bits(0, u32(a.x < b.x)); }
fn negated_if(a: Bits, negate: bool) -> Bits { return select(a, minus(Bits(), a), negate); }

fn leading_zeros(a: Bits) -> u32 {
  return countLeadingZeros(select(a.y, a.x, a.y == 0)) + select(0u, 32u, a.y == 0);
}

// A shift of 64 or more gives zero.
fn left(a: Bits, count: u32) -> Bits {
  let n = count & 31;
  let near = Bits(a.x << n, (a.y << n) | ((a.x >> 1) >> (31 - n)));
  return select(select(Bits(), Bits(0, near.x), count < 64), near, count < 32);
}

fn right(a: Bits, count: u32) -> Bits {
  let n = count & 31;
  let near = Bits((a.x >> n) | ((a.y << 1) << (31 - n)), a.y >> n);
  return select(select(Bits(), Bits(near.y, 0), count < 64), near, count < 32);
}

fn low_bits(count: u32) -> Bits { return minus(left(ONE, count), ONE); }

// Marks any loss in the last bit, so that a later rounding is still right.
fn right_sticky(a: Bits, count: u32) -> Bits {
  return right(a, count) | truth(any((a & low_bits(count)) != Bits()));
}

fn wide_product(a: u32, b: u32) -> Bits {
  let first = (a >> 16) * (b & 0xFFFF) + (((a & 0xFFFF) * (b & 0xFFFF)) >> 16);
  let second = (a & 0xFFFF) * (b >> 16) + (first & 0xFFFF);
  return Bits(a * b, (a >> 16) * (b >> 16) + (first >> 16) + (second >> 16));
}
