// Decodes lossy WebP on the CPU, to libwebp's pixels. See docs/webp.md.
#pragma once

#include "formats/webp.h"

#if defined(__x86_64__) && defined(__GNUC__)
#define VISPIPE_VP8
#endif

namespace vispipe::vp8 {

// Writes dense RGB. It declines on a CPU without AVX2, if a stream ends early, or if coefficients
// could overflow in libwebp.
bool decode(const webp::KeyFrame& frame, u8* rgb, i64 threads);

}  // namespace vispipe::vp8
