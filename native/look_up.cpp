#include "look_up.h"

#include <cstring>
#include <stdexcept>

namespace vispipe {
namespace {

// The images are passed by value, since a store of bytes could otherwise change them.
template <i64 SIZE> void look_up_sized(const Image pixels, const u8* tables, const Image target) {
  for (i64 row = 0; row < pixels.height; row++) {
    for (i64 column = 0; column < pixels.width; column++) {
      const u8* from = pixels.at(row, column);
      u8* to = target.at(row, column);
      for (i64 c = 0; c < 3; c++) {
        const i64 entry = 256 * c + from[c * pixels.channel_step];
        std::memcpy(to + c * target.channel_step, tables + SIZE * entry, SIZE);
      }
    }
  }
}

}  // namespace

void look_up(const Image& pixels, const u8* tables, i64 size, const Image& target) {
  if (pixels.height != target.height || pixels.width != target.width) {
    throw std::invalid_argument("the target must have the pixels' shape");
  }
  switch (size) {
    case 1: return look_up_sized<1>(pixels, tables, target);
    case 2: return look_up_sized<2>(pixels, tables, target);
    case 4: return look_up_sized<4>(pixels, tables, target);
    case 8: return look_up_sized<8>(pixels, tables, target);
    default: throw std::invalid_argument("elements must have 1, 2, 4 or 8 bytes");
  }
}

}  // namespace vispipe
