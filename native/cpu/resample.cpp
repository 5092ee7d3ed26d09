#include "cpu/resample.h"

#include <stdexcept>
#include <vector>

#include "cpu/blend.h"
#include "cpu/opencv.h"

namespace vispipe {
namespace {

// A window reaches 3.5 lengths from the origin at most, which must fit an i32.
constexpr i32 MAX_LENGTH = 1 << 29;

bool fits(const Axis& axis, i64 source_length, i64 target_length) {
  return is_within(axis.origin, axis.length, source_length) &&
         is_within(axis.first, axis.kept, axis.resized) &&
         is_within(axis.offset, axis.kept, target_length) && axis.length <= MAX_LENGTH &&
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
    if (row && rows[row] == rows[row - 1]) {
      std::memcpy(to, target.at(row - 1, 0), 3 * target.width);
    } else if (source.channel_step == 1) {
      for (const i64 column : columns) std::memcpy(to, from + column, 3), to += 3;
    } else {
      for (const i64 column : columns) {
        for (i64 c = 0; c < 3; c++) *to++ = from[column + c * source.channel_step];
      }
    }
  }
}

template <Grey GREY> void make_grey(const Image& source, const Image& target) {
  each_line(source, target, [](const Image from, const Image to) {
    for (i64 x = 0; x < from.width; x++) {
      const u8* pixel = from.at(0, x);
      const i64 step = from.channel_step;
      const u8 level = grey_level(GREY, pixel[0], pixel[step], pixel[2 * step]);
      u8* made = to.at(0, x);
      made[0] = level;
      if (to.channel_step) made[1] = made[2] = level;
    }
  });
}

// What a view does with the pixels that it does not resize, for each Grey.
constexpr void (*TRANSFERS[])(const Image&, const Image&) = {
    copy, make_grey<GREY_PILLOW>, make_grey<GREY_OPENCV>, make_grey<GREY_TORCHVISION>,
    make_grey<GREY_TORCHVISION_V1>};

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
  if (rows.filter < COPY) {
    resize_as_opencv(from, view, to);
  } else if (rows.filter == COPY && columns.filter == COPY) {
    TRANSFERS[view.grey](from.part(rows.first, columns.first, to.height, to.width), to);
  } else if (rows.filter < BOX && columns.filter < BOX) {
    pick(from, view, to);
  } else if (columns.filter == COPY || (view.rows_first && rows.filter != COPY)) {
    blend(from, rows, columns, to);
  } else {
    blend(from.transposed(), columns, rows, to.transposed());
  }
}

}  // namespace vispipe
