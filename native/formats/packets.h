// Reads the headers in a video packet, to tell what decoding needs it for.
#pragma once

#include <string>

#include "core/bytes.h"

namespace vispipe::packets {

#define VISPIPE_TRAITS(X)                                                                       \
  X(BROKEN, 1)      /* no valid stream has such bytes */                                        \
  X(DISPENSABLE, 2) /* no other picture of its temporal layer refers to it */                   \
  X(FRESH, 4)       /* a decoder that starts here needs no earlier picture */                   \
  X(PARAMETERS, 8)  /* it carries parameter sets, which later packets may use */                \
  X(UNUSUAL, 16)    /* decoders may disagree about it, as they do about interlaced pictures */  \
  X(FRAMELESS, 32)  /* a decoder gives no frame for it */                                       \
  X(PACKED, 64)     /* it holds two pictures of MPEG-4, and a later packet stands in for one */ \
  X(LEADING, 128)   /* a picture of HEVC that needs others from before its keyframe */          \
  X(LAYER, 256)     /* the unit of its temporal layer, which takes the three highest bits */

#define VISPIPE_TRAIT(name, value) name = value,
enum Trait { VISPIPE_TRAITS(VISPIPE_TRAIT) };

struct Findings {
  i32 traits = 0;
  std::string format;  // the bytes that set the pictures' size and colours, if it has any
};

// `codec` is FFmpeg's name, and one that is unknown here has no findings. `prefix` is the size of
// the length before each unit of H.264 or HEVC, or zero if start codes divide them.
Findings inspect(std::string_view packet, std::string_view codec, i64 prefix);

}  // namespace vispipe::packets
