// OpenCV's INTER_AREA, INTER_CUBIC and INTER_LANCZOS4, in one pass over a source with any strides.
#include "common/prelude.cuh"
#include "resize/filter_codes.cuh"
#include "resize/resample_records.cuh"
#include "resize/filters.cuh"
#include "resize/opencv.cuh"

// Gives a channel of a source pixel. The row and the column count from the axes' origins.
DEVICE i32 level_at(const Job& job, i32 row, i32 column, i32 c) {
  const i64 offset = (job.view.down.origin + row) * job.strides[0] +
                     (job.view.across.origin + column) * job.strides[1] + c * job.strides[2];
  return *reinterpret_cast<const u8*>(job.source + offset);
}

template <i32 N> DEVICE void blend(const Job& job, i32 y, i32 x, u8* target) {
  const Axis &down = job.view.down, &across = job.view.across;
  const FixedTaps<N> rows(down, y, false), columns(across, x, true);
  for (i32 c = 0; c < 3; c++) {
    i32 sums[N] = {};
#pragma unroll
    for (i32 i = 0; i < N; i++) {
#pragma unroll
      for (i32 j = 0; j < N; j++) {
        sums[i] +=
            level_at(job, rows.source(down, i), columns.source(across, j), c) * columns.weights[j];
      }
    }
    u8 level;
    if constexpr (N == 2) {
      level = level_of_two(sums[0] >> DROPPED_OF_TWO, sums[1] >> DROPPED_OF_TWO, rows.weights);
    } else if constexpr (N == 4) {
      level = is_in_tail(across, x, c, job.view.channels) ? level_in_integers(sums, rows.weights)
                                                          : level_in_floats(sums, rows.weights);
    } else {
      level = level_in_integers(sums, rows.weights);
    }
    target[c * job.view.plane] = level;
  }
}

// Each of a pixel's threads sums a row of its box, and then all add those sums up in order.
template <class Box> DEVICE void average(const Job& job, i32 y, i32 x, u8* target) {
  using Sum = typename Box::Sum;
  const Box rows(job.view.down, y), columns(job.view.across, x);
  const i32 threads = job.view.pixel_threads, lane = threadIdx.x % threads;
  Sum totals[3] = {};
  for (i32 top = rows.start; top < rows.stop; top += threads) {
    const i32 row = least(top + lane, rows.stop - 1);
    Sum sums[3] = {};
    for (i32 column = columns.start; column < columns.stop; column++) {
#pragma unroll
      for (i32 c = 0; c < 3; c++) sums[c] += level_at(job, row, column, c) * columns.weight(column);
    }
    for (i32 i = 0; i < least(threads, rows.stop - top); i++) {
#pragma unroll
      for (i32 c = 0; c < 3; c++) {
        const Sum sum = threads > 1 ? __shfl_sync(WHOLE_WARP, sums[c], i) : sums[c];
        totals[c] += sum * rows.weight(top + i);
      }
    }
  }
  if (lane) return;
#pragma unroll
  for (i32 c = 0; c < 3; c++) {
    target[c * job.view.plane] =
        Box::level(totals[c], rows.stop - rows.start, columns.stop - columns.start);
  }
}

// A thread makes one pixel, or a whole warp does if that is the mean of many rows.
KERNEL(PASS_THREADS) opencv_filters(const Resampling args) {
  const Job* jobs = reinterpret_cast<const Job*>(args.jobs);
  const Job& job = jobs[job_of_block(jobs, args.count, &Job::first_filters)];
  const View& view = job.view;
  const u64 thread = u64(blockIdx.x - job.first_filters) * PASS_THREADS + threadIdx.x;
  const u64 index = thread / view.pixel_threads;
  const i32 row = index / view.across.count, column = index % view.across.count;
  if (row >= view.down.count) return;
  u8* target = reinterpret_cast<u8*>(job.target + view.target_offset);
  target += i64(row) * view.width + column;
  const i32 y = view.down.first + row, x = view.across.first + column;
  if (view.down.filter == OPENCV_LANCZOS) {
    blend<8>(job, y, x, target);
  } else if (view.down.filter == OPENCV_CUBIC) {
    blend<4>(job, y, x, target);
  } else if (!takes_means(view.down, view.across)) {
    blend<2>(job, y, x, target);
  } else if (WholeCover::suits(view.down) && WholeCover::suits(view.across)) {
    average<WholeCover>(job, y, x, target);
  } else {
    average<Cover>(job, y, x, target);
  }
}
