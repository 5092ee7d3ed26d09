#include "core/crops.h"

#include "formats/orientation.h"

namespace vispipe {
namespace {

AxisRecord window(i64 length, i64 start, i64 extent) {
  const i64 first = most<i64>(start, 0), end = least(start + extent, length);
  return {0, length, length, first, end - first, first - start, extent, COPY, 0};
}

// Gives the record that makes a crop. What lies outside the image is black.
ViewRecord record_of(const Row& image, const Row& crop_row, const Crop& crop) {
  ViewRecord record{};
  record.warp = crop.warp;
  record.rows = window(image.height, crop.top, crop_row.height);
  record.columns = window(image.width, crop.left, crop_row.width);
  for (AxisRecord* axis : {&record.rows, &record.columns}) {
    if (crop.warp) axis->resized = axis->kept = axis->extent;
  }
  if (record.is_empty()) {
    for (AxisRecord* axis : {&record.rows, &record.columns}) {
      axis->first = axis->kept = axis->offset = 0;
    }
  }
  return record;
}

}  // namespace

void add_views(const Row& image, const Row& crop_row, const Crop& crop,
               std::vector<ViewRecord>& views) {
  ViewRecord maker = record_of(image, crop_row, crop);
  bool reads_crop = true;
  for (ViewRecord record : Views(crop_row)) {
    const bool is_whole = record.is_crop() && !record.turn && record.rows.kept == crop_row.height &&
                          record.columns.kept == crop_row.width;
    maker.depth = record.depth + !is_whole;
    if (reads_crop && maker.is_crop()) {  // it is read in place
      const Rectangle box = Turn(record, image.height, image.width).upright(Rectangle{
          crop.top, crop.top + crop_row.height, crop.left, crop.left + crop_row.width});
      record.rows.origin += box.top, record.columns.origin += box.left;
    } else if (reads_crop && is_whole) {
      record = maker;
    } else if (reads_crop) {
      views.push_back(maker);
    }
    views.push_back(record);
    reads_crop = record.depth == 0;
  }
}

}  // namespace vispipe
