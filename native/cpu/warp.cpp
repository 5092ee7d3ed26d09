#include "cpu/warp.h"

#include <stdexcept>
#include <type_traits>

namespace vispipe {
namespace {

constexpr i32 STRIP = 256;

WarpSource checked(const Image& source, const Warp& record, const Image& target) {
  for (const i64 side : {source.height, source.width, target.height, target.width}) {
    if (side < 1 || side > WARP_SIDE) throw std::invalid_argument("a side is empty or too long");
  }
  const i64 method = record.method, taps = record.taps;
  const i64 most_taps = method == WARP_PILLOW_STEPS ? 1 : method == WARP_SCIPY ? 2 : 4;
  if (method < 0 || method > WARP_PILLOW_STEPS || taps < 1 || taps == 3 || taps > most_taps ||
      (record.fill[0] | record.fill[1] | record.fill[2]) >> 8) {
    throw std::invalid_argument("the record is not a warp's");
  }
  return {source.data, source.row_step, source.column_step, source.channel_step,
          source.height, source.width};
}

void store(const Image& to, i64 row, i64 column, u32 colour) {
  for (i32 c = 0; c < 3; c++) to.at(row, column)[c * to.channel_step] = u8(colour >> 8 * c);
}

// Makes some columns of an output, a row at a time. Each step of a pixel is a loop of its own, so
// that compilers vectorise all but the reading.
template <class Method> class Strip {
 public:
  void make(Warp warp, WarpSource from, Image to, i32 left, i32 count) {
    // Without a turn or a shear, every row reads the same columns.
    const bool keeps_columns = !warp.is_perspective && warp.matrix[0][1] == 0;
    for (i32 y = 0; y < to.height; y++) {
      const WarpPixel first{left, y, i32(to.height), i32(to.width)};
      for (i32 axis = y && keeps_columns; axis < 2; axis++) {
        const i32 length = i32(axis ? from.height : from.width);
        if (warp.is_perspective) locate<true>(warp, axis, length, first, count);
        else locate<false>(warp, axis, length, first, count);
      }
      read(warp, from, count);
      write(to.part(y, left, 1, count), count);
    }
  }

 private:
  static constexpr i32 TAPS = Method::TAPS;

  template <bool IS_PERSPECTIVE>
  void locate(Warp warp, i32 axis, i32 length, WarpPixel at, i32 count) {
    warp.is_perspective = IS_PERSPECTIVE;  // as a constant, it leaves the loop
    if constexpr (std::is_same_v<Method, PillowStepsWarp>) {
      const f64 step = warp.matrix[axis][0];
      f64 place = Method::place(warp, axis, at), places[STRIP];
      if (step == 0) {
        std::fill_n(firsts_[axis], count, Method::spot(warp, place, length).first);
        return;
      }
      for (i32 k = 0; k < count; k++, place += step) places[k] = place;
      for (i32 k = 0; k < count; k++) {
        firsts_[axis][k] = Method::spot(warp, places[k], length).first;
      }
    } else {
      for (i32 k = 0; k < count; k++, at.x++) {
        const auto spot = Method::locate(warp, axis, length, at);
        firsts_[axis][k] = spot.first;
        if (TAPS > 1) fractions_[axis][k] = spot.fraction;
      }
    }
  }

  void read(const Warp& warp, const WarpSource& from, i32 count) {
    // A pixel that lies between two others can be read as a word, with a byte to spare.
    const bool has_words = from.channel_step == 1 && from.column_step != 0;
    const u32 rows = u32(most<i64>(from.height - TAPS + 1, 0));
    const u32 columns = has_words ? u32(most<i64>(from.width - TAPS - 1, 0)) : 0;
    for (i32 k = 0; k < count; k++) {
      const i32 top = firsts_[1][k], left = firsts_[0][k];
      if (u32(top) >= rows || u32(left - 1) >= columns) {
        gather<Method>(warp, from, top, left, [&](i32 i, i32 j, u32 c) { squares_[i][j][k] = c; });
        continue;
      }
      const u8* corner = from.pixels + (top * from.row_step + left * from.column_step);
      for (i32 i = 0; i < TAPS; i++) {
        for (i32 j = 0; j < TAPS; j++) {
          squares_[i][j][k] = load<u32>(corner + (i * from.row_step + j * from.column_step));
        }
      }
    }
  }

  void write(Image line, i32 count) {
    u32 colours[STRIP];
    for (i32 k = 0; k < count; k++) {
      const auto colour = [&](i32 i, i32 j) { return squares_[i][j][k]; };
      colours[k] = blend_colours<Method>(colour, fractions_[0][k], fractions_[1][k]);
    }
    // In dense RGB, the next pixel overwrites a word's spare byte.
    const i32 words = line.column_step == 3 && line.channel_step == 1 ? count - 1 : 0;
    for (i32 k = 0; k < words; k++) std::memcpy(line.data + 3 * k, &colours[k], 4);
    for (i32 k = words; k < count; k++) store(line, 0, k, colours[k]);
  }

  i32 firsts_[2][STRIP];
  typename Method::Number fractions_[2][STRIP] = {};
  u32 squares_[TAPS][TAPS][STRIP];
};

void run(const Warp& warp, const WarpSource& from, const Image& to) {
  with_method(warp, [&](auto method) {
    Strip<decltype(method)> strip;
    for (i32 left = 0; left < to.width; left += STRIP) {
      strip.make(warp, from, to, left, least(STRIP, i32(to.width) - left));
    }
  });
}

#if defined(__x86_64__) && defined(__GNUC__)
// Without the instruction, each fused step is a call to the C library, with the same result.
__attribute__((target("avx2,fma"), flatten))
void run_fused(const Warp& warp, const WarpSource& from, const Image& to) {
  run(warp, from, to);
}
const auto quickest =
    __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? run_fused : run;
#else
const auto quickest = run;
#endif

}  // namespace

void warp(const Image& source, const Warp& record, const Image& target) {
  quickest(record, checked(source, record, target), target);
}

void warp_plainly(const Image& source, const Warp& record, const Image& target) {
  const WarpSource from = checked(source, record, target);
  const i32 height = i32(target.height), width = i32(target.width);
  for (i32 y = 0; y < height; y++) {
    for (i32 x = 0; x < width; x++) {
      store(target, y, x, warp_pixel(record, from, {x, y, height, width}));
    }
  }
}

}  // namespace vispipe
