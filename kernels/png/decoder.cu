// Decodes a batch of PNGs to RGB. See docs/png.md.
//
// The files are untrusted. The host has derived every buffer's size from the headers, the kernels
// check each length and distance against those, and anything unusual sets the image's status.
#include "common/prelude.cuh"
#include "png/arithmetic.cuh"
#include "png/records.cuh"

// Gives the picture that owns a block of a grid, in which each picture's blocks start at `first`.
DEVICE Picture& picture_of(const Decoding& args, i64 Picture::*first, u32 block = blockIdx.x) {
  Picture* pictures = reinterpret_cast<Picture*>(args.pictures);
  return pictures[job_of_block(pictures, args.count, first, block)];
}

// A block moves one piece, so that each file's stream lies in one run of whole words.
KERNEL(THREADS) png_join(const Decoding args) {
  const Piece piece = reinterpret_cast<const Piece*>(args.pieces)[blockIdx.x];
#pragma unroll 8
  for (u32 i = threadIdx.x; i < u32(piece.bytes); i += THREADS) {
    reinterpret_cast<u8*>(piece.to)[i] = __ldg(reinterpret_cast<const u8*>(piece.from) + i);
  }
}

// In the order of their launches:
#include "png/search.cu"
#include "png/count.cu"
#include "png/tokens.cu"
#include "png/copy.cu"
#include "png/resolve.cu"
#include "png/pixels.cu"
