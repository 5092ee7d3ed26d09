// Turns a block's quantised coefficients into the differences from its prediction.
#pragma once

// libwebp's SIMD transform has 16-bit lanes, and its two passes can each grow a value 1.31 times.
// Up to this sum of a block's magnitudes nothing overflows there. Real pixels stay far below.
constexpr i32 MAX_MAGNITUDES = 18000;

// Applies a transform of four values to the columns, then to the rows, and divides by eight.
template <class Transform>
DEVICE void transform_both_ways(i32 (&b)[16], i32 rounding, Transform transform) {
#pragma unroll
  for (i32 i = 0; i < 4; i++) transform(b[i], b[i + 4], b[i + 8], b[i + 12]);
#pragma unroll
  for (i32 i = 0; i < 16; i += 4) transform(b[i], b[i + 1], b[i + 2], b[i + 3]);
#pragma unroll
  for (i32& value : b) value = (value + rounding) >> 3;
}

// Turns Y2 into the DCs of the luma blocks. Gives whether libwebp's 16 bits hold its coefficients.
DEVICE bool inverse_walsh(i32 (&block)[16]) {
  i32 largest = 0;
#pragma unroll
  for (const i32 value : block) largest = most(largest, abs(value));
  transform_both_ways(block, 3, [](i32& a, i32& b, i32& c, i32& d) {
    const i32 outer_sum = a + d, inner_sum = b + c, outer_gap = a - d, inner_gap = b - c;
    a = outer_sum + inner_sum;
    b = outer_gap + inner_gap;
    c = outer_sum - inner_sum;
    d = outer_gap - inner_gap;
  });
  return largest < 1 << 15;
}

// Gives whether the result is sure to be libwebp's on every CPU. If not, there is none.
DEVICE bool inverse_dct(i32 (&block)[16]) {
  i32 magnitudes = 0;
#pragma unroll
  for (const i32 value : block) magnitudes += abs(value);
  if (magnitudes > MAX_MAGNITUDES) return false;
  transform_both_ways(block, 4, [](i32& a, i32& b, i32& c, i32& d) {
    const auto cosine = [](i32 x) { return x + (x * 20091 >> 16); };
    const auto sine = [](i32 x) { return x * 35468 >> 16; };
    const i32 sum = a + c, gap = a - c, outer = cosine(b) + sine(d), inner = sine(b) - cosine(d);
    a = sum + outer;
    b = gap + inner;
    c = gap - inner;
    d = sum - outer;
  });
  return true;
}
