// Turns a batch's JPEG headers and views into the records of kernels/jpeg/.
#include <optional>
#include <tuple>

#include "cuda/gpu.h"
#include "cuda/jpeg_index.h"

namespace vispipe::gpu {
namespace {

using namespace jpeg;
constexpr i32 GROUP_THREADS = GROUP_CHUNKS + LEAD_CHUNKS;
constexpr i64 GROUP_BYTES = GROUP_CHUNKS * CHUNK_BITS / 8;

// What some files need of the scratch memory and of the kernels' grids.
struct Needs {
  i64 files = 0, scans = 0, tiles = 0, groups = 0, idct = 0, colour = 0, scratch = 0;
  i64 unindexed = 0;  // the files that came without the host's index

  i64 bytes() const {
    return scratch + scans * TABLES_BYTES +
           aligned(tiles * (TILE_BYTES + TILE_RECORD_BYTES) +
                   groups * GROUP_CHUNKS * CHUNK_RECORD_BYTES);
  }
};

struct Step {
  const char* kernel;
  i32 threads;
  i64 (*blocks)(const Needs&);
  bool is_progressive = false;  // only
};

#define EACH(count) [](const Needs& needs) -> i64 { return needs.count; }
static_assert(REPAIRS == 2);
const Step STEPS[] = {
    {"jpeg_tables", THREADS, EACH(scans * 3)},
    {"jpeg_count", THREADS, EACH(tiles)},
    {"jpeg_measure", THREADS, EACH(scans)},
    {"jpeg_unstuff", THREADS, EACH(tiles)},
    {"jpeg_prepare", THREADS, EACH(scans), true},
    {"jpeg_guess", GROUP_THREADS, EACH(groups)},
    {"jpeg_repair", GROUP_THREADS, EACH(groups)},
    {"jpeg_repair", GROUP_THREADS, EACH(groups)},
    {"jpeg_place", THREADS, EACH(unindexed ? needs.scans : 0)},
    {"jpeg_index", GROUP_THREADS, EACH(groups)},
    {"jpeg_dc", THREADS, EACH(unindexed ? needs.scans * 3 : 0)},
    {"jpeg_skip", 32 * SKIP_WARPS, EACH(unindexed ? needs.files * 3 : 0), true},
    {"jpeg_idct", IDCT_THREADS, EACH(idct)},
    {"jpeg_colour", THREADS, EACH(colour)},
    {"jpeg_report", THREADS, EACH(files / THREADS + 1)},
};

// Along one axis of a component: its samples, and the run of its blocks that is needed.
struct Needed {
  i32 samples, first, count;

  Needed(i64 low, i64 length, i64 factor, i64 side) : samples(i32(blocks_for(side, factor))) {
    const i64 margin = factor == 2;  // doubling blends in the neighbours
    first = i32(most<i64>(low / factor - margin, 0) / 8);
    count = i32(least<i64>((low + length - 1) / factor + margin, samples - 1) / 8 + 1 - first);
  }
};

// Gives the frame of the pixels that a row's views read. Its planes start the scratch memory.
Frame frame_of(const Row& row, const Turn& turn, i64& idct_blocks) {
  const Script& script = script_of(row);
  const Rectangle window = turn.stored(resize::window_of(row));
  Frame frame{};
  frame.is_rgb = script.is_rgb;
  frame.top = i32(window.top), frame.rows = i32(window.bottom - window.top);
  frame.left = i32(window.left) & -8, frame.columns = i32(aligned(window.right, 8)) - frame.left;
  for (i64 c = 0; c < 3; c++) {
    const auto [across, down, quantisers] = script.components[c];
    Component& component = frame.components[c];
    component.widening = script.most_across / most(across, 1);
    component.heightening = script.most_down / most(down, 1);
    const Needed x(frame.left, frame.columns, component.widening, turn.width);
    const Needed y(frame.top, frame.rows, component.heightening, turn.height);
    component.width = x.samples, component.left = x.first, component.columns = x.count;
    component.height = y.samples, component.top = y.first, component.rows = y.count;
    component.plane = frame.rgb, component.quantisers = quantisers;
    component.first_idct = i32(idct_blocks);
    const i64 blocks = across ? i64(x.count) * y.count : 0;
    frame.rgb += 64 * blocks, idct_blocks += blocks_for(blocks, IDCT_THREADS);
    frame.component_count += across > 0;
  }
  return frame;
}

// Adds a file to `needs`, and gives its record and its place. Both count from the batch's scratch
// memory. The records of its scans go to `scans`, if that is given. If the host has indexed the
// file, `index` is where that lies, counted in the same way.
std::pair<File, Place> add(const Row& row, std::optional<i64> index, Needs& needs, Scan* scans) {
  const Turn turn(row);
  i64 idct = 0;
  const Frame frame = frame_of(row, turn, idct);
  File file{needs.idct, needs.colour, needs.scratch, 0, i32(needs.scans), 0, frame};

  // Grey is read from its component's plane, as three equal channels. The upright image's corner
  // may lie outside what is decoded.
  const bool is_colour = frame.component_count == 3;
  const i64 columns = frame.columns, plane = is_colour * frame.rows * columns;
  const i64 corner = is_colour ? frame.rgb - frame.top * columns : -(frame.top & -8) * columns;
  const Place place = turn.upright({needs.scratch + corner - frame.left, {columns, 1, plane}});

  i64 used = frame.rgb + 3 * plane, masks[3] = {};
  const auto take = [&](i64 bytes) { return std::exchange(used, aligned(used + bytes)); };
  for (const Header& header : script_of(row).scans) {
    const i64 blocks = header.blocks, length = header.limit - (header.start & -16);
    Scan scan{};
    scan.first_tile = needs.tiles, scan.first_group = needs.groups;
    scan.file = i32(needs.files), scan.header = header;
    scan.segment_ends = take(4 * i64(header.segments));
    if (index && index_bytes(header)) {
      scan.is_indexed = true, scan.host_status = *index - needs.scratch;
      scan.positions = scan.dc_values = scan.host_status + INDEX_STATUS_BYTES;
      *index += index_bytes(header);
    } else {
      const i64 c = component_of(header);
      if (header.first && !masks[c]) masks[c] = take(8 * blocks);
      scan.masks = masks[c];
      if (header.last) scan.positions = take(4 * blocks);
      if (!header.first && !header.is_refinement) scan.dc_values = take(2 * blocks);
      if (!header.is_refinement) needs.groups += length / GROUP_BYTES + 1;
    }
    if (scans) scans[needs.scans] = scan;
    needs.scans++, needs.tiles += length / TILE_BYTES + 1;
  }
  needs.unindexed += !index;
  file.scans_to = i32(needs.scans);
  needs.files++, needs.idct += idct, needs.scratch += used;
  if (is_colour) {
    needs.colour += blocks_for(blocks_for(frame.rows, COLOUR_ROWS) * columns / 8, THREADS);
  }
  return {file, place};
}

// A file needs less if the host indexes it, but that is decided later.
i64 scratch_bytes(const Row& row) {
  Needs needs;
  add(row, std::nullopt, needs, nullptr);
  return needs.bytes();
}

template <bool PROGRESSIVE>
Packed pack(const Rows& rows, const i64* uploads, i64 scratch, Place* places,
            const Reserve& reserve) {
  const i64 count = rows.size(), scans = count * sizeof(File);
  i64 statuses = scans;
  for (const Row* row : rows) statuses += script_of(*row).scans.size() * sizeof(Scan);
  const auto [on_host, on_device] = reserve(statuses + 4 * count);
  std::memset(reinterpret_cast<void*>(on_host + statuses), DECODED, 4 * count);
  Needs needs;
  for (i64 i = 0; i < count; i++) {
    File& file = reinterpret_cast<File*>(on_host)[i];
    // Whatever was uploaded behind a progressive file is its index.
    const i64 file_end = uploads[i] + aligned(rows[i]->length);
    std::optional<i64> index;
    if (PROGRESSIVE && uploads[i + 1] > file_end) index = file_end - scratch;
    std::tie(file, places[i]) =
        add(*rows[i], index, needs, reinterpret_cast<Scan*>(on_host + scans));
    file.data = uploads[i], file.scratch += scratch, places[i].address += scratch;
  }
  Decoding args{};
  args.files = on_device, args.scans = on_device + scans;
  args.count = i32(count), args.scan_count = i32(needs.scans);
  args.statuses = on_device + statuses, args.report = on_host + statuses;
  args.tables = scratch + needs.scratch;
  args.streams = args.tables + needs.scans * TABLES_BYTES;
  args.tiles = args.streams + needs.tiles * TILE_BYTES;
  args.chunks = args.tiles + needs.tiles * TILE_RECORD_BYTES;
  Packed packed{bytes_of(args), {}, scratch + needs.bytes(), i64(args.report)};
  for (const Step& step : STEPS) {
    if (PROGRESSIVE || !step.is_progressive) packed.blocks.push_back(step.blocks(needs));
  }
  return packed;
}

template <bool PROGRESSIVE> Decoder decoder() {
  Kernels kernels;
  for (const Step& step : STEPS) {
    if (PROGRESSIVE || !step.is_progressive) kernels.emplace_back(step.kernel, step.threads);
  }
  return {kernels,
          {"", "out-of-range coefficients", "damaged", "does not synchronise", "unusual header"},
          scratch_bytes, pack<PROGRESSIVE>};
}

}  // namespace

const Decoder SEQUENTIAL_DECODER = decoder<false>(), PROGRESSIVE_DECODER = decoder<true>();

}  // namespace vispipe::gpu
