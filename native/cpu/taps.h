// The integer weights of a blending filter, and the routines that apply them.
#pragma once

#include <vector>

#include "core/view.h"

#if defined(__x86_64__) || (defined(_M_X64) && !defined(_M_ARM64EC))
#define VISPIPE_AVX2
#endif

namespace vispipe {

// The weights of a run of outputs. A long axis takes several runs, so they need little memory.
struct Taps {
  // Vector instructions multiply 16-bit numbers, so Pillow's weight is (high << SPLIT) + low.
  static constexpr i32 SPLIT = 11;
  // An output blends `count` samples from `start`, which counts from `begin`.
  struct Span {
    i32 start, count;
  };

  // `top` is the sample of the axis that the source image starts with.
  Taps(const Axis& axis, i32 top);
  // Computes the weights of the kept outputs from `first` on, at most `limit` of them.
  void compute(i64 first, i64 limit);

  const Axis axis;
  const i32 top;
  const bool is_split;  // if not, `low` is the whole weight
  const i32 bits;       // the weights' fractional bits
  const i64 pitch;      // the room for each output's weights, a multiple of 4 that zeros fill up
  i32 begin = 0, end = 0;  // the rows of the source image that the run reads
  i32 longest = 0;         // its largest count
  std::vector<Span> spans;
  std::vector<i16> low, high;
};

// Row i of the target blends the source's rows by span i. Both are dense, with one pixel layout.
void blend_rows(const Image& source, const Taps& taps, const Image& target);

#ifdef VISPIPE_AVX2
bool has_avx2();

// As `blend_rows`, for rows of at least AVX2_BYTES bytes.
constexpr i64 AVX2_BYTES = 32;
void blend_rows_avx2(const Image& source, const Taps& taps, const Image& target);

// Column i of the RGB target blends the dense source's columns by span i, in AVX2_ROWS rows.
// It reads up to 4 * pitch + 16 bytes beyond either end of a row, and writes one past its end.
constexpr i64 AVX2_ROWS = 4;
void blend_columns_avx2(const Image& source, const Taps& taps, const Image& target);
#endif

}  // namespace vispipe
