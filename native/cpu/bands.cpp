// A band is a view that keeps fewer rows, as a crop after a resize does. So it has the same bits.
#include "cpu/bands.h"

#include "core/threads.h"

namespace vispipe {
namespace {

// Neighbours both read the source rows under the filter, which would outweigh a thinner band.
constexpr i64 MIN_BAND_ROWS = 8;
constexpr i64 BAND_PIXELS = 1 << 17;  // read or written; fewer do not repay waking a thread

i64 bands_for(const ViewRecord& view, i64 threads) {
  if (view.warp || view.is_empty()) return 1;
  const i64 read = view.rows.length * view.columns.length;
  const i64 written = view.rows.kept * view.columns.kept;
  return std::min({threads, view.rows.kept / MIN_BAND_ROWS, (read + written) / BAND_PIXELS});
}

ResizedImage in_bands(const Image& source, ViewRecord view, i64 threads) {
  view.depth = 0;
  const i64 count = bands_for(view, threads);
  if (count < 2) return resampled(source, view);
  const AxisRecord rows = view.rows;
  const i64 row_bytes = 3 * view.columns.extent;
  ResizedImage joined{{}, std::unique_ptr<u8[]>(new u8[rows.extent * row_bytes])};
  joined.image = {joined.memory.get(), rows.extent, view.columns.extent, row_bytes, 3, 1};

  in_parallel(count, threads, [&](i64 i) {
    const i64 start = rows.kept * i / count, stop = rows.kept * (i + 1) / count;
    // The first and the last band also take the border above and below.
    const i64 top = i == 0 ? 0 : rows.offset + start;
    const i64 bottom = i == count - 1 ? rows.extent : rows.offset + stop;
    ViewRecord band = view;
    band.rows.first = rows.first + start, band.rows.kept = stop - start;
    band.rows.offset = rows.offset + start - top, band.rows.extent = bottom - top;
    const ResizedImage made = resampled(source, band);
    std::memcpy(joined.image.at(top, 0), made.image.data, (bottom - top) * row_bytes);
  });
  return joined;
}

}  // namespace

std::vector<ResizedImage> resized_in_bands(const Image& source, const Views& views, i64 threads) {
  const auto step = [&](const Image& input, const ViewRecord& view) {
    return in_bands(input, view, threads);
  };
  return resized_images_of(source, views, 1, step);
}

}  // namespace vispipe
