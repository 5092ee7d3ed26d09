// A pass resizes the first dimension of an Image, so the other axis is a pass over the transposed
// one. It picks its routine by how the memory runs, and so a turned source is never set upright.
// Each routine makes a small tile, which `copy` takes to the target's layout.
#include "cpu/blend.h"

#include <atomic>

#include "cpu/taps.h"

namespace vispipe {
namespace {

#ifdef VISPIPE_AVX2
std::atomic<bool> vectors{has_avx2()};

// Runs along memory, on a copy of a few lines that has room for the vectors' overhang.
void pass_along(const Image& source, Taps& taps, const Image& target) {
  constexpr i64 TILE_LINES = 8 * AVX2_ROWS;
  Canvas strips, tiles;
  for (i64 top = 0; top < target.height; top += taps.spans.size()) {
    taps.compute(top, 2048);
    const i64 outputs = taps.spans.size(), samples = taps.end - taps.begin;
    const Image lines = source.part(taps.begin, 0, samples, source.width).transposed();
    const Image strip = strips.make(AVX2_ROWS, samples, &lines, 4 * taps.pitch + 16);
    const Image tile = tiles.make(TILE_LINES, outputs);
    for (i64 left = 0; left < lines.height; left += TILE_LINES) {
      const i64 width = least(TILE_LINES, lines.height - left);
      for (i64 line = 0; line < width; line += AVX2_ROWS) {
        const i64 count = least(AVX2_ROWS, width - line);
        copy(lines.part(left + line, 0, count, samples), strip.part(0, 0, count, samples));
        blend_columns_avx2(strip, taps, tile.part(line, 0, AVX2_ROWS, outputs));
      }
      copy(tile.part(0, 0, width, outputs).transposed(), target.part(top, left, outputs, width));
    }
  }
}
#endif

// Runs across memory. A source whose rows are not dense is first gathered, in narrow strips.
void pass_across(const Image& source, Taps& taps, const Image& target) {
  Canvas strips, tiles;
  const bool is_dense = source.is_dense();
  const i64 strip_width = is_dense ? 4096 : 64;
  for (i64 top = 0; top < target.height; top += taps.spans.size()) {
    taps.compute(top, is_dense ? 32 : 256);
    const i64 outputs = taps.spans.size(), samples = taps.end - taps.begin;
    for (i64 left = 0; left < source.width; left += strip_width) {
      const i64 width = least(strip_width, source.width - left);
      const Image part = source.part(taps.begin, left, samples, width);
      const Image strip = is_dense ? part : strips.make(samples, width);
      if (!is_dense) copy(part, strip);
      const Image tile = tiles.make(outputs, width, &strip);
      auto routine = blend_rows;
#ifdef VISPIPE_AVX2
      if (vectors && strip.row_bytes() >= AVX2_BYTES) routine = blend_rows_avx2;
#endif
      routine(strip, taps, tile);
      copy(tile, target.part(top, left, outputs, width));
    }
  }
}

// Row 0 of `source` is sample `top` of the axis.
void pass(const Image& source, i32 top, const Axis& axis, const Image& target) {
  Taps taps(axis, top);
#ifdef VISPIPE_AVX2
  if (vectors && source.is_turned()) return pass_along(source, taps, target);
#endif
  pass_across(source, taps, target);
}

}  // namespace

void blend(const Image& source, const Axis& outer, const Axis& inner, const Image& target) {
  // The first pass makes only the columns that the second one reads.
  const bool is_single = inner.filter == COPY;
  const i32 last = inner.first + inner.kept - 1;
  const i32 left = is_single ? inner.first : Window(inner, inner.first).start;
  const i32 width = (is_single ? last + 1 : Window(inner, last).stop) - left;
  const Image needed = source.part(0, left, source.height, width);
  if (is_single) return pass(needed, 0, outer, target);
  Canvas canvas;
  const Image between = needed.is_turned() ? canvas.make(width, outer.kept).transposed()
                                           : canvas.make(outer.kept, width, &needed);
  pass(needed, 0, outer, between);
  pass(between.transposed(), left, inner, target.transposed());
}

bool use_vectors([[maybe_unused]] bool wanted) {
#ifdef VISPIPE_AVX2
  return vectors = wanted && has_avx2();
#else
  return false;
#endif
}

bool uses_vectors() {
#ifdef VISPIPE_AVX2
  return vectors;
#else
  return false;
#endif
}

}  // namespace vispipe
