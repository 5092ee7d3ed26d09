// The geometry of a resize, as vispipe/geometry/views.py describes it, and the filters on it.
#pragma once

#include <cmath>
#include <string_view>

#include "image.h"

namespace vispipe {

enum Filter {
  OPENCV, COPY,
  PICK_PILLOW, PICK_FLOOR, PICK_CENTRE, PICK_CENTRE_FUSED,
  BOX, BILINEAR, HAMMING, BICUBIC, LANCZOS,
};

// Samples origin..origin+length become `resized`, of which `kept` are used, from `first`.
// Those land at `offset` in the output. An axis that keeps its length has the filter COPY,
// unless it is OpenCV's.
struct Axis {
  i32 origin, length, resized, first, kept, offset;
  bool short_weights = false;
  Filter filter = COPY;
  f64 scale = 1, support = 0;

  // Sets the last three from the lengths and the filter's name in Python.
  void set_filter(std::string_view name, bool is_fused);
};

struct View {
  Axis rows, columns;
  bool rows_first;
  u8 fill[3];
};

#define DEVICE inline
#include "filters.cuh"
#undef DEVICE

}  // namespace vispipe
