// Each routine makes a strip of the target's columns, so that its tables and sums stay small.
#include "cpu/opencv.h"

#include <type_traits>
#include <vector>

#if defined(__x86_64__) || (defined(_M_X64) && !defined(_M_ARM64EC))
#include <emmintrin.h>
#define VISPIPE_SSE2
#endif

namespace vispipe {
namespace {

constexpr i64 STRIP_COLUMNS = 1024, TURNED_STRIP_COLUMNS = 128;
// Boxes of up to so many rows and columns have sums that fit 16 bits down, and 32 bits in all.
constexpr i32 SMALL_BOX = 256;

template <i32 N> struct Column {
  i64 offsets[N];  // in bytes
  i16 weights[N];
};

template <i32 N, class Sum>
void blend_pixel(const u8* row, i64 channel_step, const Column<N>& column, Sum* sums) {
  i32 pixel[3] = {};
  for (i32 i = 0; i < N; i++) {
    const u8* from = row + column.offsets[i];
    for (i32 c = 0; c < 3; c++) pixel[c] += from[c * channel_step] * column.weights[i];
  }
  for (i32 c = 0; c < 3; c++) sums[c] = Sum(N == 2 ? pixel[c] >> DROPPED_OF_TWO : pixel[c]);
}

#ifdef VISPIPE_SSE2
// As `blend_pixel`, for a channel step of -1, 0 or 1. It reads four bytes from each source pixel's
// lowest on, and writes four sums.
template <i32 STEP, i32 N, class Sum>
void blend_pixel_sse2(const u8* row, const Column<N>& column, Sum* sums) {
  const auto pixel = [&](i32 i) {
    return _mm_cvtsi32_si128(load<i32>(row + column.offsets[i] + least(2 * STEP, 0)));
  };
  const __m128i zero = _mm_setzero_si128();
  __m128i total = zero;
  for (i32 i = 0; i < N; i += 2) {
    const __m128i pairs = _mm_unpacklo_epi8(_mm_unpacklo_epi8(pixel(i), pixel(i + 1)), zero);
    const __m128i weights = _mm_set1_epi32(load<i32>(column.weights + i));
    total = _mm_add_epi32(total, _mm_madd_epi16(pairs, weights));
  }
  if constexpr (STEP == 0) total = _mm_shuffle_epi32(total, _MM_SHUFFLE(0, 0, 0, 0));
  if constexpr (STEP < 0) total = _mm_shuffle_epi32(total, _MM_SHUFFLE(3, 0, 1, 2));
  __m128i* target = reinterpret_cast<__m128i*>(sums);
  if constexpr (N == 2) {
    _mm_storel_epi64(target, _mm_packs_epi32(_mm_srai_epi32(total, DROPPED_OF_TWO), zero));
  } else {
    _mm_storeu_si128(target, total);
  }
}

template <i32 STEP, i32 N, class Sum>
void blend_across_sse2(const Image source, i32 y, const std::vector<Column<N>>& columns,
                       Sum* sums) {
  const u8* row = source.at(y, 0);
  // The source's memory may end with its highest pixel, so those near that are read byte by byte.
  const i64 highest = most<i64>((source.height - 1) * source.row_step, 0) +
                      most<i64>((source.width - 1) * source.column_step, 0);
  const i64 limit = highest - y * source.row_step - 3;
  for (const Column<N>& column : columns) {
    if (most(column.offsets[0], column.offsets[N - 1]) <= limit) {
      blend_pixel_sse2<STEP>(row, column, sums);
    } else {
      blend_pixel(row, STEP, column, sums);
    }
    sums += 3;
  }
}
#endif

// Sums a source row for each column. `sums` has room for one number more.
template <i32 N, class Sum>
void blend_across(const Image source, i32 y, const std::vector<Column<N>>& columns, Sum* sums) {
#ifdef VISPIPE_SSE2
  if (source.channel_step == 1) return blend_across_sse2<1>(source, y, columns, sums);
  if (source.channel_step == 0) return blend_across_sse2<0>(source, y, columns, sums);
  if (source.channel_step == -1) return blend_across_sse2<-1>(source, y, columns, sums);
#endif
  for (const Column<N>& column : columns) {
    blend_pixel(source.at(y, 0), source.channel_step, column, sums);
    sums += 3;
  }
}

template <i32 N, class Sum>
void blend_down(const Sum* const (&lines)[N], const FixedTaps<N> rows, const View& view,
                u8* __restrict to) {
  const Axis& across = view.columns;
  const i64 bytes = 3 * across.kept;
  const auto level = [&](i64 at, auto make) {
    i32 sums[N];
    for (i32 i = 0; i < N; i++) sums[i] = lines[i][at];
    return make(sums, rows.weights);
  };
  if constexpr (N == 2) {
    for (i64 i = 0; i < bytes; i++) to[i] = level_of_two(lines[0][i], lines[1][i], rows.weights);
  } else if constexpr (N == 4) {
    for (i64 i = 0; i < bytes; i++) to[i] = level(i, level_in_floats);
    for (i32 x = most(across.resized - 8 - across.first, 0); x < across.kept; x++) {
      for (i32 c = 0; c < 3; c++) {
        if (!is_in_tail(across, across.first + x, c, view.channels)) continue;
        to[3 * x + c] = level(3 * x + c, level_in_integers<N>);
      }
    }
  } else {
    for (i64 i = 0; i < bytes; i++) to[i] = level(i, level_in_integers<N>);
  }
}

template <i32 N> void blend(const Image source, const View view, const Image target) {
  using Sum = std::conditional_t<N == 2, i16, i32>;
  std::vector<Column<N>> columns(target.width);
  for (i32 x = 0; x < target.width; x++) {
    const FixedTaps<N> taps(view.columns, view.columns.first + x, true);
    for (i32 i = 0; i < N; i++) {
      columns[x].offsets[i] = taps.source(view.columns, i) * source.column_step;
      columns[x].weights[i] = taps.weights[i];
    }
  }
  // The sums of source row r stay in line r % N, for the next outputs.
  const i64 pitch = 3 * target.width + 1;
  std::vector<Sum> sums(N * pitch);
  std::vector<i32> held(N, -1);
  for (i32 y = 0; y < target.height; y++) {
    const FixedTaps<N> rows(view.rows, view.rows.first + y, false);
    const Sum* lines[N];
    for (i32 i = 0; i < N; i++) {
      const i32 row = rows.source(view.rows, i);
      Sum* line = sums.data() + row % N * pitch;
      lines[i] = line;
      // A row with no weight may keep any sums. At a third of the size, that is every second one.
      if (held[row % N] == row || !rows.weights[i]) continue;
      blend_across(source, row, columns, line);
      held[row % N] = row;
    }
    blend_down(lines, rows, view, target.at(y, 0));
  }
}

template <class Box> void average(const Image source, const View view, const Image target) {
  using Sum = typename Box::Sum;
  std::vector<Box> columns;
  for (i32 x = 0; x < target.width; x++) columns.emplace_back(view.columns, view.columns.first + x);
  const i64 bytes = 3 * target.width;
  std::vector<Sum> line(bytes), totals(bytes);
  i32 held = -1;  // the source row in `line`, which two outputs may share
  for (i32 y = 0; y < target.height; y++) {
    const Box rows(view.rows, view.rows.first + y);
    std::fill(totals.begin(), totals.end(), Sum(0));
    for (i32 row = rows.start; row < rows.stop; held = row++) {
      for (i64 x = 0; row != held && x < target.width; x++) {
        const Box box = columns[x];
        Sum sums[3] = {};
        for (i32 column = box.start; column < box.stop; column++) {
          const u8* pixel = source.at(row, column);
          const Sum weight = box.weight(column);
          for (i32 c = 0; c < 3; c++) sums[c] += pixel[c * source.channel_step] * weight;
        }
        std::copy_n(sums, 3, &line[3 * x]);
      }
      const Sum weight = rows.weight(row);
      for (i64 i = 0; i < bytes; i++) totals[i] += line[i] * weight;
    }
    const i32 height = rows.stop - rows.start, width = columns[0].stop - columns[0].start;
    const Sum* from = totals.data();
    u8* __restrict to = target.at(y, 0);
    for (i64 i = 0; i < bytes; i++) to[i] = Box::level(from[i], height, width);
  }
}

// Integers add in any order, so this sums whole runs of bytes down first, which vectorises.
// WIDTH is that of a box, or 0 if only the view tells.
template <i32 WIDTH> void average_dense(const Image source, const View view, const Image target) {
  const i32 height = view.rows.length / view.rows.resized;
  const i32 width = WIDTH ? WIDTH : view.columns.length / view.columns.resized;
  const Image read = source.part(i64(view.rows.first) * height, i64(view.columns.first) * width,
                                 target.height * height, target.width * width);
  const i64 run = read.row_bytes(), bytes = 3 * target.width;
  std::vector<u16> down(run);
  std::vector<i32> totals(bytes);
  for (i64 y = 0; y < target.height; y++) {
    std::copy_n(read.row_begin(y * height), run, down.data());
    for (i32 row = 1; row < height; row++) {
      const u8* __restrict from = read.row_begin(y * height + row);
      for (i64 i = 0; i < run; i++) down[i] += from[i];
    }
    const u16* pixel = down.data() - read.lowest(read.width);
    for (i64 x = 0; x < target.width; x++) {
      i32 sums[3] = {};
      for (i32 i = 0; i < width; i++) {
        const i64 at = (x * width + i) * read.column_step;
        for (i32 c = 0; c < 3; c++) sums[c] += pixel[at + c * read.channel_step];
      }
      for (i32 c = 0; c < 3; c++) totals[3 * x + c] = sums[c];
    }
    const i32* from = totals.data();
    u8* __restrict to = target.at(y, 0);
    for (i64 i = 0; i < bytes; i++) to[i] = WholeCover::level(from[i], height, width);
  }
}

auto routine_for(const Image& source, const Axis& rows, const Axis& columns) {
  if (rows.filter == OPENCV_LANCZOS) return blend<8>;
  if (rows.filter == OPENCV_CUBIC) return blend<4>;
  if (!takes_means(rows, columns)) return blend<2>;
  if (!WholeCover::suits(rows) || !WholeCover::suits(columns)) return average<Cover>;
  if (!source.is_dense() || most(rows.scale, columns.scale) > SMALL_BOX) return average<WholeCover>;
  return columns.scale == 2 ? average_dense<2> : average_dense<0>;
}

}  // namespace

void resize_as_opencv(const Image& source, const View& view, const Image& target) {
  const auto routine = routine_for(source, view.rows, view.columns);
  const i64 width = source.is_turned() ? TURNED_STRIP_COLUMNS : STRIP_COLUMNS;
  for (i64 left = 0; left < target.width; left += width) {
    View strip = view;
    strip.columns.first += i32(left);
    strip.columns.kept = i32(least(width, target.width - left));
    routine(source, strip, target.part(0, left, target.height, strip.columns.kept));
  }
}

}  // namespace vispipe
