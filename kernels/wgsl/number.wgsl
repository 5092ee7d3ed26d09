// Every type's values in one wide form: casts, comparisons, and the arithmetic of f64.
// vispipe/base/dtypes.py is the twin of the casts. Python declares a Format for each type.

struct Format {
  width: u32,
  fraction: u32,  // the stored bits of a float's mantissa, and zero for an integer
  is_signed: bool,
  largest: Bits,  // of the finite values
  infinity: Bits,  // the largest again, if there is none
  nan: Bits,
}

// The top bit of `digits` is set and stands for 2^exponent, unless that is one of the three below.
struct Number { is_negative: bool, exponent: i32, digits: Bits }
const ZERO = -0x10000;
const INFINITE = 0x10000;
const NOT_A_NUMBER = 0x20000;

// The ways to drop digits.
const NEAREST = 0u;
const DOWNWARDS = 1u;
const UPWARDS = 2u;

fn sign_bit(f: Format) -> Bits { return left(ONE, f.width - 1); }
fn has_sign(x: Bits, f: Format) -> bool { return f.is_signed & any((x & sign_bit(f)) != Bits()); }
fn bias(f: Format) -> i32 { return (1 << (f.width - f.fraction - 2)) - 1; }
fn is_nan(x: Bits, f: Format) -> bool {
  return (f.fraction > 0) & below(f.infinity, x & ~sign_bit(f));
}
fn canonical(x: Bits, f: Format) -> Bits { return select(x, f.nan, is_nan(x, f)); }

// Gives digits * 2^scale.
fn scaled(is_negative: bool, digits: Bits, scale: i32) -> Number {
  let zeros = leading_zeros(digits);
  let exponent = select(scale + 63 - i32(zeros), ZERO, zeros == 64);
  return Number(is_negative, exponent, left(digits, zeros));
}

fn without_digits(n: Number, count: u32, way: u32) -> Bits {
  let kept = right(n.digits, count);
  let lost = n.digits & low_bits(count);
  let half = left(ONE, count - 1);
  let is_nearer = (count <= 64) & (below(half, lost) | (all(half == lost) & ((kept.x & 1) == 1)));
  let is_outwards = (way == select(UPWARDS, DOWNWARDS, n.is_negative)) & any(lost != Bits());
  return plus(kept, truth(select(is_outwards, is_nearer, way == NEAREST)));
}

fn from_integer(x: Bits, f: Format) -> Number {
  return scaled(has_sign(x, f), negated_if(x, has_sign(x, f)) & low_bits(f.width), 0);
}

fn from_float(x: Bits, f: Format) -> Number {
  let size = x & ~sign_bit(f);
  let field = max(right(size, f.fraction).x, 1);
  let digits = minus(size, left(Bits(field - 1, 0), f.fraction));
  var n = scaled(has_sign(x, f), digits, i32(field) - bias(f) - i32(f.fraction));
  let special = select(INFINITE, NOT_A_NUMBER, is_nan(x, f));
  n.exponent = select(n.exponent, special, below(f.largest, size));
  return n;
}

fn to_bool(n: Number) -> Bits { return truth(n.exponent != ZERO); }

fn to_integer(n: Number, f: Format) -> Bits {
  let limit = select(f.largest, select(Bits(), sign_bit(f), f.is_signed), n.is_negative);
  let size = select(least(right(n.digits, u32(63 - n.exponent)), limit), limit, n.exponent > 63);
  let bits = negated_if(size, n.is_negative) & low_bits(f.width);
  return select(bits, Bits(), n.exponent == NOT_A_NUMBER);
}

fn to_float(n: Number, f: Format) -> Bits {
  let field = clamp(n.exponent + bias(f), 1, 2 * bias(f) + 2);
  let subnormal = u32(max(1 - bias(f) - n.exponent, 0));
  let digits = without_digits(n, 63 - f.fraction + subnormal, NEAREST);
  // The leading digit adds one to the field, and so does a carry out of the rounding.
  let size = plus(left(Bits(u32(field - 1), 0), f.fraction), digits);
  let limit = select(f.infinity, f.largest, f.width == 8);
  let finite = select(least(size, limit), limit, n.exponent > bias(f) + 1);
  let bits = finite | select(Bits(), sign_bit(f), n.is_negative);
  return select(bits, f.nan, n.exponent == NOT_A_NUMBER);
}

fn whole(x: Bits, f: Format, way: u32) -> Bits {
  let n = from_float(x, f);
  let rounded = scaled(n.is_negative, without_digits(n, u32(63 - n.exponent), way), 0);
  return select(to_float(rounded, f), x, n.exponent >= i32(f.fraction));
}

// Gives a key whose unsigned order is that of the values. Both zeros of a float have the same.
fn rank(x: Bits, f: Format) -> Bits {
  let raised = left(x, 64 - f.width);
  let top = Bits(0, u32(f.is_signed) << 31);
  return select(raised, negated_if(raised & ~top, has_sign(x, f)), f.fraction > 0) ^ top;
}

fn is_less(a: Bits, b: Bits, f: Format) -> bool {
  return below(rank(a, f), rank(b, f)) & !is_nan(a, f) & !is_nan(b, f);
}

fn is_equal(a: Bits, b: Bits, f: Format) -> bool {
  return all(rank(a, f) == rank(b, f)) & !is_nan(a, f);
}

// Sums and products keep 62 digits and mark any loss, so `to_float` rounds them correctly.
// A term of a sum may have at most 53 digits.
fn sum(a: Number, b: Number) -> Number {
  let top = max(a.exponent, b.exponent);
  let x = right_sticky(a.digits, u32(top - a.exponent) + 1);
  let y = right_sticky(b.digits, u32(top - b.exponent) + 1);
  let is_opposed = a.is_negative != b.is_negative;
  let digits = select(plus(x, y), negated_if(minus(x, y), below(x, y)), is_opposed);
  var n = scaled(select(a.is_negative, b.is_negative, below(x, y)), digits, top - 62);
  n.is_negative = select(n.is_negative, a.is_negative & b.is_negative, n.exponent == ZERO);
  let cancels = is_opposed & (a.exponent == b.exponent);
  n.exponent = select(n.exponent, select(top, NOT_A_NUMBER, cancels), top >= INFINITE);
  return n;
}

fn product(a: Number, b: Number) -> Number {
  let low = wide_product(a.digits.x, b.digits.x);
  let first = plus(wide_product(a.digits.y, b.digits.x), Bits(low.y, 0));
  let second = plus(wide_product(a.digits.x, b.digits.y), Bits(first.x, 0));
  let high = plus(wide_product(a.digits.y, b.digits.y), plus(Bits(first.y, 0), Bits(second.y, 0)));
  let digits = high | truth((low.x | second.x) != 0);
  var n = scaled(a.is_negative != b.is_negative, digits, a.exponent + b.exponent - 62);
  let top = max(a.exponent, b.exponent);
  let has_zero = min(a.exponent, b.exponent) == ZERO;
  n.exponent = select(n.exponent, select(top, NOT_A_NUMBER, has_zero), top >= INFINITE);
  return n;
}

fn add_f64(a: Bits, b: Bits) -> Bits {
  return to_float(sum(from_float(a, F64), from_float(b, F64)), F64);
}

fn mul_f64(a: Bits, b: Bits) -> Bits {
  return to_float(product(from_float(a, F64), from_float(b, F64)), F64);
}
