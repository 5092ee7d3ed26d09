// The loop filter. It follows kernels/webp/filter.cu, with a lane for each line across an edge.
#include "vp8/decoder.h"

#ifdef VISPIPE_VP8
#include "vp8/strip.h"

namespace vispipe::vp8 {
namespace {

struct Limits {
  Lanes edge, interior, variance;
};

DEVICE Lanes gap(Lanes a, Lanes b) { return magnitude(a - b); }

// Smooths the edge between the 16 bytes at `edge` and the 16 that are one `step` before them.
template <bool IS_OUTER> DEVICE void filter_edge(u8* edge, i64 step, const Limits& limits) {
  Lanes before[4], after[4];
  for (i32 i = 0; i < 4; i++) {
    before[i] = widened(edge - (i + 1) * step);
    after[i] = widened(edge + i * step);
  }
  const Lanes across = 2 * gap(before[0], after[0]) + (gap(before[1], after[1]) >> 1);
  const Lanes near = maximum(gap(before[0], before[1]), gap(after[0], after[1]));
  Lanes widest = near;
  for (i32 i = 1; i < 3; i++) {
    widest = maximum(widest, maximum(gap(before[i], before[i + 1]), gap(after[i], after[i + 1])));
  }
  const Lanes is_kept = (across > limits.edge + each(4 * IS_OUTER)) | (widest > limits.interior);
  const Lanes is_narrow = near > limits.variance;

  Lanes outer_gap = clamped(before[1] - after[1], -128, 127);
  if (!IS_OUTER) outer_gap &= is_narrow;
  const Lanes jump = clamped(3 * (after[0] - before[0]) + outer_gap, -128, 127) & ~is_kept;
  const Lanes near_jump = IS_OUTER ? jump & is_narrow : jump;
  const Lanes change = minimum(near_jump + 4, each(127)) >> 3;
  before[0] += minimum(near_jump + 3, each(127)) >> 3;
  after[0] -= change;
  for (i32 distance = 0; distance < (IS_OUTER ? 3 : 2); distance++) {
    Lanes wide{};
    if (IS_OUTER) wide = (each(9 * (3 - distance)) * (jump & ~is_narrow) + 63) >> 7;
    if (!IS_OUTER && distance == 1) wide = (change + 1) >> 1 & ~is_narrow;
    store_narrowed(edge - (distance + 1) * step, before[distance] + wide);
    store_narrowed(edge + distance * step, after[distance] - wide);
  }
}

// Filters the edges among a macroblock's lines, which are `step` bytes apart.
template <i32 LINES>
DEVICE void filter_edges(u8* first, i64 step, const Limits& limits, bool has_outer,
                         bool has_inner) {
  if (has_outer) filter_edge<true>(first, step, limits);
  for (i32 line = 4; has_inner && line < LINES; line += 4) {
    filter_edge<false>(first + line * step, step, limits);
  }
}

// Transposes two squares of pixels, which are the halves of the lines. Each round interleaves
// the first half of the lines with the second.
template <i32 ROWS> DEVICE void transpose(__m256i (&lines)[ROWS]) {
#pragma GCC unroll 4
  for (i32 round = 1; round < ROWS; round *= 2) {
    __m256i mixed[ROWS];
    for (i32 i = 0; i < ROWS / 2; i++) {
      const __m256i a = lines[i], b = lines[i + ROWS / 2];
      mixed[2 * i] = ROWS == 16 ? _mm256_unpacklo_epi8(a, b) : _mm256_unpacklo_epi16(a, b);
      mixed[2 * i + 1] = ROWS == 16 ? _mm256_unpackhi_epi8(a, b) : _mm256_unpackhi_epi16(a, b);
    }
    for (i32 i = 0; i < ROWS; i++) lines[i] = mixed[i];
  }
}

template <i32 ROWS>
DEVICE void filter_macroblock(Plane<ROWS>& plane, i64 column, const Limits& limits, bool has_top,
                              bool has_inner) {
  const i64 pitch = plane.pitch;
  u8* const here = plane.at(0, column);
  // The edges between columns are filtered in a transposed copy, with the macroblock to the left.
  __m256i lines[ROWS];
  __m128i columns[2 * ROWS];
  for (i32 y = 0; y < ROWS; y++) lines[y] = __m256i(load_lanes(here + y * pitch - 16));
  transpose(lines);
  for (i32 x = 0; x < ROWS; x++) {
    columns[x] = _mm256_castsi256_si128(lines[x]);
    columns[ROWS + x] = _mm256_extracti128_si256(lines[x], 1);
  }
  filter_edges<ROWS>(reinterpret_cast<u8*>(columns + ROWS), 16, limits, column > 0, has_inner);
  for (i32 x = 0; x < ROWS; x++) lines[x] = _mm256_setr_m128i(columns[x], columns[ROWS + x]);
  transpose(lines);
  for (i32 y = 0; y < ROWS; y++) store_lanes(here + y * pitch - 16, Lanes(lines[y]));
  filter_edges<ROWS>(here, pitch, limits, has_top, has_inner);
}

}  // namespace

void filter_row(const Header& header, const Modes* modes, const u8* has_inner_edges, bool has_top,
                Strip& strip) {
  const bool is_simple = header.has_simple_filter;
  for (i64 column = 0; column < strip.columns; column++, modes++) {
    const Strength strength = header.segments[modes->segment].strengths[modes->is_split];
    if (!strength.edge) continue;
    // The simple filter is the narrow one, with no limit on the interior.
    const Limits limits{each(strength.edge), each(is_simple ? 255 : strength.interior),
                        each(is_simple ? -1 : strength.variance)};
    const bool has_inner = has_inner_edges[column];
    filter_macroblock(strip.luma, column, limits, has_top, has_inner);
    if (!is_simple) filter_macroblock(strip.chroma, column, limits, has_top, has_inner);
  }
}

}  // namespace vispipe::vp8
#endif
