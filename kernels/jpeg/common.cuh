// Decodes a batch of Huffman-coded JPEGs to libjpeg-turbo's pixels. See docs/jpeg.md.
// sequential.cu and progressive.cu each set PROGRESSIVE, include this, and add their own kernels.
//
// The files are untrusted. Every loop below advances, every index is bounded by sizes that the host
// derived from the headers, and anything unusual sets the image's decode status, which sends it to
// the CPU and makes the later kernels skip it.
#include "common/prelude.cuh"
#include "jpeg/records.cuh"
#include "jpeg/state.cuh"
// In the order of their launches:
#include "jpeg/tables.cu"
#include "jpeg/unstuff.cu"
#include "jpeg/entropy.cu"
#include "jpeg/pixels.cu"

// Writes the statuses to the host's pinned memory, which is quicker than a copy between kernels.
KERNEL(THREADS) jpeg_report(const Decoding args) {
  const i32 image = blockIdx.x * THREADS + threadIdx.x;
  if (image >= args.count) return;
  reinterpret_cast<u32*>(args.report)[image] = reinterpret_cast<const u32*>(args.statuses)[image];
}
