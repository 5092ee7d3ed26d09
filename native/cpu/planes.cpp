#include "cpu/planes.h"

#include <stdexcept>
#include <type_traits>
#include <vector>

namespace vispipe::planes {
namespace {

// Gives a row of a plane as dense bytes, which are put in `buffer` unless they lie so already.
const u8* row_of(const Plane plane, i32 extra_bits, i64 row, i64 count, u8* buffer) {
  if (!extra_bits && plane.column_step == 1) {
    return reinterpret_cast<const u8*>(plane.address + row * plane.row_step);
  }
  for (i64 i = 0; i < count; i++) buffer[i] = u8(sample(plane, extra_bits, row, i));
  return buffer;
}

// Each step is a loop of its own over a dense row, so that compilers vectorise it.
template <bool IS_OPENCV> void convert(const Frame frame, u8* target) {
  using Term = std::conditional_t<IS_OPENCV, i32, i16>;
  const auto level_of = [](Term luma, Term tint) {
    return IS_OPENCV ? opencv_level(luma, tint) : level(i16(luma), i16(tint));
  };
  const i64 width = frame.width, pairs = (width + 1) / 2;
  const i32 extra = i32(frame.extra_bits);
  std::vector<u8> buffer(2 * pairs);
  std::vector<Term> tints(6 * pairs), luma_row(width);
  Term* const lumas = luma_row.data();
  Term *const red = tints.data(), *const green = red + 2 * pairs, *const blue = green + 2 * pairs;
  for (i64 row = 0; row < frame.height; row++) {
    if (row % frame.chroma_rows == 0) {
      const i64 shared = row / frame.chroma_rows;
      const u8* __restrict u = row_of(frame.u, extra, shared, pairs, buffer.data());
      const u8* __restrict v = row_of(frame.v, extra, shared, pairs, buffer.data() + pairs);
      for (i64 i = 0; i < pairs; i++) {
        const Tint tint =
            IS_OPENCV ? opencv_tint_of(u[i], v[i]) : tint_of(frame.matrix, u[i], v[i]);
        red[2 * i] = red[2 * i + 1] = Term(tint.red);
        green[2 * i] = green[2 * i + 1] = Term(tint.green);
        blue[2 * i] = blue[2 * i + 1] = Term(tint.blue);
      }
    }
    const u8* __restrict y = row_of(frame.y, extra, row, width, buffer.data());
    u8* __restrict to = target + 4 * width * row;
    for (i64 i = 0; i < width; i++) {
      lumas[i] = Term(IS_OPENCV ? opencv_brightness(y[i]) : brightness(frame.matrix, y[i]));
    }
    for (i64 i = 0; i < width; i++) {
      const u16 low = u16(level_of(lumas[i], red[i]) | level_of(lumas[i], green[i]) << 8);
      const u16 high = level_of(lumas[i], blue[i]);
      std::memcpy(to + 4 * i, &low, 2), std::memcpy(to + 4 * i + 2, &high, 2);
    }
  }
}

void convert_any(const Frame& frame, u8* target) {
  frame.is_opencv ? convert<true>(frame, target) : convert<false>(frame, target);
}

#if defined(__x86_64__) && defined(__GNUC__)
__attribute__((target("avx2"), flatten)) void convert_avx2(const Frame& frame, u8* target) {
  convert_any(frame, target);
}
const auto quickest = __builtin_cpu_supports("avx2") ? convert_avx2 : convert_any;
#else
const auto quickest = convert_any;
#endif

}  // namespace

Image to_rgb(const Frame& frame, std::unique_ptr<u8[]>& memory) {
  if (least(frame.height, frame.width) < 1 || most(frame.height, frame.width) >> 30 ||
      frame.extra_bits < 0 || frame.extra_bits > 8 || frame.chroma_rows < 1) {
    throw std::invalid_argument("the record is not a frame's");
  }
  memory.reset(new u8[4 * frame.height * frame.width]);
  quickest(frame, memory.get());
  return {memory.get(), frame.height, frame.width, 4 * frame.width, 4, 1};
}

}  // namespace vispipe::planes
