// Builds the resampling weights in the references' own f64 arithmetic. vispipe/taps.py is its twin.
// A block does one axis of one image, and a thread one output sample at a time.
#include "bands.cuh"

constexpr i32 BITS = 22;  // the fractional bits of Pillow's weights
constexpr f64 PI = 3.141592653589793;

// By its series: C libraries and CUDA differ in the last bit, this does not.
DEVICE f64 sin_pi(f64 x) {
  const f64 whole = rint(x), r = (x - whole) * PI;
  f64 series = 1;
#pragma unroll
  for (i32 n = 22; n > 0; n -= 2) series = 1 - r * r * series * (1.0 / (n * (n + 1)));
  return (i32(whole) % 2 ? -r : r) * series;
}

DEVICE f64 sinc(f64 x) { return x == 0 ? 1 : sin_pi(x) / (x * PI); }

DEVICE f64 shape(i32 filter, f64 x) {
  const f64 a = fabs(x);
  switch (filter) {
    case BOX: return x > -0.5 && x <= 0.5;
    case BILINEAR: return a < 1 ? 1 - a : 0;
    case HAMMING: return a == 0 ? 1 : a < 1 ? sinc(a) * (0.54f + 0.46f * sin_pi(a + 0.5)) : 0;
    case BICUBIC:
      return a < 1 ? (1.5 * a - 2.5) * a * a + 1 : a < 2 ? (((a - 5) * a + 8) * a - 4) * -0.5 : 0;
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
    for (i32 source = start; source < stop; source++) {
      const f64 weight = raw(source);
      total += weight;
      largest = most(largest, weight);
    }
    if (total == 0) total = 1;
  }

  DEVICE f64 raw(i32 source) const { return shape(filter, (source - centre + 0.5) * shrink); }

  DEVICE i32 fixed(i32 source, i32 bits) const {
    const f64 weight = raw(source) / total;
    return i32(weight * (1 << bits) + (weight < 0 ? -0.5 : 0.5));
  }
};

// torchvision takes the most bits that keep the whole axis's largest weight in an int16.
DEVICE i32 precision(const Axis& axis) {
  if (!axis.short_weights) return BITS;
  if (axis.resized > axis.length || axis.filter < BOX) return 14;  // the largest is in [1, 2)
  __shared__ i32 shared;
  if (threadIdx.x == 0) shared = BITS;
  __syncthreads();
  i32 bits = BITS;
  for (i32 output = threadIdx.x; output < axis.resized; output += TAPS_THREADS) {
    const Window window(axis, output);
    const f64 largest = window.largest / window.total;
    while (i32(0.5 + largest * (1 << bits)) >= 1 << 15) bits--;
  }
  atomicMin(&shared, bits);
  __syncthreads();
  return shared;
}

template <class Weigh>
DEVICE void write_taps(const Axis& axis, u64 scratch, i32 kept, i32 start, i32 stop, Weigh weigh) {
  const Band band(axis, scratch, kept / BAND);
  for (i32 quad = (start - axis.low) / 4; axis.low + 4 * quad < stop; quad++) {
    u32 bytes[3] = {};
    for (i32 i = 0; i < 4; i++) {
      const i32 source = axis.low + 4 * quad + i;
      const u32 weight = source >= start && source < stop ? weigh(source) : 0;
#pragma unroll
      for (i32 byte = 0; byte < 3; byte++) bytes[byte] |= byte_of(weight, byte) << 8 * i;
    }
    band.word(kept, quad, 0) = bytes[0];
    band.word(kept, quad, band.is_short ? 2 : 1) = bytes[1];
    if (!band.is_short) band.word(kept, quad, 2) = bytes[2];
  }
}

DEVICE void write_picks(const Axis& axis, u64 scratch) {
  f64 position = axis.scale * 0.5;
  i32 reached = 0;
  for (i32 kept = threadIdx.x; kept < axis.count; kept += TAPS_THREADS) {
    i32 source = axis.first + kept;
    if (axis.filter == PICK_PILLOW) {
      // Pillow adds the step up, and the rounding errors decide ties.
      for (; reached < source; reached++) position += axis.scale;
      source = i32(position);
    } else if (axis.filter != COPY) {
      const f32 scale = f32(axis.length) / f32(axis.resized);
      f64 exact = (source + (axis.filter == PICK_FLOOR ? 0 : 0.5)) * scale;
      if (axis.filter == PICK_CENTRE_FUSED) exact = most(f32(exact - 0.5), 0.0f) + 0.5;
      source = i32(f32(exact));
    }
    source = least(source, axis.length - 1);
    write_taps(axis, scratch, kept, source, source + 1, [&](i32) { return 1 << axis.bits; });
  }
}

KERNEL(TAPS_THREADS) taps(const Resampling args) {
  Job& job = reinterpret_cast<Job*>(args.jobs)[blockIdx.x / 2];
  Axis& stored = blockIdx.x % 2 ? job.view.down : job.view.across;
  Axis axis = stored;
  const u64 scratch = job.scratch;
  if (axis.filter == OPENCV) return;
  axis.bits = precision(axis);
  uint4* weights = Band(axis, scratch, 0).weights;
  const i64 vectors = i64((axis.count + BAND - 1) / BAND) * axis.steps * Band::STEP_VECTORS;
  for (i64 i = threadIdx.x; i < vectors; i += TAPS_THREADS) weights[i] = {};
  __syncthreads();
  if (threadIdx.x == 0) stored.bits = axis.bits;
  if (axis.filter < BOX) return write_picks(axis, scratch);
  for (i32 kept = threadIdx.x; kept < axis.count; kept += TAPS_THREADS) {
    const Window window(axis, axis.first + kept);
    write_taps(axis, scratch, kept, window.start, window.stop,
               [&](i32 source) { return window.fixed(source, axis.bits); });
  }
}
