#include "samples/on_cpu.h"

#include "core/threads.h"
#include "cpu/blend.h"
#include "samples/blend_avx2.h"

namespace vispipe::samples {
namespace {

constexpr i64 THREAD_OUTPUTS = 1 << 18;  // a thread is woken for at least so many

// Runs a share of a pass in plain loops.
struct Loops {
  const Pass& pass;
  Share share;
  bool only_fills;  // the border, since vectors have blended the rest

  template <i32 ARITHMETIC, class Source, class Target> void run() const {
    if (ARITHMETIC == MOVE || only_fills) fill_border<Target>();
    if constexpr (ARITHMETIC == MOVE) {
      move<Source, Target>();
    } else if (!only_fills) {
      as_the_kernel<ARITHMETIC, Source, Target>();
    }
  }

  template <i32 ARITHMETIC, class Source, class Target> void as_the_kernel() const {
    const i32 gap = i32(blocks_for(pass.across.extent, THREAD_LINES));
    for (i32 line = i32(share.begin(gap)); line < share.end(gap); line++) {
      for (i32 band = 0; band < pass.bands; band++) {
        for (i32 place = 0; place < pass.along.extent; place++) {
          ThreadOutputs{pass, band, place, line, gap}.run<ARITHMETIC, Source, Target>();
        }
      }
    }
  }

  template <class Target> void fill_border() const {
    const Side along = pass.along, across = pass.across;
    if (along.kept == along.extent && across.kept == across.extent) return;
    for (i32 band = 0; band < pass.bands; band++) {
      const Target fill = Target(pass.fill[band % 3]);
      for (i64 place = share.begin(across.extent); place < share.end(across.extent); place++) {
        const i64 line = target_line(pass, band, place);
        const auto fill_run = [&](i64 from, i64 to) {
          for (i64 i = from; i < to; i++) {
            *reinterpret_cast<Target*>(line + i * along.target_step) = fill;
          }
        };
        const bool is_kept = across.keeps(i32(place - across.offset));
        fill_run(0, is_kept ? along.offset : along.extent);
        if (is_kept) fill_run(along.offset + along.kept, along.extent);
      }
    }
  }

  // The target's rows are dense, since the CPU makes planes.
  template <class Source, class Target> void move() const {
    const Side rows = pass.across, columns = pass.along;
    for (i32 row = i32(share.begin(rows.kept)); row < share.end(rows.kept); row++) {
      for (i32 band = 0; band < pass.bands; band++) {
        const i64 line = pass.source_band(band) + rows.picked(row) * rows.source_step;
        Target* to = reinterpret_cast<Target*>(target_line(pass, band, rows.offset + row));
        to += columns.offset;
        if (!columns.reaches && columns.source_step == sizeof(Source)) {
          std::copy_n(reinterpret_cast<const Source*>(line), columns.kept, to);
          continue;
        }
        for (i32 x = 0; x < columns.kept; x++) {
          to[x] = sample_at<Source>(line + columns.picked(x) * columns.source_step);
        }
      }
    }
  }
};

void run(const Pass& pass, i64 threads) {
  const i64 outputs = i64(pass.along.extent) * pass.across.extent * pass.bands;
  const i64 shares = most<i64>(least(threads, outputs / THREAD_OUTPUTS), 1);
  in_parallel(shares, shares, [&](i64 number) {
    const Share share{number, shares};
    const bool is_blended = uses_vectors() && blend_with_avx2(pass, share);
    run_typed(pass, Loops{pass, share, is_blended});
  });
}

}  // namespace

std::vector<OwnedRaster> resized_on_cpu(const Row& row, const Raster& source, const Views& views,
                                        i64 threads) {
  std::vector<OwnedRaster> resized;
  for (const ViewRecord* first = views.first; first < views.last; first += first->depth + 1) {
    OwnedRaster& made = resized.emplace_back();
    std::vector<std::unique_ptr<u8[]>> scratch;
    std::vector<std::shared_ptr<const FilterTable>> tables;
    const auto allocated = [](std::unique_ptr<u8[]>& block, i64 bytes) {
      block.reset(new u8[bytes]);
      return reinterpret_cast<i64>(block.get());
    };
    Memory memory;
    memory.scratch = [&](i64 bytes) { return allocated(scratch.emplace_back(), bytes); };
    memory.resized = [&](i64 bytes) { return allocated(made.memory, bytes); };
    memory.locate = [&](const std::shared_ptr<const FilterTable>& table) {
      tables.push_back(table);
      return std::pair(reinterpret_cast<i64>(table->reaches.data()),
                       reinterpret_cast<i64>(table->weights.data()));
    };
    std::vector<Pass> passes;
    made.raster = add_passes(row, source, first, memory, passes);
    for (const Pass& pass : passes) run(pass, threads);
  }
  return resized;
}

}  // namespace vispipe::samples
