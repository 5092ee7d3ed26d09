// The two passes of a resize, for a batch of images of any sizes and strides.
//
// `across` is the axis that the reference resizes first and `down` the other; the comments call
// their samples columns and rows, though a view may swap them. bands.cuh says what a warp does.
#include "common/prelude.cuh"
#include "resize/filter_codes.cuh"
#include "resize/resample_records.cuh"
#include "resize/resample_direct.cu"
#include "resize/source.cuh"
#include "resize/taps.cu"

constexpr i32 WARPS = PASS_THREADS / 32;

// A warp takes more lines where they need few steps, to spread the cost of finding its job.
DEVICE i32 warp_lines(const Axis& axis) { return 32 * most(WARP_STEPS / axis.steps, 1); }

// The image between the passes: [row octet][channel][column], with columns padded to whole bands.
struct Between {
  uint2* octets;
  i32 pitch, count;

  DEVICE Between(const Job& job)
      : octets(reinterpret_cast<uint2*>(job.scratch + job.view.between)),
        pitch((job.view.across.count + BAND - 1) / BAND * BAND),
        count((job.view.down.high - job.view.down.low + 7) / 8) {}

  // An even column and the next.
  DEVICE uint4* at(i32 octet, i32 c, i32 column) const {
    return reinterpret_cast<uint4*>(octets + (i64(octet) * 3 + c) * pitch + column);
  }
};

// A warp makes a band of columns for some rows. Its neighbours make the next bands.
template <bool SHORT, Direction DIRECTION>
DEVICE void pass_across(const Job& job, const Source& source) {
  const Between between(job);
  const u32 block = blockIdx.x - (DIRECTION == FORWARDS ? job.first_across : job.first_turned);
  const u32 warp = block * WARPS + threadIdx.x / 32;
  const u32 bands = between.pitch / BAND, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const i32 lines = warp_lines(job.view.across);
  const i32 number = warp % bands, first = warp / bands * lines;
  const Band band(job.view.across, job.scratch, number);
  for (i32 top = first; top < least(first + lines, source.rows); top += 32) {
    uint4 results[3];
    const auto load = [&](i32 octet, Octets& to) {
      source.load<DIRECTION>(octet, top + 4 * g, to);
    };
    resample<SHORT>(band, results, load);
    if (top / 8 + t >= between.count) continue;
#pragma unroll
    for (i32 c = 0; c < 3; c++) *between.at(top / 8 + t, c, BAND * number + 2 * g) = results[c];
  }
}

template <Direction DIRECTION> DEVICE void pass_across(const Job& job, const Source& source) {
  job.view.across.short_weights ? pass_across<true, DIRECTION>(job, source)
                                : pass_across<false, DIRECTION>(job, source);
}

// Up to eight pixels of one channel, `step` apart.
DEVICE void store_pixels(u64 address, i64 step, i32 pixels, u32 low, u32 high) {
  if (pixels >= 8 && step == 1 && address % 8 == 0) {
    *reinterpret_cast<uint2*>(address) = {low, high};
  } else if (pixels >= 8 && step == 1 && address % 4 == 0) {
    reinterpret_cast<u32*>(address)[0] = low, reinterpret_cast<u32*>(address)[1] = high;
  } else {
#pragma unroll 1
    for (i32 i = 0; i < least(pixels, 8); i++) {
      reinterpret_cast<u8*>(address)[i * step] = __byte_perm(low, high, i);
    }
  }
}

// A warp makes a band of rows for some columns. The target's channels are planes.
template <bool SHORT> DEVICE void pass_down(const Job& job) {
  const Between between(job);
  const i32 rows = job.view.down.count, columns = job.view.across.count;
  const u32 warp = (blockIdx.x - job.first_down) * WARPS + threadIdx.x / 32;
  const i32 lines = warp_lines(job.view.down);
  const u32 shares = (columns + lines - 1) / lines;
  const i32 number = warp / shares, first = warp % shares * lines;
  if (BAND * number >= rows) return;
  const Band band(job.view.down, job.scratch, number);
  const i32 g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, row = BAND * number + 2 * g;
  const i64 step = job.view.across.target_stride, pitch = job.view.down.target_stride;
  const i64 plane = job.view.plane;
  const u64 target = job.target + job.view.target_offset + row * pitch;

  for (i32 left = first; left < least(first + lines, columns); left += 32) {
    uint4 results[3];
    resample<SHORT>(band, results, [&](i32 octet, Octets& to) {
#pragma unroll
      for (i32 i = 0; i < 6; i++) {
        const i32 c = i / 2, j = i % 2 * 2;
        const uint4 two = __ldg(between.at(octet, c, least(left + 4 * g, between.pitch - 4) + j));
        to[c][j] = {two.x, two.y}, to[c][j + 1] = {two.z, two.w};
      }
    });
    const i32 x = left + 8 * t;
#pragma unroll
    for (i32 c = 0; c < 3; c++) {
      const u64 at = target + c * plane + x * step;
      if (row < rows) store_pixels(at, step, columns - x, results[c].x, results[c].y);
      if (row + 1 < rows) store_pixels(at + pitch, step, columns - x, results[c].z, results[c].w);
    }
  }
}

KERNEL(PASS_THREADS, 4) across(const Resampling args) {
  const Job* jobs = reinterpret_cast<const Job*>(args.jobs);
  const Job& job = jobs[job_of_block(jobs, args.count, &Job::first_across)];
  pass_across<FORWARDS>(job, Source(job));
}

// Turned and mirrored images have a kernel of their own, since their code slows the others'.
KERNEL(PASS_THREADS, 4) across_turned(const Resampling args) {
  const Job* jobs = reinterpret_cast<const Job*>(args.jobs);
  const Job& job = jobs[job_of_block(jobs, args.count, &Job::first_turned)];
  const Source source(job);
  source.is_turned() ? pass_across<TURNED>(job, source) : pass_across<BACKWARDS>(job, source);
}

KERNEL(PASS_THREADS, 4) down(const Resampling args) {
  const Job* jobs = reinterpret_cast<const Job*>(args.jobs);
  const Job& job = jobs[job_of_block(jobs, args.count, &Job::first_down)];
  job.view.down.short_weights ? pass_down<true>(job) : pass_down<false>(job);
}
