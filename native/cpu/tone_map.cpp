#include "cpu/tone_map.h"

namespace vispipe::tone_map {

void apply(const Tables& tables, const u16* signal, u8* rgb, i64 count) {
  const auto [light, matrix, levels, knee] = tables;
  const float headroom = 1 - knee, top = LEVELS - 1;
  for (i64 pixel = 0; pixel < count; pixel++, signal += 3, rgb += 3) {
    const float red = light[signal[0]], green = light[signal[1]], blue = light[signal[2]];
    float mixed[3], peak = 0;
    for (i32 channel = 0; channel < 3; channel++) {
      const float* row = matrix + 3 * channel;
      const float value = row[0] * red + row[1] * green + row[2] * blue;
      mixed[channel] = value > 0 ? value : 0;
      peak = most(peak, mixed[channel]);
    }
    // One gain for all three channels keeps the hue. The curve is smooth and tends to 1.
    float gain = top;
    if (const float excess = peak - knee; excess > 0) {
      gain *= (knee + headroom * excess / (headroom + excess)) / peak;
    }
    for (i32 channel = 0; channel < 3; channel++) {
      const float step = mixed[channel] * gain + 0.5f;
      rgb[channel] = levels[i32(step < top ? step : top)];
    }
  }
}

}  // namespace vispipe::tone_map
