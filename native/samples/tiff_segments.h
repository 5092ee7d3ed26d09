// Decodes the strips or tiles of a TIFF whose tags Python has read, so that they cost no GIL each.
#pragma once

#include "core/bytes.h"

namespace vispipe::samples {

// What all the segments of a page share. The first two are the values of their tags.
struct SegmentCoding {
  i64 compression, predictor, is_big_endian, is_tiled, height, width;
};

// This is ZSTD_decompress, which Python borrows from another wheel. It may be null.
using Unzstd = size_t (*)(void* target, size_t capacity, const void* source, size_t bytes);

// Where one segment is among the bytes, and in the image. An untrusted file says so.
struct Segment {
  i64 offset, bytes, plane, top, left;
};

// Dense planes x rows x columns x bands.
struct Planes {
  u8* data;
  i64 count, height, width, bands, sample_bytes;
};

// Gives whether each segment was valid, and of a coding that is known here. If not, the planes may
// hold anything.
bool decode_segments(Bytes file, const SegmentCoding& coding, const Segment* segments, i64 count,
                     const Planes& planes, Unzstd unzstd, i64 threads);

}  // namespace vispipe::samples
