// The geometry of a resize, as vispipe/geometry/views.py describes it, and the filters on it.
#pragma once

#include <cmath>

#include "core/image.h"

namespace vispipe {

#include "resize/filter_codes.cuh"

// Each Filter's name in Python, and how far from an output's centre it reads in an enlargement.
struct FilterKind {
  const char* name;
  f64 radius;
};
constexpr FilterKind FILTERS[] = {
    {"opencv", 0}, {"opencv_area", 0}, {"opencv_cubic", 2}, {"opencv_lanczos", 4}, {"copy", 0},
    {"pick_pillow", 0}, {"pick_opencv", 0}, {"pick_floor", 0},
    {"pick_centre", 0}, {"pick_centre_fused", 0}, {"pick_mirror", 0}, {"pick_reflect", 0},
    {"box", 0.5}, {"bilinear", 1}, {"hamming", 1}, {"bicubic", 2}, {"lanczos", 3},
    {"aliased_bilinear", 1}, {"aliased_bicubic", 2},
};

// Samples origin..origin+length become `resized`, of which `kept` are used, from `first`.
// Those land at `offset` in the output. An axis that keeps its length has the filter COPY,
// unless it is OpenCV's.
struct Axis {
  i32 origin, length, resized, first, kept, offset;
  bool short_weights = false;
  Filter filter = COPY;
  f64 scale = 1, support = 0;

  void set_filter(Filter code) {
    filter = code, scale = f64(length) / resized;
    const bool is_aliased = code < COPY || code >= ALIASED_BILINEAR;
    support = FILTERS[code].radius * (is_aliased ? 1 : most(scale, 1.0));
    // A mirrored border strays this far from where an enlargement would read.
    if (code == PICK_MIRROR || code == PICK_REFLECT) support = 2.0 * (resized - length);
  }
};

struct View {
  Axis rows, columns;
  bool rows_first;
  u8 fill[3];
  Grey grey;  // only a view that copies has one
  Channels channels;
};

#define DEVICE inline
#include "resize/filters.cuh"
#include "resize/grey.cuh"
#include "resize/opencv.cuh"
#undef DEVICE

}  // namespace vispipe
