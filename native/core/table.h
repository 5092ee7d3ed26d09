// The batch table, as vispipe/base/table.py holds it, and the views that its rows point to.
#pragma once

#include "core/view.h"

namespace vispipe {

inline i64 blocks_for(i64 count, i64 each) { return (count + each - 1) / each; }
inline i64 aligned(i64 size, i64 alignment = 16) { return (size + alignment - 1) & -alignment; }

// What an input is.
#define VISPIPE_KINDS(X)                                                    \
  X(OTHER) X(DEVICE_PIXELS) X(HOST_PIXELS) X(OTHER_FILE) X(PNG)             \
  X(SEQUENTIAL_JPEG) X(PROGRESSIVE_JPEG) X(LOSSLESS_JPEG)                   \
  X(UNUSUAL_JPEG) X(CMYK_JPEG) X(DEEP_JPEG) X(SHORT_JPEG) X(LONG_JPEG)      \
  X(ARITHMETIC_JPEG) X(SEVERAL_SCANS_JPEG) X(INCOMPLETE_JPEG) X(PLANES)      \
  X(LOSSY_WEBP)

#define VISPIPE_COLUMNS(X)                                                                     \
  X(kind) X(height) X(width) /* of the upright image */                                        \
  X(corner) X(row_stride) X(column_stride) X(channel_stride) /* of pixels, from `address` */   \
  X(address) X(length) /* of the host's memory that holds the file or the pixels */            \
  X(turn) X(details) /* a file's orientation, and what else its decoder needs of the probe */  \
  X(cpu_time) X(gpu_time) /* predicted nanoseconds of its decoding that cannot be shared */    \
  X(resized_height) X(resized_width) /* of the first resized image */                          \
  X(resized_count) X(pieces) /* its resized images, and its rows of the batch */               \
  X(views) X(view_count) /* the address of its ViewRecords */                                  \
  X(sample_type) X(bands) /* the pixel format of kept samples; all else is u8 with 3 bands */  \
  X(picks) X(resized_type) /* the address of those bands' numbers, and the type once resized */

#define VISPIPE_ENUMERATOR(name) name,
#define VISPIPE_FIELD(name) i64 name;
enum Kind { VISPIPE_KINDS(VISPIPE_ENUMERATOR) };
struct Row { VISPIPE_COLUMNS(VISPIPE_FIELD) };

// Where an image's first pixel is, and the bytes to the next row, column and channel.
struct Place {
  i64 address, strides[3];
};

// vispipe/geometry/records.py writes these two, in this order of fields.
struct AxisRecord {
  i64 origin, length, resized, first, kept, offset, extent, filter, short_weights;

  Axis axis() const {
    Axis narrowed{i32(origin), i32(length), i32(resized), i32(first), i32(kept), i32(offset)};
    narrowed.short_weights = short_weights != 0;
    narrowed.set_filter(Filter(filter));
    return narrowed;
  }
};

// One resampling. It reads what the record before it makes, unless that one ends a resized image.
struct ViewRecord {
  AxisRecord rows, columns;
  i64 rows_first, fill[3], grey, channels;
  i64 turn;   // the axes above are those of the input after this: see formats/orientation.h
  i64 warp;   // the address of a Warp of the whole input, which replaces the axes' filters
  i64 depth;  // how many records follow before its resized image is done

  View view() const {
    return {rows.axis(), columns.axis(), rows_first != 0, {u8(fill[0]), u8(fill[1]), u8(fill[2])},
            Grey(grey), Channels(channels)};
  }
  bool has_border() const { return rows.extent != rows.kept || columns.extent != columns.kept; }
  bool is_empty() const { return rows.kept <= 0 || columns.kept <= 0; }
  bool is_crop() const {
    return rows.filter == COPY && columns.filter == COPY && !has_border() && !warp && !grey;
  }
};

// The records of one row, for a range-based loop.
struct Views {
  const ViewRecord *first, *last;

  Views(i64 address, i64 count)
      : first(reinterpret_cast<const ViewRecord*>(address)), last(first + count) {}
  explicit Views(const Row& row) : Views(row.views, row.view_count) {}
  const ViewRecord* begin() const { return first; }
  const ViewRecord* end() const { return last; }
};

}  // namespace vispipe
