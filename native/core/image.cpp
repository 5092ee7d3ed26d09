#include "core/image.h"

namespace vispipe {

Image Canvas::make(i64 height, i64 width, const Image* model, i64 slack) {
  Image image = model && model->is_dense() ? *model : Image{nullptr, 0, 0, 0, 3, 1};
  image.height = height;
  image.width = width;
  // The four more keep even a one-pixel row from looking turned.
  image.row_step = image.row_bytes() + slack + 4;
  const i64 bytes = slack + height * image.row_step;
  if (bytes > capacity_) {
    memory_.reset(new u8[bytes]);
    capacity_ = bytes;
  }
  image.data = memory_.get() + slack - image.lowest(width);
  return image;
}

void copy(const Image& source, const Image& target) {
  each_line(source, target, [](const Image from, const Image to) {
    if (to.is_dense() && from.column_step == to.column_step &&
        from.channel_step == to.channel_step) {
      std::memcpy(to.row_begin(0), from.row_begin(0), from.row_bytes());
    } else if (from.channel_step == 1 && to.channel_step == 1) {
      for (i64 x = 0; x < from.width; x++) std::memcpy(to.at(0, x), from.at(0, x), 3);
    } else {
      for (i64 x = 0; x < from.width; x++) {
        const u8* pixel = from.at(0, x);
        for (i64 c = 0; c < 3; c++) to.at(0, x)[c * to.channel_step] = pixel[c * from.channel_step];
      }
    }
  });
}

}  // namespace vispipe
