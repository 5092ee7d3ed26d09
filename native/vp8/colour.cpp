// Upsamples the chroma and converts to RGB. It follows kernels/webp/colour.cu.
#include "vp8/decoder.h"

#ifdef VISPIPE_VP8
#include "vp8/strip.h"

namespace vispipe::vp8 {
namespace {

// Gives sample * factor / 256.
DEVICE Unsigned scaled(Unsigned sample, i32 factor) {
  return Unsigned(upper_product(Lanes(sample << 8), each(factor)));
}

// Gives (a - b) / 64, within 0..255.
DEVICE Unsigned channel_of(Unsigned a, Unsigned b) {
  return Unsigned(minimum(Lanes(Unsigned(excess(Lanes(a), Lanes(b))) >> 6), each(255)));
}

// The nearer sample counts three times, and the one on the pixel's own `side` once.
DEVICE Unsigned upsampled(const i16* nearer, i32 side) {
  return Unsigned((3 * load_lanes(nearer) + load_lanes(nearer + side) + 8) >> 4);
}

}  // namespace

Colours::Colours(i64 width)
    : width_(width), pitch_(aligned(width, 32) + 32), chroma_(pitch_ + 1), channels_(3 * pitch_) {}

void Colours::convert(const u8* luma, const u8* near, const u8* far, u8* rgb) {
  const i64 width = width_, pitch = pitch_, samples = blocks_for(width, 2);
  i16* const us = chroma_.data() + 1;
  i16* const vs = us + pitch / 2;
  for (i64 x = 0; x < samples; x += 16) {
    const auto nearer = Unsigned(load_lanes(near + 2 * x));
    const auto further = Unsigned(load_lanes(far + 2 * x));
    store_lanes(us + x, Lanes(3 * (nearer & 255) + (further & 255)));
    store_lanes(vs + x, Lanes(3 * (nearer >> 8) + (further >> 8)));
  }
  for (i16* row : {us, vs}) {
    row[-1] = row[0];
    row[samples] = row[samples - 1];
  }
  // A lane has a pair of pixels, and so one byte of each channel for each side.
  u8* const channels = channels_.data();
  for (i64 x = 0; x < samples; x += 16) {
    const auto lumas = Unsigned(load_lanes(luma + 2 * x));
    Unsigned red{}, green{}, blue{};
    for (i32 side = 0; side < 2; side++) {
      const Unsigned y = scaled(lumas >> 8 * side, 19077);
      const Unsigned u = upsampled(us + x, 2 * side - 1), v = upsampled(vs + x, 2 * side - 1);
      red |= channel_of(y + scaled(v, 26149), Unsigned(each(14234))) << 8 * side;
      green |= channel_of(y + 8708, scaled(u, 6419) + scaled(v, 13320)) << 8 * side;
      blue |= channel_of(y + scaled(u, 33050), Unsigned(each(17685))) << 8 * side;
    }
    store_lanes(channels + 2 * x, Lanes(red));
    store_lanes(channels + pitch + 2 * x, Lanes(green));
    store_lanes(channels + 2 * pitch + 2 * x, Lanes(blue));
  }
  for (i64 x = 0; x < width; x++) {
    for (i64 channel = 0; channel < 3; channel++) {
      rgb[3 * x + channel] = channels[channel * pitch + x];
    }
  }
}

}  // namespace vispipe::vp8
#endif
