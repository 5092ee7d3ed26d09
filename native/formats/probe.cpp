#include "formats/probe.h"

#include "codecs/codecs.h"

namespace vispipe {

Row probe_file(Bytes file, Metadata counted, png::Background background, Details& details) {
  Row row{};
  row.address = reinterpret_cast<i64>(file.data.data()), row.length = file.size();
  if (file.starts_with("\xFF\xD8")) {
    row.kind = jpeg::probe(file, counted, row, details.emplace<jpeg::Script>());
  } else if (webp::describe(file, counted, row, details.emplace<webp::KeyFrame>())) {
    row.kind = LOSSY_WEBP;
  } else {
    const png::File& png = details.emplace<png::File>(file, background);
    row.kind = png.describe(counted, row) ? PNG : OTHER_FILE;
    if (row.kind == OTHER_FILE) codecs::describe(file, counted, row);
  }
  return row;
}

Row probe_pixels(const Image& pixels) {
  Row row{};
  row.kind = HOST_PIXELS, row.height = pixels.height, row.width = pixels.width, row.length = 1;
  row.row_stride = pixels.row_step, row.column_stride = pixels.column_step;
  row.channel_stride = pixels.channel_step;
  for (const i64 reach : {(row.height - 1) * row.row_stride, (row.width - 1) * row.column_stride,
                          2 * row.channel_stride}) {
    row.length += std::abs(reach), row.corner += most<i64>(-reach, 0);
  }
  row.address = reinterpret_cast<i64>(pixels.data) - row.corner;
  return row;
}

}  // namespace vispipe
