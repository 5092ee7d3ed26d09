// Turns a batch's views into the jobs of kernels/resize/resample.cu.
#include "cpu/warp.h"
#include "cuda/gpu.h"

namespace vispipe::gpu::resize {

const Kernels KERNELS = {{"border", PASS_THREADS}, {"opencv", PASS_THREADS}, {"warp", PASS_THREADS},
                         {"opencv_filters", PASS_THREADS}, {"grey", PASS_THREADS},
                         {"taps", TAPS_THREADS}, {"across", PASS_THREADS},
                         {"across_turned", PASS_THREADS}, {"down", PASS_THREADS}};

namespace {

constexpr i64 SHARED_MEAN_ROWS = 16;  // a mean of so many rows is shared by a warp

Axis pass_of(const AxisRecord& record) {
  const vispipe::Axis planned = record.axis();
  Axis axis{};
  axis.scale = planned.scale, axis.support = planned.support;
  // The pick filters place samples with rounding errors, so they get some room.
  axis.margin = planned.filter == COPY ? 0 : planned.support + 1 + planned.length / f64(1 << 22);
  axis.origin = planned.origin, axis.length = planned.length, axis.resized = planned.resized;
  axis.first = planned.first, axis.count = planned.kept;
  axis.filter = planned.filter, axis.short_weights = planned.short_weights;
  const i64 low = most<i64>(i64(planned.first * planned.scale - axis.margin), 0);
  const i64 high =
      i64((planned.first + planned.kept) * planned.scale + axis.margin) + (axis.margin > 0);
  // This keeps the octets of an aligned image aligned.
  axis.low = i32(low - (planned.origin + low) % 8);
  axis.high = i32(least<i64>(high, planned.length));
  const i64 span = i64(least(planned.kept, BAND) * planned.scale + 2 * axis.margin) + 2 + 7;
  axis.steps = i32(blocks_for(least<i64>(span, axis.high - axis.low), 32));
  return axis;
}

i64 weights_end(const Axis& axis) {
  return axis.weights + blocks_for(axis.count, BAND) * axis.steps * STEP_BYTES;
}

i64 blocks_of(const Axis& axis, i64 lines) {
  const i64 each = 32 * most(WARP_STEPS / axis.steps, 1);
  return blocks_for(blocks_for(axis.count, BAND) * blocks_for(lines, each), PASS_THREADS / 32);
}

// One view's record, and what it needs of the memory and of each kernel's grid.
struct Needs {
  View view{};
  i64 scratch = 0, target = 0, border = 0, opencv = 0, warp = 0, across = 0, down = 0;
  i64 filters = 0, grey = 0;

  explicit Needs(const ViewRecord& record) {
    const AxisRecord &rows = record.rows, &columns = record.columns;
    view.height = i32(rows.extent), view.width = i32(columns.extent);
    view.top = i32(rows.offset), view.left = i32(columns.offset);
    view.plane = aligned(rows.extent * columns.extent);
    view.target_offset = rows.offset * columns.extent + columns.offset;
    for (i64 c = 0; c < 3; c++) view.fill[c] = u32(record.fill[c]);
    // What only the next view reads lies at the start of the scratch memory.
    (record.depth ? scratch : target) = 3 * view.plane;
    border = record.has_border() * BORDER_BLOCKS;
    if (record.warp) {
      view.down.length = i32(rows.length), view.across.length = i32(columns.length);
      warp = blocks_for(rows.extent * columns.extent, PASS_THREADS);
    }
    if (record.warp || record.is_empty()) return;
    view.down = pass_of(rows), view.across = pass_of(columns);
    view.down.target_stride = columns.extent, view.across.target_stride = 1;
    view.grey = i32(record.grey), view.channels = i32(record.channels);
    if (record.grey || rows.filter < COPY) {
      without_passes(record);
      return;
    }
    view.down.weights = scratch, view.across.weights = weights_end(view.down);
    view.between = weights_end(view.across);
    view.swapped = record.rows_first != 0;
    if (view.swapped) std::swap(view.across, view.down);
    const i64 lines = view.down.high - view.down.low;
    scratch = view.between + 3 * aligned(view.across.count, BAND) * aligned(lines, 8);
    across = blocks_of(view.across, lines), down = blocks_of(view.down, view.across.count);
  }

  void without_passes(const ViewRecord& record) {
    const AxisRecord &rows = record.rows, &columns = record.columns;
    view.down.steps = view.across.steps = 0;
    const bool is_shared = takes_means(rows.axis(), columns.axis()) &&
                           rows.length >= SHARED_MEAN_ROWS * rows.resized;
    view.pixel_threads = is_shared ? 32 : 1;
    i64& blocks = record.grey ? grey : rows.filter == OPENCV ? opencv : filters;
    blocks = blocks_for(rows.kept * columns.kept * view.pixel_threads, PASS_THREADS);
  }
};

// Gives whether the source's memory runs along the axis that is resized first, and not against it.
bool runs_forwards(const Place& source, const ViewRecord& record) {
  const i64 along = source.strides[!record.rows_first], other = source.strides[!!record.rows_first];
  return along >= 0 && along <= std::abs(other);
}

// The passes read pixels quickly only if their channels run forwards. They treat all channels
// alike, so BGR is read as it lies, and its planes are written from the last to the first.
void read_forwards(Job& job) {
  if (job.strides[2] != -1 || !job.view.down.steps) return;
  job.source -= 2, job.strides[2] = 1;
  job.target += 2 * job.view.plane, job.view.plane = -job.view.plane;
  std::swap(job.view.fill[0], job.view.fill[2]);
}

bool is_window(const Row& row, bool is_lasting) {
  return is_lasting && row.view_count == 1 && Views(row).first->is_crop();
}

}  // namespace

Rectangle window_of(const Row& row) {
  Rectangle all{row.height, 0, row.width, 0};
  bool reads_source = true;
  for (const ViewRecord& record : Views(row)) {
    if (record.warp) return {0, row.height, 0, row.width};
    if (reads_source && !record.is_empty()) {
      const Axis y = pass_of(record.rows), x = pass_of(record.columns);
      const Rectangle read = Turn(record, row.height, row.width).stored(
          {y.origin + y.low, y.origin + y.high, x.origin + x.low, x.origin + x.high});
      all = {least(all.top, read.top), most(all.bottom, read.bottom), least(all.left, read.left),
             most(all.right, read.right)};
    }
    reads_source = record.depth == 0;
  }
  return all.bottom ? all : Rectangle{0, 1, 0, 1};
}

i64 scratch_bytes(const Row& row, bool is_lasting) {
  i64 total = 0;
  for (const ViewRecord& record : Views(row)) total += Needs(record).scratch;
  return is_window(row, is_lasting) ? 0 : total;
}

std::vector<Launch<Resampling>> pack(const Rows& rows, const Place* places, bool are_lasting,
                                     i64 scratch, const std::vector<Place*>& resized,
                                     const Reserve& reserve, const std::function<i64(i64)>& take) {
  struct Level {
    std::vector<Job> jobs;
    i64 border = 0, opencv = 0, warp = 0, across = 0, turned = 0, down = 0;
    i64 filters = 0, grey = 0;
  };
  std::vector<Level> levels(1);  // by depth
  std::vector<Place*> made;
  // Thousands of boxes' jobs take longer to move into more memory than to write.
  i64 resized_count = 0;
  for (const Row* row : rows) resized_count += row->resized_count;
  levels[0].jobs.reserve(resized_count);
  i64 targets = 0, count = 0, warps = 0;
  for (size_t i = 0; i < rows.size(); i++) {
    const Row& row = *rows[i];
    const ViewRecord* parent = nullptr;
    Place result{}, *resized_place = resized[i];
    for (const ViewRecord& record : Views(row)) {
      const Place source =
          parent ? Turn(record, parent->rows.extent, parent->columns.extent).upright(result)
                 : Turn(record, row.height, row.width).upright(places[i]);
      if (is_window(row, are_lasting)) {
        *resized_place = source;
        const i64 top = record.rows.origin + record.rows.first;
        const i64 left = record.columns.origin + record.columns.first;
        resized_place->address += top * source.strides[0] + left * source.strides[1];
        break;
      }
      const Needs needs(record);
      levels.resize(most<size_t>(levels.size(), record.depth + 1));
      Level& level = levels[record.depth];
      result = {record.depth ? scratch : targets, {needs.view.width, 1, needs.view.plane}};
      level.jobs.push_back({result.address, scratch, level.border, level.opencv, level.warp,
                            level.across, level.turned, level.down, level.filters, level.grey,
                            source.address,
                            {source.strides[0], source.strides[1], source.strides[2]}, record.warp,
                            needs.view});
      read_forwards(level.jobs.back());
      level.border += needs.border, level.opencv += needs.opencv, level.warp += needs.warp;
      level.down += needs.down, level.filters += needs.filters, level.grey += needs.grey;
      (runs_forwards(source, record) ? level.across : level.turned) += needs.across;
      scratch += needs.scratch, targets += needs.target, count++, warps += record.warp != 0;
      parent = record.depth ? &record : nullptr;
      if (!parent) *made.emplace_back(resized_place++) = result;
    }
  }
  if (!count) return {};

  const i64 base = take(targets);
  for (Job& job : levels[0].jobs) job.target += base;
  for (Place* resized_place : made) resized_place->address += base;
  auto cursor = reserve(count * sizeof(Job) + warps * sizeof(Warp));
  const auto put = [&cursor](const void* records, i64 bytes) {
    std::memcpy(reinterpret_cast<void*>(cursor.first), records, bytes);
    cursor.first += bytes, cursor.second += bytes;
    return cursor.second - bytes;
  };
  std::vector<Launch<Resampling>> launches;
  for (auto level = levels.rbegin(); level != levels.rend(); ++level) {
    const i64 jobs = level->jobs.size(), taps = level->down ? 2 * jobs : 0;
    for (Job& job : level->jobs) {
      if (job.warp) job.warp = put(reinterpret_cast<const void*>(job.warp), sizeof(Warp));
    }
    launches.push_back({{u64(put(level->jobs.data(), jobs * sizeof(Job))), i32(jobs)},
                        {level->border, level->opencv, level->warp, level->filters, level->grey,
                         taps, level->across, level->turned, level->down}});
  }
  return launches;
}

}  // namespace vispipe::gpu::resize
