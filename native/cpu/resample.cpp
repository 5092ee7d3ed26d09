#include "cpu/resample.h"

#include <stdexcept>
#include <vector>

#include "cpu/blend.h"

namespace vispipe {
namespace {

// A window reaches 3.5 lengths from the origin at most, which must fit an i32.
constexpr i32 MAX_LENGTH = 1 << 29;

bool fits(const Axis& axis, i64 source_length, i64 target_length) {
  const auto within = [](i64 start, i64 count, i64 end) {
    return start >= 0 && count > 0 && start + count <= end;
  };
  return within(axis.origin, axis.length, source_length) &&
         within(axis.first, axis.kept, axis.resized) &&
         within(axis.offset, axis.kept, target_length) && axis.length <= MAX_LENGTH &&
         (axis.filter != COPY || axis.length == axis.resized);
}

void paint(const Image& area, const u8 (&colour)[3]) {
  if (area.height == 0 || area.width == 0) return;
  for (i64 column = 0; column < area.width; column++) std::memcpy(area.at(0, column), colour, 3);
  for (i64 row = 1; row < area.height; row++) {
    std::memcpy(area.at(row, 0), area.data, 3 * area.width);
  }
}

// Gives the byte offset of the source sample of each kept output.
std::vector<i64> picks(const Axis& axis, i64 step) {
  std::vector<i64> offsets(axis.kept);
  Picker picker(axis);
  for (i32 kept = 0; kept < axis.kept; kept++) {
    offsets[kept] = picker.pick(axis, axis.first + kept) * step;
  }
  return offsets;
}

void pick(const Image source, const View& view, const Image target) {
  const auto rows = picks(view.rows, source.row_step);
  const auto columns = picks(view.columns, source.column_step);
  for (i64 row = 0; row < target.height; row++) {
    const u8* from = source.data + rows[row];
    u8* to = target.at(row, 0);
    for (const i64 column : columns) {
      for (i64 c = 0; c < 3; c++) *to++ = from[column + c * source.channel_step];
    }
  }
}

// The byte offsets of two source samples, and their weights with 11 fractional bits.
struct Pair {
  i64 offsets[2];
  i16 weights[2];

  Pair(const Axis& axis, i32 kept, i64 step, bool clamps_weights) {
    const f64 scale = 1 / (f64(axis.resized) / axis.length);
    const f32 position = f32((axis.first + kept + 0.5) * scale - 0.5);
    const i32 start = i32(std::floor(position));
    const bool is_edge = start < 0 || start >= axis.length - 1;
    const f32 fraction = clamps_weights && is_edge ? 0 : position - f32(start);
    for (i32 i = 0; i < 2; i++) {
      offsets[i] = std::clamp(start + i, 0, axis.length - 1) * step;
      weights[i] = i16(std::rint((i ? fraction : 1 - fraction) * 2048));
    }
  }
};

// OpenCV's INTER_LINEAR keeps its sums wide between the axes, and drops bits at these points.
void opencv(const Image source, const View& view, const Image target) {
  std::vector<Pair> columns;
  columns.reserve(target.width);
  for (i32 x = 0; x < target.width; x++) {
    columns.emplace_back(view.columns, x, source.column_step, true);
  }
  struct Line {
    const u8* source;
    std::vector<i16> sums;
  };
  const i64 bytes = 3 * target.width;
  Line lines[2] = {{nullptr, std::vector<i16>(bytes)}, {nullptr, std::vector<i16>(bytes)}};
  for (i32 y = 0; y < target.height; y++) {
    const Pair rows(view.rows, y, source.row_step, false);
    if (lines[1].source == source.data + rows.offsets[0]) std::swap(lines[0], lines[1]);
    for (i32 i = 0; i < 2; i++) {
      const u8* from = source.data + rows.offsets[i];
      if (lines[i].source == from) continue;
      lines[i].source = from;
      i16* sum = lines[i].sums.data();
      for (const Pair pair : columns) {
        for (i64 c = 0; c < 3; c++) {
          const u8* plane = from + c * source.channel_step;
          const i32 left = plane[pair.offsets[0]], right = plane[pair.offsets[1]];
          *sum++ = i16((left * pair.weights[0] + right * pair.weights[1]) >> 4);
        }
      }
    }
    const i16 *upper = lines[0].sums.data(), *lower = lines[1].sums.data();
    u8* to = target.at(y, 0);
    for (i64 i = 0; i < bytes; i++) {
      const i16 a = i16(upper[i] * rows.weights[0] >> 16);
      const i16 b = i16(lower[i] * rows.weights[1] >> 16);
      to[i] = u8((a + b + 2) >> 2);
    }
  }
}

}  // namespace

void resample(const Image& source, const View& view, const Image& target) {
  const Axis &rows = view.rows, &columns = view.columns;
  if (rows.kept <= 0 || columns.kept <= 0) return paint(target, view.fill);
  const bool is_one_kind = rows.filter == columns.filter || rows.filter == COPY ||
                           columns.filter == COPY;
  if (!fits(rows, source.height, target.height) || !fits(columns, source.width, target.width) ||
      !is_one_kind) {
    throw std::invalid_argument("the view does not fit the images");
  }
  const i64 top = rows.offset, bottom = top + rows.kept;
  const i64 left = columns.offset, right = left + columns.kept;
  paint(target.part(0, 0, top, target.width), view.fill);
  paint(target.part(bottom, 0, target.height - bottom, target.width), view.fill);
  paint(target.part(top, 0, rows.kept, left), view.fill);
  paint(target.part(top, right, rows.kept, target.width - right), view.fill);

  const Image from = source.part(rows.origin, columns.origin, rows.length, columns.length);
  const Image to = target.part(top, left, rows.kept, columns.kept);
  if (rows.filter == OPENCV) {
    opencv(from, view, to);
  } else if (rows.filter == COPY && columns.filter == COPY) {
    copy(from.part(rows.first, columns.first, to.height, to.width), to);
  } else if (rows.filter < BOX && columns.filter < BOX) {
    pick(from, view, to);
  } else if (columns.filter == COPY || (view.rows_first && rows.filter != COPY)) {
    blend(from, rows, columns, to);
  } else {
    blend(from.transposed(), columns, rows, to.transposed());
  }
}

}  // namespace vispipe
