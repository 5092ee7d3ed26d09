// What the host tells the PNG kernels. native/gpu_png.cpp fills these.
#pragma once

constexpr i32 THREADS = 256, EXPAND_PIXELS = 8;
constexpr i32 SLACK_BYTES = 32;  // the kernels read whole words, past the end of the last row

// A thread unfilters so many bytes of a row in one step, which are whole words and whole pixels.
DEVICE constexpr u32 step_bytes(u32 channels) { return channels == 3 ? 12 : 16; }

struct Picture {
  i64 first_expand;  // its first block in that kernel's grid
  u64 upload;        // the palette, and then the inflated rows, each after its filter's number
  u64 samples, rgb;
  u32 pitch;  // of the unfiltered samples
  Layout layout;
};

struct Unfiltering {
  u64 pictures;
  i32 count;
};
