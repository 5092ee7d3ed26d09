// Resizes a batch's 8-bit images in f32, each into three planes. A thread makes one pixel.
//
// It repeats the first pass for each row that it blends. Neighbours overlap by only two or four
// rows' worth whatever the scale, so that costs less than an f32 image between two kernels.
#include "resize/interpolation.cuh"

KERNEL(THREADS) interpolate(const Interpolation args) {
  const Job* jobs = reinterpret_cast<const Job*>(args.jobs);
  const Job& job = jobs[job_of_block(jobs, args.count, &Job::first_block)];
  const FloatView view = bit_cast<FloatView>(job.view);
  const i64 area = view.rows.extent * view.columns.extent;
  const i64 index = (blockIdx.x - job.first_block) * THREADS + threadIdx.x;
  if (index >= area) return;
  const i64 row = index / view.columns.extent - view.rows.offset;
  const i64 column = index % view.columns.extent - view.columns.offset;
  const i64* place = job.source;
  const i64 corner = place[0] + view.rows.origin * place[1] + view.columns.origin * place[2];
  const FloatSource from{reinterpret_cast<const u8*>(corner), place[1], place[2], place[3],
                         view.rows.length, view.columns.length,
                         reinterpret_cast<const f32*>(args.levels),
                         reinterpret_cast<const f32*>(job.blur),
                         job.blur_size[0], job.blur_size[1]};
  f32 sums[3] = {};
  if (row >= 0 && row < view.rows.kept && column >= 0 && column < view.columns.kept) {
    const FilterTaps y(view.rows, view.method, row), x(view.columns, view.method, column);
    if (view.has_one_pass()) {
      for (i32 c = 0; c < 3; c++) sums[c] = one_pass(from, view.method, y, x, c);
    } else {
      for (i32 i = 0; i < y.count; i++) {
        f32 line[3] = {};
        for (i32 j = 0; j < x.count; j++) {
          const f32 weight = x.weight(j);
          for (i32 c = 0; c < 3; c++) {
            line[c] = add_term(line[c], j, x.unfused, from.at(y.source(i), x.source(j), c), weight);
          }
        }
        const f32 weight = y.weight(i);
        for (i32 c = 0; c < 3; c++) sums[c] = add_term(sums[c], i, y.unfused, line[c], weight);
      }
    }
  }
  for (i32 c = 0; c < 3; c++) reinterpret_cast<f32*>(job.target)[c * area + index] = sums[c];
}
