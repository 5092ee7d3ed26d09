// The arithmetic of OpenCV's `resize` for 8-bit pixels, for the GPU and the CPU alike.
// Whoever includes this first includes filters.cuh.
#pragma once

// The N source samples from `start` that one output blends, with weights of 11 fractional bits.
// Samples beyond the ends repeat the last one. Two serve INTER_LINEAR and an INTER_AREA that
// enlarges a side, four INTER_CUBIC, and eight INTER_LANCZOS4.
template <i32 N> struct FixedTaps {
  i32 start;
  i16 weights[N];

  DEVICE FixedTaps(const Axis& axis, i32 output, bool is_across) {
    const f32 position = f32((output + 0.5) * opencv_scale(axis) - 0.5);
    i32 before = i32(floorf(position));
    f32 fraction = position - f32(before);
    if (axis.filter == OPENCV_AREA) {
      before = i32(output * opencv_scale(axis));
      const f32 excess = f32((output + 1) - (before + 1) * (f64(axis.resized) / axis.length));
      fraction = excess <= 0 ? 0 : excess - floorf(excess);
    }
    if (N == 2 && is_across && (before < 0 || before >= axis.length - 1)) fraction = 0;
    f32 exact[N];
    weigh(fraction, exact);
    start = before + 1 - N / 2;
    for (i32 i = 0; i < N; i++) weights[i] = i16(rintf(exact[i] * 2048));
  }

  DEVICE i32 source(const Axis& axis, i32 i) const {
    return least(most(start + i, 0), axis.length - 1);
  }

  static DEVICE void weigh(f32 fraction, f32 (&exact)[N]) {
    if constexpr (N == 2) {
      exact[0] = 1 - fraction, exact[1] = fraction;
    } else if constexpr (N == 4) {
      const auto inner = [](f32 x) { return (1.25f * x - 2.25f) * x * x + 1; };
      const f32 outer = fraction + 1;
      exact[0] = ((3.75f - 0.75f * outer) * outer - 6) * outer + 3;
      exact[1] = inner(fraction), exact[2] = inner(1 - fraction);
      exact[3] = 1 - exact[0] - exact[1] - exact[2];
    } else {
      // The factor sin(pi * distance) is the same for all but for its sign, so it cancels.
      f32 total = 0;
      for (i32 i = 0; i < N; i++) {
        const f64 distance = fraction + 3 - f32(i), angle = distance * PI * 0.25;
        const f64 sine = sin_pi(i % 2 ? distance * 0.25 : distance * -0.25);
        exact[i] = fabs(distance) < 1e-6f ? 1e30f : f32(sine / (angle * angle));
        total += exact[i];
      }
      for (i32 i = 0; i < N; i++) exact[i] *= 1 / total;
    }
  }
};

// The three ways in which the sums of N rows become a level. Two rows lose bits at these points.
DEVICE u8 level_of_two(i16 upper, i16 lower, const i16 (&weights)[2]) {
  return u8(i16(i16(upper * weights[0] >> 16) + i16(lower * weights[1] >> 16) + 2) >> 2);
}
constexpr i32 DROPPED_OF_TWO = 4;  // the bits that such a row's sum has lost already

template <i32 N> DEVICE u8 level_in_integers(const i32 (&sums)[N], const i16 (&weights)[N]) {
  u32 total = 1 << 21;
  for (i32 i = 0; i < N; i++) total += u32(sums[i]) * u32(weights[i]);
  return u8(least(most(i32(total) >> 22, 0), 255));
}

// Rounds half to even. Unlike `rintf`, this is vectorised on any x86-64.
DEVICE u8 rounded_level(f32 value) {
  constexpr f32 SHIFT = 3 << 22;
  return u8(least(most(i32(value + SHIFT - SHIFT), 0), 255));
}

DEVICE u8 level_in_floats(const i32 (&sums)[4], const i16 (&weights)[4]) {
  f32 total = 0;
  for (i32 i = 3; i >= 0; i--) total += f32(sums[i]) * (f32(weights[i]) * (1.0f / (1 << 22)));
  return rounded_level(total);
}

// On x86-64, INTER_CUBIC makes a row in floats, eight bytes at a time, and the rest in integers.
// Gives whether a channel of an output column is in that rest.
DEVICE bool is_in_tail(const Axis& across, i32 column, i32 channel, i32 channels) {
  if (channels == AS_ONE) return column >= across.resized / 8 * 8;
  return 3 * column + (channels == AS_BGR ? 2 - channel : channel) >= 3 * across.resized / 8 * 8;
}

// INTER_AREA takes means only if neither side grows.
DEVICE bool takes_means(const Axis& down, const Axis& across) {
  return down.filter == OPENCV_AREA && down.resized <= down.length &&
         across.resized <= across.length;
}

// The source samples start..stop under one output of such a mean, where both ratios are whole.
struct WholeCover {
  using Sum = i64;
  i32 start, stop;

  static DEVICE bool suits(const Axis& axis) {
    return opencv_scale(axis) == f64(axis.length / axis.resized);
  }

  DEVICE WholeCover(const Axis& axis, i32 output)
      : start(output * (axis.length / axis.resized)), stop(start + axis.length / axis.resized) {}

  DEVICE Sum weight(i32) const { return 1; }

  // The sum of a box of these sides. Only an exact halving rounds its halves upwards.
  template <class Total> static DEVICE u8 level(Total sum, i32 height, i32 width) {
    if (height == 2 && width == 2) return u8((sum + 2) >> 2);
    return rounded_level(f32(sum) * (1 / f32(i64(height) * width)));
  }
};

// The same for any other ratios. The products are added in order, first along each row.
struct Cover {
  using Sum = f32;
  i32 start, stop;
  i32 body_start, body_stop;  // the samples that have the weight `body`
  f32 head, body, tail;

  DEVICE Cover(const Axis& axis, i32 output) {
    const f64 scale = opencv_scale(axis), low = output * scale, high = low + scale;
    const f64 width = least(scale, axis.length - low);
    body_stop = least(i32(high), axis.length - 1);
    body_start = least(i32(ceil(low)), body_stop);
    start = body_start - (body_start - low > 1e-3);
    stop = body_stop + (high - body_stop > 1e-3);
    head = f32((body_start - low) / width);
    body = f32(1 / width);
    tail = f32(least(least(high - body_stop, 1.0), width) / width);
  }

  DEVICE Sum weight(i32 source) const {
    return source < body_start ? head : source < body_stop ? body : tail;
  }

  static DEVICE u8 level(Sum sum, i32, i32) { return rounded_level(sum); }
};
