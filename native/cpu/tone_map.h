// Maps the signal of an HDR frame to sRGB. vispipe/decode/video/tone_map.py makes the tables.
#pragma once

#include "core/image.h"

namespace vispipe::tone_map {

constexpr i64 SIGNALS = 1 << 16, LEVELS = 1 << 13;

struct Tables {
  const float* light;   // for each of the SIGNALS, its linear light, in which white is 1
  const float* matrix;  // 3 x 3, from the frame's primaries to those of BT.709
  const u8* levels;     // for each of the LEVELS even steps of light from 0 to 1, its sRGB level
  float knee;           // the light above which highlights are compressed
};

// Maps `count` pixels of RGB. Both arrays are dense.
void apply(const Tables& tables, const u16* signal, u8* rgb, i64 count);

}  // namespace vispipe::tone_map
