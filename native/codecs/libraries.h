// The functions of libwebp and libavif, which Python borrows from Pillow's wheel. Without them,
// those formats are left to Pillow.
#pragma once

#include "core/image.h"

namespace vispipe::codecs {

struct WebpConfig;

struct Libwebp {
  int (*set_defaults)(WebpConfig*, int version);  // gives whether it has the structs of that version
  int (*decode)(const void* from, size_t length, WebpConfig*);  // gives zero if it succeeds
};
extern Libwebp libwebp;

struct AvifDecoder;
struct AvifImage;
struct AvifRgb;

// A function that gives an int gives zero if it succeeds.
struct Libavif {
  const char* (*version)();
  AvifDecoder* (*create)();
  void (*destroy)(AvifDecoder*);
  int (*set_memory)(AvifDecoder*, const void* file, size_t length);
  int (*parse)(AvifDecoder*);
  int (*decode_frame)(AvifDecoder*, u32 frame);
  void (*set_rgb_defaults)(AvifRgb*, const AvifImage*);
  int (*to_rgb)(const AvifImage*, AvifRgb*);
};
extern Libavif libavif;

}  // namespace vispipe::codecs
