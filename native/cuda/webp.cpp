// Turns a batch's WebP headers into the records of kernels/webp/.
#include <numeric>

#include "cuda/gpu.h"
#include "formats/webp.h"

namespace vispipe::gpu {
namespace {

#include "webp/records.cuh"

const webp::KeyFrame& frame_of(const Row& row) {
  return *reinterpret_cast<const webp::KeyFrame*>(row.details);
}

// A file's parts of the scratch memory. Its header comes first.
struct Offsets {
  i64 row_starts, words, macroblocks, tiles, end;

  explicit Offsets(const webp::KeyFrame& frame) {
    static_assert(sizeof(Macroblock) >= 16 * 16 * 3, "the RGB takes the macroblocks' place");
    row_starts = sizeof(Header);
    words = row_starts + (frame.rows() + MAX_PARTITIONS) * sizeof(Stream);
    macroblocks = words + aligned(frame.body.size()) + SLACK_BYTES;
    tiles = macroblocks + frame.rows() * frame.columns() * sizeof(Macroblock);
    end = tiles + frame.rows() * frame.columns() * sizeof(Tile);
  }
};

Picture picture_of(const Row& row, i64 upload, i64 scratch) {
  const webp::KeyFrame& frame = frame_of(row);
  const Offsets at(frame);
  Picture picture{};
  picture.frame = upload + reinterpret_cast<i64>(frame.body.data.data()) - row.address;
  picture.frame_bytes = u32(frame.body.size());
  picture.modes_start = u32(webp::KeyFrame::TAG_BYTES);
  picture.modes_end = u32(frame.modes_end);
  picture.height = i32(frame.height), picture.width = i32(frame.width);
  picture.rows = i32(frame.rows()), picture.columns = i32(frame.columns());
  picture.pitch = u32(3 * aligned(frame.width, COLOUR_PIXELS));
  picture.header = scratch;
  picture.row_starts = scratch + at.row_starts;
  picture.words = scratch + at.words;
  picture.macroblocks = scratch + at.macroblocks;
  picture.tiles = scratch + at.tiles;
  return picture;
}

// A block of `webp_streams` holds its multiprocessor until its last file is read, so it gets
// files that take about as long.
std::vector<i64> slowest_first(const Rows& rows) {
  std::vector<i64> order(rows.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(),
            [&](i64 a, i64 b) { return rows[a]->gpu_time > rows[b]->gpu_time; });
  return order;
}

Packed pack(const Rows& rows, const i64* uploads, i64 scratch, Place* places,
            const Reserve& reserve) {
  const i64 count = rows.size(), report = count * sizeof(Picture);
  const auto [on_host, on_device] = reserve(report + 4 * count);
  Picture* next = reinterpret_cast<Picture*>(on_host);
  i64 blocks = 0;
  for (const i64 i : slowest_first(rows)) {
    Picture picture = picture_of(*rows[i], uploads[i], scratch);
    picture.index = u32(i);
    picture.first_colour = blocks;
    *next++ = picture;
    places[i] = Turn(*rows[i]).upright(Place{i64(picture.macroblocks), {picture.pitch, 3, 1}});
    blocks += blocks_for(i64(picture.height) * picture.pitch, 3 * COLOUR_PIXELS * THREADS);
    scratch += Offsets(frame_of(*rows[i])).end;
  }
  Decoding args{};
  args.pictures = on_device, args.report = on_host + report, args.count = i32(count);
  return {bytes_of(args), {count, count, blocks_for(count, BLOCK_FILES), count, count, blocks},
          scratch, on_host + report};
}

}  // namespace

const Decoder WEBP_DECODER{{{"webp_words", THREADS},
                            {"webp_header", THREADS},
                            {"webp_streams", STREAM_THREADS},
                            {"webp_predict", THREADS},
                            {"webp_filter", THREADS},
                            {"webp_colour", THREADS}},
                           {"", "damaged"},
                           [](const Row& row) { return Offsets(frame_of(row)).end; },
                           pack};

}  // namespace vispipe::gpu
