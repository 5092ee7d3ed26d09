// Runs one pass over each of a batch's images, whatever their sizes, strides and types.
//
// Threads follow the order of the source's memory, so a warp's reads are neighbours whether bands
// are interleaved or in planes. A thread's own lines lie far apart, which keeps that so.
#include "common/prelude.cuh"
#include "resize/interpolation.cuh"
#include "samples/pass.cuh"

KERNEL(SAMPLE_THREADS) sample_pass(const Passes args) {
  const Pass* passes = reinterpret_cast<const Pass*>(args.passes);
  const Pass& pass = passes[job_of_block(passes, args.count, &Pass::first_block)];
  const u32 gap = (pass.across.extent + THREAD_LINES - 1) / THREAD_LINES;
  const u32 places = pass.along.extent, bands = pass.bands;
  const u64 thread = u64(blockIdx.x - pass.first_block) * SAMPLE_THREADS + threadIdx.x;
  if (thread >= u64(gap) * places * bands) return;
  // The limit on an image's bytes keeps these within 32 bits.
  const u32 index = u32(thread), area = gap * places;
  const u32 band = pass.is_interleaved ? index % bands : index / area;
  const u32 pixel = pass.is_interleaved ? index / bands : index % area;
  const u32 place = pass.is_along_inner ? pixel % places : pixel / gap;
  const u32 line = pass.is_along_inner ? pixel / places : pixel % gap;
  run_typed(pass, ThreadOutputs{pass, i32(band), i32(place), i32(line), i32(gap)});
}
