// Each routine makes a strip of the target's columns, so that its tables and sums stay small.
#include "cpu/opencv.h"

#include <type_traits>
#include <vector>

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
void blend_across(const u8* row, i64 channel_step, const std::vector<Column<N>>& columns,
                  Sum* __restrict sums) {
  for (const Column<N>& column : columns) {
    i32 pixel[3] = {};
    for (i32 i = 0; i < N; i++) {
      const u8* from = row + column.offsets[i];
      for (i32 c = 0; c < 3; c++) pixel[c] += from[c * channel_step] * column.weights[i];
    }
    for (const i32 sum : pixel) *sums++ = Sum(N == 2 ? sum >> DROPPED_OF_TWO : sum);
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
  const i64 bytes = 3 * target.width;
  std::vector<Sum> sums(N * bytes);
  std::vector<i32> held(N, -1);
  for (i32 y = 0; y < target.height; y++) {
    const FixedTaps<N> rows(view.rows, view.rows.first + y, false);
    const Sum* lines[N];
    for (i32 i = 0; i < N; i++) {
      const i32 row = rows.source(view.rows, i);
      Sum* line = sums.data() + row % N * bytes;
      if (held[row % N] != row) blend_across(source.at(row, 0), source.channel_step, columns, line);
      held[row % N] = row;
      lines[i] = line;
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
  std::vector<std::uint16_t> down(run);
  std::vector<i32> totals(bytes);
  for (i64 y = 0; y < target.height; y++) {
    std::copy_n(read.row_begin(y * height), run, down.data());
    for (i32 row = 1; row < height; row++) {
      const u8* __restrict from = read.row_begin(y * height + row);
      for (i64 i = 0; i < run; i++) down[i] += from[i];
    }
    const std::uint16_t* pixel = down.data() - read.lowest(read.width);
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
