#include "warp.h"

#include <stdexcept>
#include <type_traits>

namespace vispipe {
namespace {

constexpr i32 RUN = 64;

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

// Makes a run of one row. Each step is a loop of its own, so that compilers vectorise two of them.
template <class Method>
void make_run(const Warp warp, const WarpSource from, const Image to, i32 y, i32 left, i32 count) {
  constexpr i32 TAPS = Method::TAPS;
  const i32 lengths[] = {i32(from.width), i32(from.height)};
  i32 firsts[2][RUN];
  typename Method::Number fractions[2][RUN];
  u32 squares[TAPS][TAPS][RUN], colours[RUN];

  for (i32 axis = 0; axis < 2; axis++) {
    const auto pixel = [&](i32 k) { return WarpPixel{left + k, y, i32(to.height), i32(to.width)}; };
    if constexpr (std::is_same_v<Method, PillowStepsWarp>) {
      f64 place = Method::place(warp, axis, pixel(0));
      for (i32 k = 0; k < count; k++) fractions[axis][k] = place, place += warp.matrix[axis][0];
      for (i32 k = 0; k < count; k++) {
        firsts[axis][k] = Method::spot(warp, fractions[axis][k], lengths[axis]).first;
      }
    } else {
      for (i32 k = 0; k < count; k++) {
        const auto spot = Method::locate(warp, axis, lengths[axis], pixel(k));
        firsts[axis][k] = spot.first, fractions[axis][k] = spot.fraction;
      }
    }
  }

  // A pixel that lies between two others can be read as a word, with a byte to spare.
  const bool has_words = from.channel_step == 1 && from.column_step != 0;
  const u32 rows = u32(most(lengths[1] - TAPS + 1, 0));
  const u32 columns = has_words ? u32(most(lengths[0] - TAPS - 1, 0)) : 0;
  for (i32 k = 0; k < count; k++) {
    const i32 top = firsts[1][k], first = firsts[0][k];
    if (u32(top) < rows && u32(first - 1) < columns) {
      const u8* corner = from.pixels + (top * from.row_step + first * from.column_step);
      for (i32 i = 0; i < TAPS; i++) {
        for (i32 j = 0; j < TAPS; j++) {
          squares[i][j][k] = load<u32>(corner + (i * from.row_step + j * from.column_step));
        }
      }
    } else {
      gather<Method>(warp, from, top, first, [&](i32 i, i32 j, u32 c) { squares[i][j][k] = c; });
    }
  }

  for (i32 k = 0; k < count; k++) {
    const auto colour = [&](i32 i, i32 j) { return squares[i][j][k]; };
    colours[k] = blend_colours<Method>(colour, fractions[0][k], fractions[1][k]);
  }

  // In dense RGB, the next pixel overwrites a word's spare byte.
  const i32 words = to.column_step == 3 && to.channel_step == 1 ? count - 1 : 0;
  for (i32 k = 0; k < words; k++) std::memcpy(to.at(y, left) + 3 * k, &colours[k], 4);
  for (i32 k = words; k < count; k++) store(to, y, left + k, colours[k]);
}

void run(const Warp& warp, const WarpSource& from, const Image& to) {
  with_method(warp, [&](auto method) {
    for (i32 y = 0; y < to.height; y++) {
      for (i32 left = 0; left < to.width; left += RUN) {
        make_run<decltype(method)>(warp, from, to, y, left, least(RUN, i32(to.width) - left));
      }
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
    for (i32 x = 0; x < width; x++) store(target, y, x, warp_pixel(record, from, {x, y, height, width}));
  }
}

}  // namespace vispipe
