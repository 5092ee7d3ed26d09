// What the host tells the resize's kernels. native/cuda/resize.cpp fills these.
#pragma once

constexpr i32 TAPS_THREADS = 256, PASS_THREADS = 128, BORDER_BLOCKS = 32;
constexpr i32 BAND = 16, WARP_STEPS = 8;  // see bands.cuh
constexpr i32 STEP_BYTES = 3 * 32 * 16;   // a band's weights for 32 samples

// One pass. Samples origin..origin+length become `resized`, of which it makes `count` from `first`.
struct Axis {
  f64 scale, support, margin;
  i64 weights;  // offsets count from the job's scratch memory
  i64 target_stride;
  i32 origin, length, resized, first, count;
  i32 low, high;  // the samples that it reads, counted from `origin`
  i32 filter, short_weights;
  i32 steps;  // zero if its view is made without passes
  i32 bits;  // the weights' fractional bits, which the kernel `taps` fills in
};

struct View {
  Axis across, down;
  i64 between, target_offset, plane;
  u32 fill[3];
  i32 height, width, top, left, swapped;
  i32 grey, channels;
  i32 pixel_threads;  // of the kernel `opencv_filters`
};

// One resampling of one image. Each `first` field is its first block in one kernel's grid.
struct Job {
  i64 target, scratch;
  i64 first_border, first_opencv, first_warp, first_across, first_turned, first_down;
  i64 first_filters, first_grey;
  i64 source, strides[3];
  i64 warp;  // the address of its Warp, if it is one
  View view;
};

struct Resampling {
  u64 jobs;
  i32 count;
};
