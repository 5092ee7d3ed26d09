// Decodes a batch of lossy WebP files, which are key frames of VP8, to RGB. See docs/webp.md.
//
// The files are untrusted. The host has derived every buffer's size from the picture's, each loop
// is bounded by that size, and a stream that runs out sets the image's status.
#include "common/prelude.cuh"
#include "webp/records.cuh"
#include "webp/tables.cuh"

DEVICE Picture& picture_of_block(const Decoding& args) {
  return reinterpret_cast<Picture*>(args.pictures)[blockIdx.x];
}

DEVICE Header& header_of(const Picture& picture) {
  return *reinterpret_cast<Header*>(picture.header);
}

DEVICE Macroblock* macroblock_at(const Picture& picture, i32 row, i32 column) {
  return reinterpret_cast<Macroblock*>(picture.macroblocks) + (row * picture.columns + column);
}

DEVICE Tile* tile_at(const Picture& picture, i32 row, i32 column) {
  return reinterpret_cast<Tile*>(picture.tiles) + (row * picture.columns + column);
}

// Calls visit(row, column) for the macroblocks at one step of a wavefront, in which each row stays
// LAG columns behind the row above. The block's warps share them.
template <i32 LAG, class Visit>
DEVICE void each_at_step(const Picture& picture, i32 step, Visit visit) {
  const i32 first = most(step - picture.columns + LAG, 0) / LAG;
  const i32 last = least(step / LAG, picture.rows - 1);
  for (i32 row = first + threadIdx.x / 32; row <= last; row += THREADS / 32) {
    visit(row, step - LAG * row);
  }
}

#include "webp/blocks.cuh"
#include "webp/booleans.cuh"
#include "webp/fields.cuh"
#include "webp/modes.cuh"
#include "webp/tokens.cuh"
#include "webp/transforms.cuh"

// In the order of their launches:
#include "webp/header.cu"
#include "webp/streams.cu"
#include "webp/predict.cu"
#include "webp/filter.cu"
#include "webp/colour.cu"
