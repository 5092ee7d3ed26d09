// Reads the common files of WebP, AVIF, GIF and TIFF on the CPU.
// Pillow would hold the GIL for much of this work. A file that is rare or at all out of order is
// declined and left to Pillow, since only Pillow can repeat its own leniency.
#pragma once

#include <optional>

#include "formats/orientation.h"

namespace vispipe::codecs {

struct Header {
  i64 height, width;  // as it is stored
  i64 turn;           // the orientation to apply
  i64 cpu_time;       // predicted nanoseconds of its decoding, which serve to order the work
};

// Dense rows x columns x channels: grey, RGB or RGBA.
struct Pixels {
  i64 height, width, channels;
  std::unique_ptr<u8[]> memory{new u8[height * width * channels]};

  i64 row_bytes() const { return width * channels; }
  u8* row(i64 y) const { return memory.get() + y * row_bytes(); }
};

// `read_header` and `decode` take a file that `matches`, and give nothing if they decline it.
// `decode` allocates for the header's size, so check that first.
struct Codec {
  bool (*matches)(Bytes file);
  std::optional<Header> (*read_header)(Bytes file, Metadata counted);
  std::optional<Pixels> (*decode)(Bytes file, i64 threads);
};
extern const Codec WEBP, AVIF, GIF, TIFF;

// Gives the codec whose signature a file has, or null.
const Codec* codec_of(Bytes file);

// Gives a table row its size and its predicted time, if the file is common.
void describe(Bytes file, Metadata counted, Row& row);

// Gives how many of these threads an image of this size repays.
inline i64 useful_threads(i64 threads, i64 height, i64 width) {
  constexpr i64 THREAD_PIXELS = 1 << 16;
  return std::clamp<i64>(threads, 1, 1 + height * width / THREAD_PIXELS);
}

}  // namespace vispipe::codecs
