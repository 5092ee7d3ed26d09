// The views of a resize that are warps. A thread makes one pixel, of a source with any strides.
#include "common/prelude.cuh"
#include "resize/resample_records.cuh"
#include "resize/warp.cuh"

KERNEL(PASS_THREADS) warp(const Resampling args) {
  const Job* jobs = reinterpret_cast<const Job*>(args.jobs);
  const Job& job = jobs[job_of_block(jobs, args.count, &Job::first_warp)];
  const View& view = job.view;
  const u64 index = u64(blockIdx.x - job.first_warp) * PASS_THREADS + threadIdx.x;
  const i32 y = index / view.width, x = index % view.width;
  if (y >= view.height) return;
  const WarpSource source{reinterpret_cast<const u8*>(job.source), job.strides[0], job.strides[1],
                          job.strides[2], view.down.length, view.across.length};
  const Warp& record = *reinterpret_cast<const Warp*>(job.warp);
  const u32 colour = warp_pixel(record, source, {x, y, view.height, view.width});
#pragma unroll
  for (i32 c = 0; c < 3; c++) {
    reinterpret_cast<u8*>(job.target)[c * view.plane + index] = colour >> 8 * c;
  }
}
