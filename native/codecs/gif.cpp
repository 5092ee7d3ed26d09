// The first frame of a GIF, if it has a palette and covers the whole screen.
#include <string>

#include "codecs/codecs.h"
#include "codecs/lzw.h"

namespace vispipe::codecs {
namespace {

constexpr i64 HAS_PALETTE = 0x80, IS_INTERLACED = 0x40;  // flags
constexpr i64 GRAPHIC_CONTROL = 0xF9, APPLICATION = 0xFF;  // kinds of extension

struct Frame {
  i64 height, width;
  Bytes palette;
  i64 transparent = SILENT;  // an index
  bool is_interlaced;
  i64 literal_bits;
  i64 blocks_at;
};

// Gives the palette that these flags announce, or as much of it as there is.
Bytes palette_at(Bytes file, i64 at, i64 flags) {
  return file.part(at, flags & HAS_PALETTE ? 6 << (flags & 7) : 0);
}

bool is_grey_ramp(Bytes palette) {
  for (i64 at = 0; at < palette.size(); at++) {
    if (palette.number(at) != at / 3) return false;
  }
  return true;
}

// Calls visit(bytes) for each block of a series. Gives the series' end, or SILENT if it is cut.
template <class Visit> i64 each_block(Bytes file, i64 at, Visit visit) {
  for (i64 length; (length = file.number(at)) != SILENT; at += 1 + length) {
    if (!length) return at + 1;
    visit(file.part(at + 1, length).data);
  }
  return SILENT;
}

// Gives the end of the extension that starts at `at`, or SILENT if it is odd.
i64 read_extension(Bytes file, i64 at, Frame& frame) {
  const i64 kind = file.number(at + 1), length = file.number(at + 2);
  if (length <= 0) return SILENT;
  // Pillow would pass over the end of a loop's extension that lacks its second block.
  const bool is_loop = kind == APPLICATION && file.part(at + 3, length).starts_with("NETSCAPE2.0");
  if (is_loop && file.number(at + 3 + length) <= 0) return SILENT;
  if (kind == GRAPHIC_CONTROL) {
    if (length != 4) return SILENT;
    if (file.number(at + 3) & 1) frame.transparent = file.number(at + 6);
  }
  return each_block(file, at + 2, [](std::string_view) {});
}

std::optional<Frame> first_frame(Bytes file) {
  if (!file.has(0, 13)) return {};
  file.is_little = true;
  Frame frame{};
  frame.width = file.number(6, 2), frame.height = file.number(8, 2);
  frame.palette = palette_at(file, 13, file.number(10));
  i64 at = 13 + frame.palette.size();
  while (file.number(at) == '!') {
    at = read_extension(file, at, frame);
    if (at == SILENT) return {};
  }
  if (file.number(at) != ',' || !file.has(at, 10)) return {};
  const bool covers_screen = file.number(at + 1, 4) == 0 && file.number(at + 5, 2) == frame.width &&
                             file.number(at + 7, 2) == frame.height;
  if (!covers_screen || !frame.height || !frame.width) return {};
  const i64 flags = file.number(at + 9);
  const Bytes own_palette = palette_at(file, at + 10, flags);
  if (own_palette.size()) {
    if (is_grey_ramp(own_palette)) return {};  // Pillow mixes that up with the screen's palette
    frame.palette = own_palette;
  }
  at += 10 + own_palette.size();
  frame.is_interlaced = flags & IS_INTERLACED;
  frame.literal_bits = file.number(at), frame.blocks_at = at + 1;
  if (!frame.palette.size() || frame.literal_bits < 2 || frame.literal_bits > 8) return {};
  return frame;
}

bool is_gif(Bytes file) { return file.starts_with("GIF87a") || file.starts_with("GIF89a"); }

std::optional<Header> read_gif_header(Bytes file, Metadata) {
  const auto frame = first_frame(file);
  if (!frame) return {};
  return Header{frame->height, frame->width, 1, 4 * frame->height * frame->width};
}

// Writes the colours of `indices`, whose rows are in the file's order.
void paint(const Frame& frame, const u8* indices, const Pixels& pixels) {
  u8 colours[256][4];
  for (i64 index = 0; index < frame.palette.size() / 3; index++) {
    std::memcpy(colours[index], frame.palette.data.data() + 3 * index, 3);
    colours[index][3] = index == frame.transparent ? 0 : 255;
  }
  const i64 width = frame.width, channels = pixels.channels;
  const auto paint_rows = [&](i64 first, i64 step) {
    for (i64 y = first; y < frame.height; y += step, indices += width) {
      const u8* const from = indices;
      u8* const to = pixels.row(y);
      // A word spills into the next pixel, which for a row's last may be painted already.
      for (i64 x = 0; x < width - 1; x++) std::memcpy(to + x * channels, colours[from[x]], 4);
      std::memcpy(to + (width - 1) * channels, colours[from[width - 1]], channels);
    }
  };
  if (!frame.is_interlaced) return paint_rows(0, 1);
  paint_rows(0, 8);
  for (i64 step = 8; step > 1; step /= 2) paint_rows(step / 2, step);
}

std::optional<Pixels> decode_gif(Bytes file, i64) {
  const auto frame = first_frame(file);
  if (!frame) return {};
  std::string stream;
  const auto join = [&](std::string_view block) { stream += block; };
  if (each_block(file, frame->blocks_at, join) == SILENT) return {};

  const i64 count = frame->height * frame->width;
  const std::unique_ptr<u8[]> indices(new u8[count]);
  if (!lzw::decode_gif({stream}, frame->literal_bits, indices.get(), count)) return {};
  u8 highest = 0;
  for (i64 i = 0; i < count; i++) highest = most(highest, indices[i]);
  if (3 * highest >= frame->palette.size()) return {};  // Pillow's releases differ on its colour

  Pixels pixels{frame->height, frame->width, frame->transparent == SILENT ? 3 : 4};
  paint(*frame, indices.get(), pixels);
  return pixels;
}

}  // namespace

const Codec GIF{is_gif, read_gif_header, decode_gif};

}  // namespace vispipe::codecs
