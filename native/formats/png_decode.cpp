// Unfilters and expands a PNG on the CPU.
#include <vector>

#include "formats/png.h"

namespace vispipe::png {
namespace {

// With both numbers known, the compiler keeps a pixel in registers and drops the other filters.
template <u32 CHANNELS, u32 FILTER> void unfilter(u8* row, const u8* above, i64 bytes) {
  i32 left[CHANNELS] = {}, corner[CHANNELS] = {};
  for (i64 at = 0; at < bytes; at += CHANNELS) {
    for (u32 c = 0; c < CHANNELS; c++) {
      const i32 up = above[at + c];
      left[c] = (row[at + c] + predicted(FILTER, left[c], up, corner[c])) & 255;
      corner[c] = up, row[at + c] = u8(left[c]);
    }
  }
}

using Unfilter = void (*)(u8*, const u8*, i64);
template <u32 C>
constexpr Unfilter FILTERS[] = {nullptr, unfilter<C, SUB>, unfilter<1, UP>, unfilter<C, AVERAGE>,
                                unfilter<C, PAETH>};
constexpr const Unfilter* BY_CHANNELS[] = {FILTERS<1>, FILTERS<2>, FILTERS<3>, FILTERS<4>};

}  // namespace

Image decode(const File& file, std::unique_ptr<u8[]>& memory) {
  const Layout layout = file.layout;
  const i64 height = layout.height, width = layout.width, stride = layout.row_bytes + 1;
  if (!file.is_common) return {};
  u32 palette[PALETTE_BYTES / 4];
  memory.reset(new u8[file.inflated_bytes()]);
  if (!file.inflate(memory.get())) return {};
  if (layout.is_indexed) file.make_palette(palette);
  const Image stored{memory.get() + 1, height, width, stride, layout.channels, layout.channels > 2};
  const std::vector<u8> zeros(stride);
  for (i64 y = 0; y < height; y++) {
    u8* row = stored.at(y, 0);
    if (const Unfilter undo = BY_CHANNELS[layout.channels - 1][row[-1]]) {
      undo(row, y ? row - stride : zeros.data(), layout.row_bytes);
    }
  }
  if (!needs_expanding(layout)) return stored;

  std::unique_ptr<u8[]> colours(new u8[4 * height * width]);
  for (i64 y = 0; y < height; y++) {
    u8* to = colours.get() + 4 * y * width;
    for (u32 x = 0; x < width; x++) {
      const u32 colour = expanded(layout, palette, stored.at(y, 0), x);
      for (i32 c = 0; c < 4; c++) *to++ = u8(colour >> 8 * c);
    }
  }
  memory = std::move(colours);
  return {memory.get(), height, width, 4 * width, 4, 1};
}

}  // namespace vispipe::png
