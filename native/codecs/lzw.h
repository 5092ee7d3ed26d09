// Decodes LZW, in the dialects of GIF and TIFF.
#pragma once

#include "core/bytes.h"

namespace vispipe::lzw {

// Each gives whether the stream is valid until it has filled `size` bytes. It reads no further.
bool decode_gif(Bytes stream, i64 literal_bits, u8* to, i64 size) noexcept;  // of 2 to 8 bits
bool decode_tiff(Bytes stream, u8* to, i64 size) noexcept;

}  // namespace vispipe::lzw
