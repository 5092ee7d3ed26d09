// Turns a batch's PNG headers into the records of kernels/png/.
#include "cuda/gpu.h"
#include "formats/orientation.h"
#include "formats/png.h"

namespace vispipe::gpu {
namespace {

using namespace png;

const File& file_of(const Row& row) { return *reinterpret_cast<const File*>(row.details); }

i64 pitch_of(const Layout& layout) {
  const i64 step = step_bytes(layout.channels);
  return blocks_for(layout.row_bytes, step) * step;
}

i64 sample_bytes(const Layout& layout) { return aligned(pitch_of(layout) * layout.height); }

i64 pixels_to_expand(const Layout& layout) {
  return needs_expanding(layout) ? i64(layout.height) * layout.width : 0;
}

// A file's parts of the scratch memory. The rows take the first half of their tokens' place, and
// the samples then start in the second.
struct Offsets {
  i64 rows, samples, rgb, end;

  explicit Offsets(const File& file) : rows(aligned(file.stream_bytes)) {
    const i64 size = blocks_for(file.inflated_bytes(), TILE_BYTES) * TILE_BYTES;
    samples = rows + size + SLACK_BYTES;
    rgb = most(rows + 2 * size, samples + sample_bytes(file.layout));
    end = rgb + aligned(4 * pixels_to_expand(file.layout));
  }
};

Packed pack(const Rows& rows, const i64* uploads, i64 scratch, Place* places,
            const Reserve& reserve) {
  const i64 count = rows.size();
  i64 pieces = 0, palettes = 0, blocks = 0;
  for (const Row* row : rows) {
    pieces += file_of(*row).pieces, palettes += file_of(*row).layout.is_indexed;
  }
  const i64 first_piece = count * sizeof(Picture), report = first_piece + pieces * sizeof(Piece);
  i64 palette = report + 4 * count;
  const auto [on_host, on_device] = reserve(palette + palettes * PALETTE_BYTES);
  Piece* piece = reinterpret_cast<Piece*>(on_host + first_piece);
  for (i64 i = 0; i < count; i++) {
    const File& file = file_of(*rows[i]);
    const Layout& layout = file.layout;
    const Offsets at(file);
    Picture picture{};
    picture.first_expand = blocks, picture.layout = layout, picture.pitch = u32(pitch_of(layout));
    picture.stream = scratch, picture.stream_bytes = file.stream_bytes;
    picture.rows = scratch + at.rows, picture.size = file.inflated_bytes();
    picture.samples = scratch + at.samples, picture.rgb = scratch + at.rgb;
    picture.palette = on_device + palette;
    reinterpret_cast<Picture*>(on_host)[i] = picture;
    if (layout.is_indexed) {
      file.make_palette(reinterpret_cast<u32*>(on_host + palette));
      palette += PALETTE_BYTES;
    }
    file.each_chunk([&](std::string_view body, i64 place) {
      const u64 from = uploads[i] + reinterpret_cast<i64>(body.data()) - rows[i]->address;
      for (u64 done = 0; done < body.size(); done += PIECE_BYTES) {
        const u64 bytes = least<u64>(body.size() - done, PIECE_BYTES);
        *piece++ = {from + done, scratch + place + done, bytes};
      }
    });
    const Place plain{scratch + at.samples, {picture.pitch, layout.channels, layout.channels > 2}};
    const Place coloured{scratch + at.rgb, {4 * i64(layout.width), 4, 1}};
    places[i] = Turn(*rows[i]).upright(needs_expanding(layout) ? coloured : plain);
    blocks += blocks_for(pixels_to_expand(layout), THREADS * EXPAND_PIXELS);
    scratch += at.end;
  }
  Decoding args{};
  args.pictures = on_device, args.pieces = on_device + first_piece;
  args.report = on_host + report, args.count = i32(count);
  return {bytes_of(args), {pieces, count, count, count, blocks}, scratch, on_host + report};
}

}  // namespace

const Decoder PNG_DECODER{{{"png_join", THREADS},
                           {"png_tokens", THREADS},
                           {"png_copy", THREADS},
                           {"png_unfilter", THREADS},
                           {"png_expand", THREADS}},
                          {"", "damaged", "PNG"},
                          [](const Row& row) { return Offsets(file_of(row)).end; },
                          pack};

}  // namespace vispipe::gpu
