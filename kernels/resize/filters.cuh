// The resampling filters, in the references' own f64 arithmetic, for the GPU and the CPU alike.
// Whoever includes this first declares Axis, the filters' codes and common/prelude.cuh's basics.
#pragma once

constexpr i32 BITS = 22;  // the fractional bits of Pillow's weights
constexpr i32 ENLARGING_BITS = 14;  // torchvision's, since the largest weight is then in [1, 2)
constexpr f64 PI = 3.141592653589793;

// By its series: C libraries and CUDA differ in the last bit, this does not.
DEVICE f64 sin_pi(f64 x) {
  const f64 whole = rint(x), r = (x - whole) * PI;
  f64 series = 1;
#ifdef __CUDA_ARCH__
#pragma unroll
#endif
  for (i32 n = 22; n > 0; n -= 2) series = 1 - r * r * series * (1.0 / (n * (n + 1)));
  return (i32(whole) % 2 ? -r : r) * series;
}

DEVICE f64 sinc(f64 x) { return x == 0 ? 1 : sin_pi(x) / (x * PI); }

DEVICE f64 shape(i32 filter, f64 x) {
  const f64 a = fabs(x);
  switch (filter) {
    case BOX: return x > -0.5 && x <= 0.5;
    case BILINEAR: case ALIASED_BILINEAR: return a < 1 ? 1 - a : 0;
    case HAMMING: return a == 0 ? 1 : a < 1 ? sinc(a) * (0.54f + 0.46f * sin_pi(a + 0.5)) : 0;
    case BICUBIC:
      return a < 1 ? (1.5 * a - 2.5) * a * a + 1 : a < 2 ? (((a - 5) * a + 8) * a - 4) * -0.5 : 0;
    case ALIASED_BICUBIC:
      if (a < 1) return (1.25 * a - 2.25) * a * a + 1;
      return a < 2 ? ((3.75 - 0.75 * a) * a - 6) * a + 3 : 0;
    default: return x >= -3 && x < 3 ? sinc(x) * sinc(x / 3) : 0;
  }
}

// The source samples that one output blends.
struct Window {
  i32 filter, start, stop;
  f64 centre, shrink, total, largest;

  DEVICE Window(const Axis& axis, i32 output) : filter(axis.filter), total(0), largest(0) {
    centre = (output + 0.5) * axis.scale;
    shrink = 1 / most(axis.scale, 1.0);
    start = most(i32(centre - axis.support + 0.5), 0);
    stop = least(i32(centre + axis.support + 0.5), axis.length);
    if (filter >= ALIASED_BILINEAR) {
      // Here `centre` is the place among the samples. torch finds the one before it in f32.
      centre = filter == ALIASED_BICUBIC ? centre - 0.5 : most(centre - 0.5, 0.0);
      const i32 before = least(i32(floorf(f32(centre))), axis.length - 1);
      centre = most(centre, f64(before));
      start = most(before + 1 - i32(axis.support), 0);
      stop = least(before + 1 + i32(axis.support), axis.length);
    }
    for (i32 source = start; source < stop; source++) {
      const f64 weight = raw(source);
      total += weight;
      largest = most(largest, weight);
    }
    if (total == 0 || filter >= ALIASED_BILINEAR) total = 1;
  }

  DEVICE f64 raw(i32 source) const {
    if (filter < ALIASED_BILINEAR) return shape(filter, (source - centre + 0.5) * shrink);
    f64 weight = 0;  // the samples at the ends also stand for those beyond them
    for (i32 i = source - 2 * (source == start); i <= source + 2 * (source == stop - 1); i++) {
      weight += shape(filter, i - centre);
    }
    return weight;
  }

  DEVICE i32 fixed(i32 source, i32 bits) const {
    const f64 weight = raw(source) / total;
    return i32(weight * (1 << bits) + (weight < 0 ? -0.5 : 0.5));
  }

  // The most fractional bits, up to `bits`, that keep the largest weight in an int16.
  DEVICE i32 short_bits(i32 bits) const {
    const f64 weight = largest / total;
    while (i32(0.5 + weight * (1 << bits)) >= 1 << 15) bits--;
    return bits;
  }
};

// OpenCV finds its step as the inverse of the zoom, which may differ from `scale` in the last bit.
DEVICE f64 opencv_scale(const Axis& axis) { return 1 / (f64(axis.resized) / axis.length); }

// Finds the source sample of each output, for the filters that copy one. Outputs must not go back.
struct Picker {
  f64 position;
  i32 reached;

  DEVICE Picker(const Axis& axis) : position(axis.scale * 0.5), reached(0) {}

  DEVICE i32 pick(const Axis& axis, i32 output) {
    i32 source = output;
    if (axis.filter == PICK_PILLOW) {
      // Pillow adds the step up, and the rounding errors decide ties.
      for (; reached < output; reached++) position += axis.scale;
      source = i32(position);
    } else if (axis.filter == PICK_OPENCV) {
      source = i32(output * opencv_scale(axis));
    } else if (axis.filter >= PICK_MIRROR) {
      // A mirror follows the image and repeats its last sample. A reflection surrounds it.
      const bool repeats = axis.filter == PICK_MIRROR;
      const i32 period = most(2 * axis.length - 2 * !repeats, 1);
      source -= repeats ? 0 : (axis.resized - axis.length) / 2;
      source = most(source, -source) % period;
      source = least(source, period - source - repeats);
    } else if (axis.filter != COPY) {
      const f32 scale = f32(axis.length) / f32(axis.resized);
      f64 exact = (output + (axis.filter == PICK_FLOOR ? 0 : 0.5)) * scale;
      if (axis.filter == PICK_CENTRE_FUSED) exact = most(f32(exact - 0.5), 0.0f) + 0.5;
      source = i32(f32(exact));
    }
    return least(source, axis.length - 1);
  }
};
