// Affine and perspective warps of 8-bit RGB, step for step as each reference does them on an x86
// CPU with AVX2, for the GPU and the CPU alike. Which steps are fused is its compiler's choice.
//
// A pixel takes three steps: `locate` finds its place in the source, `gather` reads the square of
// samples there, and `blend` weighs them. Each method is a struct with the first and the last.
// Whoever includes this declares the basics of common/prelude.cuh first.
#pragma once

// vispipe/geometry/warps.py lists them in this order.
enum WarpMethod { WARP_OPENCV, WARP_OPENCV_4, WARP_PILLOW, WARP_SCIPY, WARP_PILLOW_STEPS };

struct Warp {
  f64 matrix[3][3];  // from an output's x, y and 1 to the source's x, y and their divisor
  i64 method, is_perspective;
  i64 taps;  // along each axis: 1 for nearest, 2 for bilinear and 4 for bicubic
  i64 replicates, fill[3];
};

// Sides are 1 to WARP_SIDE pixels long. Steps are in bytes, and of any sign.
struct WarpSource {
  const u8* pixels;
  i64 row_step, column_step, channel_step;
  i64 height, width;
};

constexpr i32 WARP_SIDE = 1 << 29;

// One pixel of an output, and that output's size.
struct WarpPixel {
  i32 x, y, height, width;
};

// Along one axis: the first of the samples to blend, and the place between the middle two.
template <class T> struct Spot {
  i32 first;
  T fraction;
};

// NaN gives `low`, so the result is always safe to convert.
template <class T> DEVICE T bounded(T value, T low, T high) { return least(most(value, low), high); }

// NaN gives `high`, as in OpenCV's conversions.
template <class T> DEVICE T saturated(T value, T low, T high) {
  return most(least(value, high), low);
}

// OpenCV 5 works in f32.
template <i32 TAPS_> struct OpenCvWarp {
  using Number = f32;
  static constexpr i32 TAPS = TAPS_;
  static constexpr bool BLENDS_FILL = true;

  // Its vectors take 16 pixels, and the rest of a row is summed in another order.
  DEVICE static f32 sum(const f64* row, WarpPixel at) {
    const f32 a = f32(row[0]), b = f32(row[1]), c = f32(row[2]), x = f32(at.x), y = f32(at.y);
    if (TAPS == 4) return a * x + (b * y + c);
    return at.x < (at.width & -16) ? fmaf(a, x, b * y + c) : fmaf(a, x, b * y) + c;
  }

  DEVICE static f64 wide_sum(const f64* row, WarpPixel at) {
    return f64(f32(row[0])) * at.x + (f32(row[1]) * f32(at.y) + f32(row[2]));
  }

  DEVICE static Spot<f32> locate(const Warp& warp, i32 axis, i32 length, WarpPixel at) {
    const f64 *row = warp.matrix[axis], *divisor = warp.matrix[2];
    f32 place = sum(row, at);
    if (warp.is_perspective) {
      place = TAPS == 4 ? f32(wide_sum(row, at) * (1 / wide_sum(divisor, at)))
                        : place / sum(divisor, at);
    }
    if (TAPS == 4) place = bounded(place, -f32(most(length, 16)), 2 * f32(most(length, 16)));
    const f32 whole = TAPS == 1 ? rintf(place) : floorf(place), fraction = place - whole;
    // A place that is not finite gets the border. OpenCV's own bilinear blends NaN there, which
    // comes out black in 5.0 and white in 5.1.
    return {i32(saturated<f32>(whole, -TAPS, f32(length) * 2 + TAPS)) - (TAPS == 4),
            most(fraction, 0.0f)};
  }

  DEVICE static f32 cubic(f32 t, f32 a, f32 b, f32 c, f32 d) {
    const f32 rest = 1 - t, first = t * (rest * rest), last = t * t * rest;
    const f32 second = fmaf(t * t, fmaf(1.25f, t, -2.25f), 1);
    const f32 third = ((1 - -0.75f * first) - second) - -0.75f * last;
    return fmaf(d, -0.75f * last, fmaf(c, third, fmaf(b, second, a * (-0.75f * first))));
  }

  template <class Sample> DEVICE static i32 blend(Sample at, f32 u, f32 v) {
    const auto across = [&](i32 i) {
      if constexpr (TAPS == 2) return fmaf(u, f32(at(i, 1) - at(i, 0)), f32(at(i, 0)));
      else return cubic(u, f32(at(i, 0)), f32(at(i, 1)), f32(at(i, 2)), f32(at(i, 3)));
    };
    f32 value;
    if constexpr (TAPS == 2) value = fmaf(v, across(1) - across(0), across(0));
    else value = cubic(v, across(0), across(1), across(2), across(3));
    return i32(rintf(bounded(value, 0.0f, 255.0f)));
  }
};

// OpenCV 4 rounds a place to a 32nd of a pixel, and has weights of 15 bits.
template <i32 TAPS_> struct OpenCv4Warp {
  using Number = i32;
  static constexpr i32 TAPS = TAPS_;
  static constexpr bool BLENDS_FILL = true;
  static constexpr f64 END = 2147483648.0;

  // Rounds as x86 does, where all that does not fit gives the lowest integer. Sums of these wrap.
  DEVICE static u32 ten_bits(f64 place) {
    const f64 whole = rint(place * 1024);
    return i32(whole < END ? most(whole, -END) : -END);
  }

  DEVICE static Spot<i32> locate(const Warp& warp, i32 axis, i32 length, WarpPixel at) {
    constexpr i32 BITS = TAPS == 1 ? 0 : 5;
    const f64* row = warp.matrix[axis];
    i32 place;
    if (warp.is_perspective) {
      // Sums start afresh in each block of 1024 pixels.
      const i32 block = 1024 / least(at.height, 16), left = i32(f64(at.x) / block) * block;
      const auto sum = [&](const f64* m) {
        return (m[0] * left + m[1] * at.y + m[2]) + m[0] * (at.x - left);
      };
      const f64 divisor = sum(warp.matrix[2]), scale = divisor == 0 ? 0 : (1 << BITS) / divisor;
      place = i32(rint(saturated(sum(row) * scale, -END, END - 1)));
    } else {
      const u32 start = ten_bits(row[1] * at.y + row[2]) + (512u >> BITS);
      place = i32(start + ten_bits(row[0] * at.x)) >> (10 - BITS);
    }
    return {bounded(place >> BITS, -TAPS, length + TAPS) - (TAPS == 4), place & 31};
  }

  // Every step of this is exact.
  DEVICE static f32 cubic_weight(i32 fraction, i32 tap) {
    const f32 t = f32(tap < 2 ? fraction : 32 - fraction) / 32;
    return tap % 3 ? (1.25f * t - 2.25f) * t * t + 1 : -0.75f * t * (1 - t) * (1 - t);
  }

  template <class Sample> DEVICE static i32 blend(Sample at, i32 u, i32 v) {
    if constexpr (TAPS == 2) {
      const auto across = [&](i32 i) { return (32 - u) * at(i, 0) + u * at(i, 1); };
      return ((32 - v) * across(0) + v * across(1) + 512) >> 10;
    } else {
      // What rounding takes from the weights' total goes to the largest of the last two by two,
      // and what it adds comes off the smallest.
      i32 sum = 1 << 14, lack = 1 << 15, low = 1 << 16, high = -low, at_low = 0, at_high = 0;
      const auto add = [&](i32 i, i32 j) {
        const i32 weight = i32(rintf(cubic_weight(v, i) * cubic_weight(u, j) * 32768));
        const i32 sample = at(i, j);
        sum += weight * sample, lack -= weight;
        if (i < 2 || j < 2) return;
        at_low = weight < low ? sample : at_low, low = least(low, weight);
        at_high = weight > high ? sample : at_high, high = most(high, weight);
      };
      const auto across = [&](i32 i) { add(i, 0), add(i, 1), add(i, 2), add(i, 3); };
      across(0), across(1), across(2), across(3);
      return bounded((sum + lack * (lack > 0 ? at_high : at_low)) >> 15, 0, 255);
    }
  }
};

// Pillow works in f64, and truncates. Its pixels' centres are at halves.
template <i32 TAPS_> struct PillowWarp {
  using Number = f64;
  static constexpr i32 TAPS = TAPS_;
  static constexpr bool BLENDS_FILL = false;

  DEVICE static Spot<f64> spot(const Warp& warp, f64 place, i32 length) {
    const bool is_kept = ((place >= 0) & (place < length)) | (warp.replicates != 0);
    place = bounded<f64>(is_kept ? place - (TAPS == 1 ? 0 : 0.5) : -TAPS, -TAPS, length + TAPS);
    return {i32(floor(place)) - (TAPS == 4), place - floor(place)};
  }

  DEVICE static Spot<f64> locate(const Warp& warp, i32 axis, i32 length, WarpPixel at) {
    const auto sum = [&](const f64* m) { return m[0] * (at.x + 0.5) + m[1] * (at.y + 0.5) + m[2]; };
    const f64 place = sum(warp.matrix[axis]);
    return spot(warp, warp.is_perspective ? place / sum(warp.matrix[2]) : place, length);
  }

  template <class T> DEVICE static f64 cubic(f64 t, T a, T b, T c, T d) {
    return b + t * ((c - a) + t * ((2 * (a - b) + c - d) + t * (b - a - c + d)));
  }

  template <class Sample> DEVICE static i32 blend(Sample at, f64 u, f64 v) {
    if constexpr (TAPS == 2) {
      const auto across = [&](i32 i) { return at(i, 0) + (at(i, 1) - at(i, 0)) * u; };
      return i32(across(0) + (across(1) - across(0)) * v);
    } else {
      const auto across = [&](i32 i) { return cubic(u, at(i, 0), at(i, 1), at(i, 2), at(i, 3)); };
      return bounded(i32(cubic(v, across(0), across(1), across(2), across(3))), 0, 255);
    }
  }
};

// Gives what adding `step` to `sum` so many times does, with every rounding. Between two powers of
// two, each addition after the first moves the sum's bits by the same amount, so runs are skipped.
// That leaves a few turns of the loop for each bit of `count`.
DEVICE f64 add_repeatedly(f64 sum, f64 step, i64 count) {
  constexpr i64 MANTISSA = (i64(1) << 52) - 1;
  while (count >= 2) {
    const f64 sums[] = {sum, sum + step, sum + step + step};
    i64 bits[3];
    memcpy(bits, sums, sizeof bits);
    count -= 2;
    if ((((bits[0] ^ bits[1]) | (bits[1] ^ bits[2])) & ~MANTISSA) == 0) {
      const i64 move = bits[2] - bits[1], mantissa = bits[2] & MANTISSA;
      if (move == 0) return sums[2];
      const i64 run =
          bounded<i64>(move > 0 ? (MANTISSA - mantissa) / move : (1 - mantissa) / move, 0, count);
      bits[2] += run * move, count -= run;
    }
    memcpy(&sum, &bits[2], sizeof sum);
  }
  return count ? sum + step : sum;
}

// Some of Pillow's nearest warps walk from the first pixel's place, down and then across.
struct PillowStepsWarp : PillowWarp<1> {
  DEVICE static f64 place(const Warp& warp, i32 axis, WarpPixel at) {
    const f64* row = warp.matrix[axis];
    return add_repeatedly(add_repeatedly(row[2], row[1], at.y), row[0], at.x);
  }

  DEVICE static Spot<f64> locate(const Warp& warp, i32 axis, i32 length, WarpPixel at) {
    return spot(warp, place(warp, axis, at), length);
  }
};

// SciPy works in f64. Its source ends at the centres of the outer pixels.
template <i32 TAPS_> struct SciPyWarp {
  using Number = f64;
  static constexpr i32 TAPS = TAPS_;
  static constexpr bool BLENDS_FILL = false;

  DEVICE static Spot<f64> locate(const Warp& warp, i32 axis, i32 length, WarpPixel at) {
    const auto sum = [&](const f64* m) { return m[2] + m[1] * at.y + m[0] * at.x; };
    f64 place = sum(warp.matrix[axis]);
    if (warp.is_perspective) place /= sum(warp.matrix[2]);
    const bool is_kept = ((place >= 0) & (place <= length - 1)) | (warp.replicates != 0);
    place = bounded<f64>(is_kept ? place : -TAPS, -WARP_SIDE, WARP_SIDE);
    return {i32(floor(TAPS == 1 ? place + 0.5 : place)), place - floor(place)};
  }

  template <class Sample> DEVICE static i32 blend(Sample at, f64 u, f64 v) {
    const f64 left = 1 - u, right = 1 - left, top = 1 - v, bottom = 1 - top;
    const f64 upper = at(0, 0) * top * left + at(0, 1) * top * right;
    return i32(upper + at(1, 0) * bottom * left + at(1, 1) * bottom * right + 0.5);
  }
};

template <template <i32> class Method, class Visit> DEVICE auto with_taps(i64 taps, Visit visit) {
  return taps == 1 ? visit(Method<1>()) : taps == 2 ? visit(Method<2>()) : visit(Method<4>());
}

// Calls `visit` with a value of the struct that does a warp's arithmetic.
template <class Visit> DEVICE auto with_method(const Warp& warp, Visit visit) {
  switch (warp.method) {
    case WARP_OPENCV: return with_taps<OpenCvWarp>(warp.taps, visit);
    case WARP_OPENCV_4: return with_taps<OpenCv4Warp>(warp.taps, visit);
    case WARP_PILLOW: return with_taps<PillowWarp>(warp.taps, visit);
    case WARP_SCIPY: return warp.taps == 1 ? visit(SciPyWarp<1>()) : visit(SciPyWarp<2>());
    default: return visit(PillowStepsWarp());
  }
}

// Calls keep(row, column, colour) for a square of samples. A colour has red in its lowest byte.
template <class Method, class Keep>
DEVICE void gather(const Warp& warp, const WarpSource& from, i64 top, i64 left, Keep keep) {
  constexpr i32 TAPS = Method::TAPS;
  const u32 fill = u32(warp.fill[0] | warp.fill[1] << 8 | warp.fill[2] << 16);
  const bool misses = top <= -TAPS || top >= from.height || left <= -TAPS || left >= from.width;
  for (i32 i = 0; i < TAPS; i++) {
    const i64 row = bounded<i64>(top + i, 0, from.height - 1);
    for (i32 j = 0; j < TAPS; j++) {
      const i64 column = bounded<i64>(left + j, 0, from.width - 1), step = from.channel_step;
      const bool is_outside = Method::BLENDS_FILL ? row != top + i || column != left + j : misses;
      const u8* red = from.pixels + (row * from.row_step + column * from.column_step);
      if (is_outside && !warp.replicates) keep(i, j, fill);
      else keep(i, j, u32(*red | red[step] << 8 | red[2 * step] << 16));
    }
  }
}

// Gives the blend of the colours that colour(row, column) gives.
template <class Method, class Colour, class T> DEVICE u32 blend_colours(Colour colour, T u, T v) {
  if constexpr (Method::TAPS == 1) {
    return colour(0, 0);
  } else {
    const auto channel = [&](i32 shift) {
      const auto sample = [&](i32 i, i32 j) { return i32(colour(i, j) >> shift & 255); };
      return u32(Method::blend(sample, u, v)) << shift;
    };
    return channel(0) | channel(8) | channel(16);
  }
}

// One pixel of an output. NVRTC refuses the generic lambda that this stands for.
struct OnePixel {
  const Warp& warp;
  const WarpSource& from;
  WarpPixel at;

  template <class Method> DEVICE u32 operator()(Method) const {
    const auto x = Method::locate(warp, 0, i32(from.width), at);
    const auto y = Method::locate(warp, 1, i32(from.height), at);
    u32 square[Method::TAPS][Method::TAPS];
    gather<Method>(warp, from, y.first, x.first, [&](i32 i, i32 j, u32 c) { square[i][j] = c; });
    const auto colour = [&](i32 i, i32 j) { return square[i][j]; };
    return blend_colours<Method>(colour, x.fraction, y.fraction);
  }
};

// Gives one pixel of an output: red in the lowest byte, then green, blue and zero.
DEVICE u32 warp_pixel(const Warp& warp, const WarpSource& from, WarpPixel at) {
  return with_method(warp, OnePixel{warp, from, at});
}
