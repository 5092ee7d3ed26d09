// Reads the chunks of a still WebP, if they are in the standard's order.
#pragma once

#include <optional>

#include "formats/orientation.h"

namespace vispipe::webp {

struct Still {
  i64 height, width;
  bool has_alpha, is_lossless;
  Bytes frame;  // its chunks, with their heads
  std::string_view exif, xmp;

  i64 cpu_time() const;  // predicted nanoseconds of one thread's decoding
};

bool is_webp(Bytes file);

// Gives nothing for an animation, or for a file that is at all out of order.
std::optional<Still> read_still(Bytes file);

// The picture of a lossy file without alpha, which our own decoders take.
struct KeyFrame {
  static constexpr i64 TAG_BYTES = 10;  // they come before the first partition

  Bytes body;  // of the VP8 chunk
  i64 height, width;
  i64 modes_end;  // where the first partition ends

  // A macroblock has 16x16 pixels.
  i64 rows() const { return blocks_for(height, 16); }
  i64 columns() const { return blocks_for(width, 16); }
};

// Gives nothing for another kind of file, or for a frame that libwebp refuses by its tag.
std::optional<KeyFrame> read_key_frame(const Still& still);

// Gives whether a file is one such frame. If so, the row has its size and points to `frame`.
bool describe(Bytes file, Metadata counted, Row& row, KeyFrame& frame);

}  // namespace vispipe::webp
