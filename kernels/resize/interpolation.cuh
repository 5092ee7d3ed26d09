// torch's resize in f32, step for step as on an x86 CPU with AVX2, for the GPU and the CPU alike.
// Which steps are fused is its compiler's choice, and changes the last bit.
// Whoever includes this declares the basics of common/prelude.cuh first.
#pragma once

// An odd one is cubic. vispipe/geometry/views.py lists them in this order.
enum Method {
  SMOOTH_LINEAR, SMOOTH_CUBIC, SHARP_LINEAR, SHARP_CUBIC, CORNER_LINEAR, CORNER_CUBIC, ELEVEN_BITS,
};

// Samples origin..origin+length become `resized`, of which `kept` are used, from `first`.
// Those land at `offset` in an output of `extent` samples, and the rest are zero.
struct FloatAxis {
  i64 origin, length, resized, first, kept, offset, extent;
};

struct FloatView {
  FloatAxis rows, columns;
  i64 method;

  // torch has another kernel for small outputs, which weighs four corners in one sum.
  DEVICE bool has_one_pass() const {
    const bool is_linear = method == SHARP_LINEAR || method == CORNER_LINEAR;
    return method == ELEVEN_BITS || (is_linear && rows.resized + columns.resized <= 128);
  }
};

// The part of the 8-bit source that a view reads, with the f32 value of each channel's levels.
struct FloatSource {
  const u8* pixels;
  i64 row_step, column_step, channel_step;
  i64 height, width;
  const f32* levels;
  const f32* blur;  // weights for the pixels around each one, which are summed in reading order
  i64 blur_rows, blur_columns;

  // Gives the sample under a weight of the blur. The image is reflected about its outer pixels.
  DEVICE static i64 under(i64 centre, i64 weight, i64 weights, i64 length) {
    const i64 place = most(centre + weight - weights / 2, weights / 2 - centre - weight);
    return most<i64>(least(place, 2 * (length - 1) - place), 0);
  }

  DEVICE f32 plain(i64 row, i64 column, i32 c) const {
    return levels[256 * c + pixels[row * row_step + column * column_step + c * channel_step]];
  }

  DEVICE f32 at(i64 row, i64 column, i32 c) const {
    if (blur_rows == 1) return plain(row, column, c);
    f32 sum = 0;
    for (i64 y = 0; y < blur_rows; y++) {
      const i64 line = under(row, y, blur_rows, height);
      for (i64 x = 0; x < blur_columns; x++) {
        const f32 sample = plain(line, under(column, x, blur_columns, width), c);
        sum = fmaf(sample, blur[y * blur_columns + x], sum);
      }
    }
    return sum;
  }
};

DEVICE f32 near_cubic(f32 x, f32 a) { return fmaf(fmaf(a + 2, x, -(a + 3)) * x, x, 1); }
DEVICE f32 far_cubic(f32 x, f32 a) { return fmaf(fmaf(fmaf(a, x, -5 * a), x, 8 * a), x, -4 * a); }

// The samples that one output blends along an axis, numbered in the order of their sum.
struct FilterTaps {
  i64 last, start;
  i32 count, unfused = 0;  // after the first product, so many are rounded before they are added
  bool is_smooth, is_cubic;
  f32 centre = 0, shrink = 0, total = 0, fraction = 0;

  DEVICE FilterTaps(const FloatAxis& axis, i64 method, i64 kept)
      : last(axis.length - 1), start(axis.first + kept), count(1),
        is_smooth(method < SHARP_LINEAR), is_cubic(method % 2) {
    const i64 output = start;
    const f32 scale = f32(axis.length) / f32(axis.resized);
    if (axis.length == axis.resized) {
      is_smooth = false;
    } else if (is_smooth) {
      const f32 support = (is_cubic ? 2 : 1) * most(scale, 1.0f);
      centre = f32(scale * (output + 0.5)), shrink = least(1 / scale, 1.0f);
      start = most<i64>(i64((centre - support) + 0.5), 0);
      const i64 stop = least(i64((centre + support) + 0.5), axis.length);
      count = i32(least(stop - start, 2 * i64(ceilf(support)) + 1));
      unfused = (count - 1) / 4 * 4;
      for (i32 i = 0; i < count; i++) total += raw(i);
    } else {
      f32 place = fmaf(scale, f32(output) + 0.5f, -0.5f);
      if (method == ELEVEN_BITS) {
        place = (f32(output) + 0.5f) * f32(f64(axis.length) / axis.resized) - 0.5f;
      } else if (method >= CORNER_LINEAR) {
        place = axis.resized > 1 ? f32(last) / f32(axis.resized - 1) * f32(output) : 0;
      }
      if (!is_cubic) place = most(place, 0.0f);
      start = least(i64(floorf(place)), last);
      fraction = least(place - f32(start), 1.0f);
      start -= is_cubic, count = is_cubic ? 4 : 2;
    }
  }

  DEVICE f32 raw(i32 i) const {
    const f32 x = fabsf(f32(((f32(start + i) - centre) + 0.5) * shrink));
    if (!is_cubic) return x < 1 ? 1 - x : 0;
    return x < 1 ? near_cubic(x, -0.5f) : x < 2 ? far_cubic(x, -0.5f) : 0;
  }

  // Without antialiasing, the sum begins with the second sample.
  DEVICE i32 tap(i32 term) const { return is_smooth || count == 1 || term > 1 ? term : 1 - term; }

  DEVICE i64 source(i32 term) const { return least(most<i64>(start + tap(term), 0), last); }

  DEVICE f32 weight(i32 term) const {
    if (is_smooth) return total == 0 ? raw(term) : raw(term) / total;
    const i32 i = tap(term);
    if (!is_cubic || count == 1) return i ? fraction : 1 - fraction;
    const f32 x = i < 2 ? fraction : 1 - fraction, a = -0.75f;
    if (i == 1 || i == 2) return fmaf(a + 2, x, -(a + 3)) * x * x + 1;
    return fmaf(fmaf(a, x + 1, -5 * a), x + 1, 8 * a) * (x + 1) - 4 * a;
  }
};

// Adds one term to a sum.
DEVICE f32 add_term(f32 sum, i32 term, i32 unfused, f32 sample, f32 weight) {
  if (term == 0) return sample * weight;
  return term <= unfused ? sum + sample * weight : fmaf(sample, weight, sum);
}

// Blends the upper samples `a` and `b` and the lower `d` and `e`, by `u` across and `v` down.
DEVICE f32 four_corners(f32 a, f32 b, f32 d, f32 e, f32 u, f32 v) {
  const f32 upper = fmaf((1 - v) * (1 - u), a, (1 - v) * u * b);
  return fmaf(v * u, e, fmaf(v * (1 - u), d, upper));
}

// One channel of one output, for a view that `has_one_pass`.
DEVICE f32 one_pass(const FloatSource& from, i64 method, const FilterTaps& y, const FilterTaps& x,
                    i32 c) {
  const i64 top = y.source(y.count - 1), bottom = y.source(0);
  const i64 left = x.source(x.count - 1), right = x.source(0);
  const f32 a = from.at(top, left, c), b = from.at(top, right, c);
  const f32 d = from.at(bottom, left, c), e = from.at(bottom, right, c);
  const f32 u = x.fraction, v = y.fraction;
  if (method == ELEVEN_BITS) {
    const f64 s = floorf(u * 2048 + 0.5f) / 2048, t = floorf(v * 2048 + 0.5f) / 2048;
    return f32(floor((1 - t) * ((1 - s) * a + s * b) + t * ((1 - s) * d + s * e) + 0.5));
  }
  return four_corners(a, b, d, e, u, v);
}
