// The references' ways to make a pixel grey, for the GPU and the CPU alike.
// Whoever includes this first declares the filters' codes and common/prelude.cuh's basics.
#pragma once

DEVICE u8 grey_level(i32 grey, i32 red, i32 green, i32 blue) {
  switch (grey) {
    case GREY_PILLOW: return u8((19595 * red + 38470 * green + 7471 * blue + (1 << 15)) >> 16);
    case GREY_OPENCV: return u8((9798 * red + 19235 * green + 3735 * blue + (1 << 14)) >> 15);
    case GREY_TORCHVISION: {
      // torch fuses each later product with its sum. In f64, both are exact before the rounding.
      const f32 partial = f32(f64(f32(red) * 0.2989f) + green * f64(0.587f));
      return u8(i32(f32(partial + blue * f64(0.114f))));
    }
    default: return u8(i32(f32(red) * 0.2989f + f32(green) * 0.587f + f32(blue) * 0.114f));
  }
}
