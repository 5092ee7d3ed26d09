#include "cpu/look_up.h"

#include <stdexcept>

namespace vispipe {
namespace {

template <class T> void look_up_line(const Image pixels, const u8* tables, const Image target) {
  // Stores are the limit, so a plane's neighbouring elements are stored together.
  constexpr i64 SIZE = sizeof(T), GROUP = 16 / SIZE;
  const i64 grouped = target.column_step == SIZE ? pixels.width / GROUP * GROUP : 0;
  const i64 channels = target.channel_step ? 3 : 1;
  for (i64 c = 0; c < channels; c++) {
    const u8 *table = tables + 256 * SIZE * c, *from = pixels.data + c * pixels.channel_step;
    u8* to = target.data + c * target.channel_step;
    const auto entry = [&](i64 x) { return load<T>(table + SIZE * from[x * pixels.column_step]); };
    for (i64 x = 0; x < grouped; x += GROUP) {
      T values[GROUP];
      for (i64 i = 0; i < GROUP; i++) values[i] = entry(x + i);
      std::memcpy(to + SIZE * x, values, sizeof values);
    }
    for (i64 x = grouped; x < pixels.width; x++) {
      const T value = entry(x);
      std::memcpy(to + x * target.column_step, &value, SIZE);
    }
  }
}

template <class T> void look_up_as(const Image& pixels, const u8* tables, const Image& target) {
  each_line(pixels, target, [=](Image from, Image to) { look_up_line<T>(from, tables, to); });
}

}  // namespace

void look_up(const Image& pixels, const u8* tables, i64 size, const Image& target) {
  switch (size) {
    case 1: return look_up_as<u8>(pixels, tables, target);
    case 2: return look_up_as<i16>(pixels, tables, target);
    case 4: return look_up_as<i32>(pixels, tables, target);
    case 8: return look_up_as<i64>(pixels, tables, target);
    default: throw std::invalid_argument("elements must have 1, 2, 4 or 8 bytes");
  }
}

}  // namespace vispipe
