// Resizes the width and then the height, with no trip through global memory in between.
//
// A block walks down a tile of the target. Each thread has one slot: a column of one band. It
// blends that slot in a group of the source's rows, and leaves the results in a ring in shared
// memory. Once the ring has all that the next rows of the target read, each warp blends one of
// those, in all the slots. Either way a thread makes eight outputs that share their weights.
#include "common/prelude.cuh"
#include "resize/interpolation.cuh"
#include "samples/pass.cuh"

// Pillow's mode I has room for what overshoots along the first axis.
template <class Target> struct Halfway { using Type = Target; };
template <> struct Halfway<i16> { using Type = i32; };

struct FusedBlock {
  static constexpr u32 NO_TARGET = ~0u;

  const Pass& pass;
  void* ring_memory;  // for [RING_ROWS][SAMPLE_THREADS]
  u32* targets;       // for each slot: how many samples its column lies after the tile's first

  template <i32 ARITHMETIC, class Source, class Target> DEVICE void run() const {
    constexpr bool is_sum = ARITHMETIC != MOVE && ARITHMETIC != CORNERS;
    // Only the two plain passes have i32 between them.
    constexpr bool is_halfway = (sizeof(Source) == 4 && Source(0.5) == 0) ||
                                (sizeof(Target) == 4 && Target(0.5) == 0);
    if constexpr (is_sum && !is_halfway) walk<ARITHMETIC, Source, Target>();
  }

  template <i32 ARITHMETIC, class Source, class Target> DEVICE void walk() const {
    using Between = typename Halfway<Target>::Type;
    const auto ring = static_cast<Between(*)[SAMPLE_THREADS]>(ring_memory);
    const Side columns = pass.along, rows = pass.across;
    const Tile tile = pass.tile;
    const bool swaps_terms = pass.swaps_terms;

    const u32 block = blockIdx.x - u32(pass.first_block);
    const u32 tiles_across = (columns.kept + tile.columns - 1) / tile.columns;
    const u32 tiles_deep = (pass.bands + tile.bands - 1) / tile.bands;
    const i32 left = block % tiles_across * tile.columns;
    const i32 first_band = block / tiles_across % tiles_deep * tile.bands;
    const i32 top = block / tiles_across / tiles_deep * tile.rows;
    const i32 bottom = least(top + tile.rows, rows.kept);

    // Threads follow the order of the source's memory, and slots that of the target's planes.
    const u32 thread = threadIdx.x;
    const bool has_slot = thread < tile.bands * tile.columns;
    const i32 x = pass.is_interleaved ? thread / tile.bands : thread % tile.columns;
    const i32 band = pass.is_interleaved ? thread % tile.bands : thread / tile.columns;
    const u32 slot = has_slot ? band * tile.columns + x : thread;
    const bool is_used = has_slot && left + x < columns.kept && first_band + band < pass.bands;
    const i64 offset = band * pass.target_band_step + x * columns.target_step;
    targets[slot] = is_used ? u32(u64(offset) / sizeof(Target)) : NO_TARGET;

    const i64 plane = is_used ? pass.source_band(first_band + band) : 0;
    const i32 row_step = i32(rows.source_step);
    const i32 column_step = i32(columns.source_step / i64(sizeof(Source)));
    const i64 corner = pass.target + first_band * pass.target_band_step +
                       (columns.offset + left) * columns.target_step +
                       rows.offset * rows.target_step;
    const i32 last_source_row = rows.reach(bottom - 1).final_source();
    i32 made = 0;  // the ring has the source's rows before this one
    for (i32 row = top; row < bottom; row += tile.rows_at_once) {
      const i32 count = least(tile.rows_at_once, bottom - row);
      const i32 needed = rows.reach(row + count - 1).final_source();
      made = most(made, rows.reach(row).source(0) & -GROUP_ROWS);
      for (; made <= needed; made += GROUP_ROWS) {
        if (!is_used) continue;
        const Source* starts[GROUP_ROWS];
        for (i32 i = 0; i < GROUP_ROWS; i++) {
          const i64 start = plane + i64(least(made + i, last_source_row)) * row_step;
          starts[i] = reinterpret_cast<const Source*>(start);
        }
        const auto read = [&](i32 i, i32 source) {
          return constant_at(starts[i] + source * column_step);
        };
        // Between them, neighbouring threads fetch all the rows of the next group.
        const i32 ahead = least<i32>(made + GROUP_ROWS + thread % GROUP_ROWS, last_source_row);
        const auto row_ahead = reinterpret_cast<const Source*>(plane + i64(ahead) * row_step);
        prefetch(row_ahead + columns.reach(left + x).source(0) * column_step);
        Between values[GROUP_ROWS];
        blend<ARITHMETIC>(columns, left + x, swaps_terms, read, values);
        const auto group = ring + u32(made) % RING_ROWS;
        for (i32 i = 0; i < GROUP_ROWS; i++) group[i][slot] = values[i];
      }
      __syncthreads();

      const i32 lane = thread % 32, warp = thread / 32;
      if (warp < count) {
        const auto read = [&](i32 i, i32 source) {
          return ring[u32(source) % RING_ROWS][lane + 32 * i];
        };
        Target values[SAMPLE_WARPS];
        blend<ARITHMETIC>(rows, row + warp, swaps_terms, read, values);
        Target* const line = reinterpret_cast<Target*>(corner + (row + warp) * rows.target_step);
        for (i32 i = 0; i < SAMPLE_WARPS; i++) {
          const u32 target = targets[lane + 32 * i];
          if (target != NO_TARGET) line[target] = values[i];
        }
      }
      __syncthreads();
    }
  }
};

KERNEL(SAMPLE_THREADS, 4) fused_sample_pass(const Passes args) {
  __shared__ u32 ring[RING_ROWS][SAMPLE_THREADS], targets[SAMPLE_THREADS];
  const Pass* passes = reinterpret_cast<const Pass*>(args.passes);
  const Pass& pass = passes[job_of_block(passes, args.count, &Pass::first_block)];
  run_typed(pass, FusedBlock{pass, ring, targets});
}
