#include "cpu/taps.h"

namespace vispipe {
namespace {

constexpr i64 RUN_WEIGHTS = 1 << 16;

// torchvision sets the precision from the whole axis, whatever is cropped later.
i32 precision(const Axis& axis) {
  if (!axis.short_weights) return BITS;
  if (axis.resized > axis.length) return ENLARGING_BITS;
  i32 bits = BITS;
  for (i32 output = 0; output < axis.resized; output++) {
    bits = Window(axis, output).short_bits(bits);
  }
  return bits;
}

// Sums a block of bytes in loops that compilers vectorise. Sums wrap, as the vector code's do.
constexpr i64 BLOCK = 192;

template <bool IS_SPLIT>
void blend_block(const u8* from, i64 step, const Taps& taps, i64 output, u8* to, i64 bytes) {
  const i32 bits = taps.bits;
  u32 sums[BLOCK];
  std::fill_n(sums, bytes, 1u << (bits - 1));
  for (i64 tap = 0; tap < taps.spans[output].count; tap++) {
    const i64 place = output * taps.pitch + tap;
    const i32 weight = taps.low[place] + (IS_SPLIT ? taps.high[place] * (1 << Taps::SPLIT) : 0);
    const u8* row = from + tap * step;
    for (i64 i = 0; i < bytes; i++) sums[i] += u32(weight) * row[i];
  }
  for (i64 i = 0; i < bytes; i++) to[i] = u8(least(most(i32(sums[i]) >> bits, 0), 255));
}

}  // namespace

Taps::Taps(const Axis& axis, i32 top)
    : axis(axis),
      top(top),
      is_split(!axis.short_weights),
      bits(precision(axis)),
      pitch((least<i64>(i64(2 * axis.support) + 2, axis.length) + 3) / 4 * 4) {}

void Taps::compute(i64 first, i64 limit) {
  const i64 count = std::min({limit, axis.kept - first, RUN_WEIGHTS / pitch + 1});
  spans.resize(count);
  low.assign(count * pitch, 0);
  high.assign(is_split ? count * pitch : 0, 0);
  longest = 0;
  for (i64 i = 0; i < count; i++) {
    const Window window(axis, i32(axis.first + first + i));
    if (i == 0) begin = window.start - top;
    end = window.stop - top;
    spans[i] = {window.start - top - begin, window.stop - window.start};
    longest = most(longest, spans[i].count);
    for (i32 source = window.start; source < window.stop; source++) {
      const i32 weight = window.fixed(source, bits);
      const i64 place = i * pitch + source - window.start;
      low[place] = i16(is_split ? weight & ((1 << SPLIT) - 1) : weight);
      if (is_split) high[place] = i16(weight >> SPLIT);
    }
  }
}

void blend_rows(const Image& source, const Taps& taps, const Image& target) {
  const auto block = taps.is_split ? blend_block<true> : blend_block<false>;
  const i64 bytes = source.row_bytes();
  for (i64 row = 0; row < target.height; row++) {
    const u8* from = source.row_begin(taps.spans[row].start);
    u8* to = target.row_begin(row);
    for (i64 done = 0; done < bytes; done += BLOCK) {
      block(from + done, source.row_step, taps, row, to + done, least(BLOCK, bytes - done));
    }
  }
}

}  // namespace vispipe
