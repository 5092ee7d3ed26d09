// Turns a batch's JPEG headers and views into the records of kernels/jpeg.cu.
#include "gpu.h"

namespace vispipe::gpu::jpeg {

constexpr i32 GROUP_THREADS = GROUP_CHUNKS + LEAD_CHUNKS;
constexpr i64 GROUP_BYTES = GROUP_CHUNKS * CHUNK_BITS / 8;
static_assert(REPAIRS == 2);
const Kernels KERNELS = {
    {"jpeg_header", THREADS},       {"jpeg_count", THREADS},       {"jpeg_measure", THREADS},
    {"jpeg_unstuff", THREADS},      {"jpeg_guess", GROUP_THREADS}, {"jpeg_repair", GROUP_THREADS},
    {"jpeg_repair", GROUP_THREADS}, {"jpeg_place", THREADS},       {"jpeg_index", GROUP_THREADS},
    {"jpeg_dc", THREADS},           {"jpeg_idct", IDCT_THREADS},   {"jpeg_colour", THREADS},
    {"jpeg_report", THREADS},
};
const std::vector<std::string> VERDICTS = {
    "", "out-of-range coefficients", "damaged", "does not synchronise", "several scans",
    "unusual header",
};

namespace {

// Along one axis of a component: its samples, and the run of its blocks that is needed.
struct Needed {
  i32 samples, first, count;

  Needed(i64 low, i64 length, i64 factor, i64 side) : samples(i32(blocks_for(side, factor))) {
    const i64 margin = factor == 2;  // doubling blends in the neighbours
    first = i32(most<i64>(low / factor - margin, 0) / 8);
    count = i32(least<i64>((low + length - 1) / factor + margin, samples - 1) / 8 + 1 - first);
  }
};

// One file's frame, and what it needs of the memory and of the kernels' grids.
struct Needs {
  Frame frame{};
  Place pixels{};  // upright, from its scratch memory; the corner may lie outside what is decoded
  i64 scratch = 0, tiles, groups, idct = 0, colour = 0;

  explicit Needs(const Row& row)
      : tiles(row.length / TILE_BYTES + 1), groups(row.length / GROUP_BYTES + 1) {
    // How the stored axes run in the upright image.
    const bool swaps = row.turn > 4;
    const bool flips_y = row.turn == 3 || row.turn == 4 || row.turn == 6 || row.turn == 7;
    const bool flips_x = row.turn == 2 || row.turn == 3 || row.turn == 7 || row.turn == 8;
    const i64 height = swaps ? row.width : row.height, width = swaps ? row.height : row.width;
    resize::Window window = resize::window_of(row);
    if (swaps) window = {window.left, window.right, window.top, window.bottom};
    const i64 top = flips_y ? height - window.bottom : window.top, rows = window.bottom - window.top;
    const i64 left = (flips_x ? width - window.right : window.left) & -8;
    const i64 columns = aligned(flips_x ? width - window.left : window.right, 8) - left;
    frame.top = i32(top), frame.rows = i32(rows), frame.left = i32(left), frame.columns = i32(columns);
    add_components(row.sampling, height, width);

    // Grey is read from its component's plane, as three equal channels.
    const bool is_colour = frame.component_count == 3;
    const i64 plane = is_colour * rows * columns;
    if (is_colour) colour = blocks_for(blocks_for(rows, COLOUR_ROWS) * columns / 8, THREADS);
    pixels.address = (is_colour ? frame.rgb - top * columns : -(top & -8) * columns) - left +
                     flips_y * (height - 1) * columns + flips_x * (width - 1);
    pixels.strides[swaps] = flips_y ? -columns : columns;
    pixels.strides[!swaps] = flips_x ? -1 : 1;
    pixels.strides[2] = plane;

    frame.blocks = i32(row.blocks);
    frame.segment_ends = frame.rgb + 3 * plane;
    frame.positions = frame.segment_ends + 4 * (row.blocks / frame.mcu_blocks);
    frame.dc_values = frame.positions + 4 * row.blocks;
    scratch = aligned(frame.dc_values + 2 * row.blocks);
  }

  // A grey file's other two components have no blocks.
  void add_components(i64 sampling, i64 height, i64 width) {
    i32 most_across = 0, most_down = 0;
    for (Component& own : frame.components) {
      own.across = sampling >> 4 & 15, own.down = sampling & 15, sampling >>= 8;
      most_across = most(most_across, own.across), most_down = most(most_down, own.down);
    }
    for (Component& own : frame.components) {
      own.widening = most_across / most(own.across, 1);
      own.heightening = most_down / most(own.down, 1);
      const Needed x(frame.left, frame.columns, own.widening, width);
      const Needed y(frame.top, frame.rows, own.heightening, height);
      own.width = x.samples, own.left = x.first, own.columns = x.count;
      own.height = y.samples, own.top = y.first, own.rows = y.count;
      own.plane = frame.rgb, own.first_in_mcu = frame.mcu_blocks, own.first_idct = i32(idct);
      const i64 blocks = own.across ? i64(x.count) * y.count : 0;
      frame.rgb += 64 * blocks, idct += blocks_for(blocks, IDCT_THREADS);
      frame.mcu_blocks += own.across * own.down, frame.component_count += own.across > 0;
    }
    frame.mcus_across = i32(blocks_for(width, 8 * most_across));
  }
};

}  // namespace

i64 scratch_bytes(const Row& row) {
  const Needs needs(row);
  return needs.scratch + TABLES_BYTES + aligned(needs.tiles * (TILE_BYTES + TILE_RECORD_BYTES) +
                                                needs.groups * GROUP_CHUNKS * CHUNK_RECORD_BYTES);
}

Packed pack(const Rows& rows, const i64* uploads, i64 scratch, Place* places, const Reserve& reserve) {
  const i64 count = rows.size(), verdicts = count * sizeof(File);
  const auto [on_host, on_device] = reserve(verdicts + 4 * count);
  std::memset(reinterpret_cast<void*>(on_host + verdicts), DECODED, 4 * count);
  i64 tiles = 0, groups = 0, idct = 0, colour = 0, used = 0;
  for (i64 i = 0; i < count; i++) {
    const Needs needs(*rows[i]);
    reinterpret_cast<File*>(on_host)[i] = {
        tiles, groups, idct, colour, used, uploads[i], u32(rows[i]->length), needs.frame};
    places[i] = needs.pixels, places[i].address += scratch + used;
    tiles += needs.tiles, groups += needs.groups, idct += needs.idct, colour += needs.colour;
    used += needs.scratch;
  }
  Decoding args{};
  args.files = on_device, args.verdicts = on_device + verdicts, args.count = i32(count);
  args.report = on_host + verdicts;
  args.scratch = scratch, args.tables = scratch + used;
  args.streams = args.tables + count * TABLES_BYTES;
  args.tiles = args.streams + tiles * TILE_BYTES;
  args.chunks = args.tiles + tiles * TILE_RECORD_BYTES;
  return {{args, {3 * count, tiles, count, tiles, groups, groups, groups, count, groups, 3 * count,
                  idct, colour, blocks_for(count, THREADS)}},
          aligned(args.chunks + groups * GROUP_CHUNKS * CHUNK_RECORD_BYTES)};
}

}  // namespace vispipe::gpu::jpeg
