// Turns a batch's PNG headers into the records of kernels/png/.
#include "cuda/gpu.h"
#include "formats/orientation.h"
#include "formats/png.h"

namespace vispipe::gpu {
namespace {

using namespace png;

const File& file_of(const Row& row) { return *reinterpret_cast<const File*>(row.details); }

// How a file's work is cut up, and its parts of the scratch memory. The samples take the place of
// the stream and its segments, and the expanded colours take that of the cells.
struct Parts {
  i64 segments, span_cells = MIN_SPAN_CELLS, pitch, sample_bytes, pixels_to_expand;
  i64 segments_at, cells_at, end;

  explicit Parts(const File& file) {
    const Layout& layout = file.layout;
    segments = blocks_for(file.stream_bytes, 4 * SEGMENT_WORDS);
    while (span_cells * MAX_SPANS < file.inflated_bytes()) span_cells *= 2;
    pitch = (1 + blocks_for(layout.row_bytes, STEP_BYTES)) * STEP_BYTES;
    sample_bytes = pitch * layout.height;
    pixels_to_expand = needs_expanding(layout) ? i64(layout.height) * layout.width : 0;
    segments_at = aligned(file.stream_bytes);
    cells_at = aligned(most<i64>(segments_at + segments * sizeof(Segment), sample_bytes));
    const i64 cells = blocks_for(file.inflated_bytes(), TILE_CELLS) * TILE_CELLS;
    end = cells_at + aligned(most(2 * cells, 4 * pixels_to_expand));
  }
};

Packed pack(const Rows& rows, const i64* uploads, i64 scratch, Place* places,
            const Reserve& reserve) {
  const i64 count = rows.size();
  i64 pieces = 0, palettes = 0;
  for (const Row* row : rows) {
    pieces += file_of(*row).pieces, palettes += file_of(*row).layout.is_indexed;
  }
  const i64 first_piece = count * sizeof(Picture), report = first_piece + pieces * sizeof(Piece);
  const i64 tickets = report + 4 * count;
  i64 palette = tickets + 4;
  const auto [on_host, on_device] = reserve(palette + palettes * PALETTE_BYTES);
  Piece* piece = reinterpret_cast<Piece*>(on_host + first_piece);
  *reinterpret_cast<u32*>(on_host + tickets) = 0;
  i64 segments = 0, spans = 0, resolves = 0, bands = 0, expands = 0;  // blocks in the grids
  for (i64 i = 0; i < count; i++) {
    const File& file = file_of(*rows[i]);
    const Layout& layout = file.layout;
    const Parts parts(file);
    Picture picture{};
    picture.first_segment = segments, segments += parts.segments;
    picture.first_span = spans, spans += blocks_for(file.inflated_bytes(), parts.span_cells);
    picture.first_resolve = resolves;
    resolves += blocks_for(parts.sample_bytes, 4 * THREADS * RESOLVE_WORDS);
    picture.first_band = bands, bands += blocks_for(layout.height, BAND_ROWS);
    picture.first_expand = expands;
    expands += blocks_for(parts.pixels_to_expand, THREADS * EXPAND_PIXELS);
    picture.layout = layout, picture.pitch = u32(parts.pitch);
    picture.size = u32(file.inflated_bytes()), picture.span_cells = u32(parts.span_cells);
    picture.stream = picture.samples = scratch, picture.stream_bytes = file.stream_bytes;
    picture.segments = scratch + parts.segments_at;
    picture.cells = picture.rgb = scratch + parts.cells_at;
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
    const Place plain{scratch + STEP_BYTES, {parts.pitch, layout.channels, layout.channels > 2}};
    const Place coloured{scratch + parts.cells_at, {4 * i64(layout.width), 4, 1}};
    places[i] = Turn(*rows[i]).upright(needs_expanding(layout) ? coloured : plain);
    scratch += parts.end;
  }
  Decoding args{};
  args.pictures = on_device, args.pieces = on_device + first_piece;
  args.report = on_host + report, args.tickets = on_device + tickets, args.count = i32(count);
  const i64 reports = blocks_for(count, THREADS);
  const std::vector<i64> blocks{pieces, segments, segments, count,   spans,  segments,
                                spans,  resolves, bands,    expands, reports};
  return {bytes_of(args), blocks, scratch, on_host + report};
}

}  // namespace

const Decoder PNG_DECODER{{{"png_join", THREADS},
                           {"png_search", THREADS},
                           {"png_count", THREADS},
                           {"png_link", THREADS},
                           {"png_clear", THREADS},
                           {"png_tokens", THREADS},
                           {"png_copy", THREADS},
                           {"png_resolve", THREADS},
                           {"png_unfilter", BAND_ROWS},
                           {"png_expand", THREADS},
                           {"png_report", THREADS}},
                          {"", "damaged", "PNG"},
                          [](const Row& row) { return Parts(file_of(row)).end; },
                          pack};

}  // namespace vispipe::gpu
