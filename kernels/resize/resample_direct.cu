// The parts of a resize that need no weights in memory: borders, grey and OpenCV's INTER_LINEAR.
#include "resize/grey.cuh"

// BORDER_BLOCKS blocks share an image's rows, and their threads a row's pixels.
KERNEL(PASS_THREADS) border(const Resampling args) {
  const Job* jobs = reinterpret_cast<const Job*>(args.jobs);
  const Job& job = jobs[job_of_block(jobs, args.count, &Job::first_border)];
  const View view = job.view;
  const i32 rows = (view.swapped ? view.across : view.down).count;
  const i32 columns = (view.swapped ? view.down : view.across).count;
  for (i32 y = blockIdx.x % BORDER_BLOCKS; y < view.height; y += BORDER_BLOCKS) {
    const i32 skipped = y >= view.top && y < view.top + rows ? columns : 0;
    u8* line = reinterpret_cast<u8*>(job.target) + i64(y) * view.width;
    for (i32 i = threadIdx.x; i < view.width - skipped; i += PASS_THREADS) {
#pragma unroll
      for (i32 c = 0; c < 3; c++) {
        line[c * view.plane + i + (i < view.left ? 0 : skipped)] = view.fill[c];
      }
    }
  }
}

// A thread makes one pixel, whose three channels are equal.
KERNEL(PASS_THREADS) grey(const Resampling args) {
  const Job* jobs = reinterpret_cast<const Job*>(args.jobs);
  const Job& job = jobs[job_of_block(jobs, args.count, &Job::first_grey)];
  const View& view = job.view;
  const u64 index = u64(blockIdx.x - job.first_grey) * PASS_THREADS + threadIdx.x;
  const i32 y = index / view.across.count, x = index % view.across.count;
  if (y >= view.down.count) return;
  const u8* pixel = reinterpret_cast<const u8*>(
      job.source + (view.down.origin + view.down.first + y) * job.strides[0] +
      (view.across.origin + view.across.first + x) * job.strides[1]);
  const i64 step = job.strides[2];
  const u8 level = grey_level(view.grey, pixel[0], pixel[step], pixel[2 * step]);
  u8* target = reinterpret_cast<u8*>(job.target + view.target_offset) + i64(y) * view.width + x;
#pragma unroll
  for (i32 c = 0; c < 3; c++) target[c * view.plane] = level;
}

// Two source samples, and their weights with 11 fractional bits.
struct Pair {
  i32 sources[2], weights[2];

  DEVICE Pair(const Axis& axis, i32 kept, bool clamps_weights) {
    const f32 position = (axis.first + kept + 0.5) * (1 / (f64(axis.resized) / axis.length)) - 0.5;
    const i32 start = floorf(position);
    const bool is_edge = start < 0 || start >= axis.length - 1;
    const f32 fraction = clamps_weights && is_edge ? 0 : position - start;
    for (i32 i = 0; i < 2; i++) {
      sources[i] = axis.origin + clamp(start + i, 0, axis.length - 1);
      weights[i] = rintf((i ? fraction : 1 - fraction) * 2048);
    }
  }
};

// INTER_LINEAR, which drops bits at these points. A thread makes one pixel.
KERNEL(PASS_THREADS) opencv(const Resampling args) {
  const Job* jobs = reinterpret_cast<const Job*>(args.jobs);
  const Job& job = jobs[job_of_block(jobs, args.count, &Job::first_opencv)];
  const View& view = job.view;
  const u64 index = u64(blockIdx.x - job.first_opencv) * PASS_THREADS + threadIdx.x;
  const i32 y = index / view.across.count, x = index % view.across.count;
  if (y >= view.down.count) return;
  const Pair columns(view.across, x, true), rows(view.down, y, false);
  u8* target = reinterpret_cast<u8*>(job.target + view.target_offset) + i64(y) * view.width + x;
  for (i32 c = 0; c < 3; c++) {
    i32 sum = 2;
    for (i32 i = 0; i < 2; i++) {
      const u8* line = reinterpret_cast<const u8*>(job.source + c * job.strides[2] +
                                                   rows.sources[i] * job.strides[0]);
      const i32 wide = line[columns.sources[0] * job.strides[1]] * columns.weights[0] +
                       line[columns.sources[1] * job.strides[1]] * columns.weights[1];
      sum += (wide >> 4) * rows.weights[i] >> 16;
    }
    target[c * view.plane] = sum >> 2;
  }
}
