// Builds the resampling weights, in the layout of bands.cuh.
// A block does one axis of one image, and a thread one output sample at a time.
#include "resize/bands.cuh"
#include "resize/filters.cuh"

// torchvision takes the most bits that keep the whole axis's largest weight in an int16.
DEVICE i32 precision(const Axis& axis) {
  if (!axis.short_weights) return BITS;
  if (axis.resized > axis.length || axis.filter < BOX) return ENLARGING_BITS;
  __shared__ i32 shared;
  if (threadIdx.x == 0) shared = BITS;
  __syncthreads();
  i32 bits = BITS;
  for (i32 output = threadIdx.x; output < axis.resized; output += TAPS_THREADS) {
    bits = Window(axis, output).short_bits(bits);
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
  Picker picker(axis);
  for (i32 kept = threadIdx.x; kept < axis.count; kept += TAPS_THREADS) {
    const i32 source = picker.pick(axis, axis.first + kept);
    write_taps(axis, scratch, kept, source, source + 1, [&](i32) { return 1 << axis.bits; });
  }
}

KERNEL(TAPS_THREADS) taps(const Resampling args) {
  Job& job = reinterpret_cast<Job*>(args.jobs)[blockIdx.x / 2];
  Axis& stored = blockIdx.x % 2 ? job.view.down : job.view.across;
  Axis axis = stored;
  const u64 scratch = job.scratch;
  if (!axis.steps) return;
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
