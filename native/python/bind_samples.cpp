// The module's functions for samples as they are stored.
#include <nanobind/stl/function.h>
#include <nanobind/stl/pair.h>

#include "python/bindings.h"
#include "samples/on_cpu.h"
#include "samples/on_gpu.h"
#include "samples/tiff_segments.h"

namespace vispipe {
namespace {

using namespace samples;

nb::object array_of(OwnedRaster& owned) {
  const Raster& raster = owned.raster;
  u8* const data = owned.memory.get();
  const nb::capsule owner = owner_of(std::move(owned.memory));
  const nb::dlpack::dtype types[] = {nb::dtype<u8>(), nb::dtype<u16>(), nb::dtype<i16>(),
                                     nb::dtype<f32>()};
  const size_t shape[] = {size_t(raster.height), size_t(raster.width), size_t(raster.bands)};
  i64 strides[3];
  for (i32 axis = 0; axis < 3; axis++) {
    strides[axis] = raster.place.strides[axis] / size_of(raster.type);
  }
  return nb::cast(nb::ndarray<nb::numpy>(data, 3, shape, owner, strides, types[raster.type]));
}

// Gives an array as a table row's source, or throws if it is not what the row says.
Raster raster_of(const Buffer& array, const Row& row) {
  bool is_valid = array.ndim == 3 && array.itemsize == size_of(row.sample_type);
  const auto* picks = reinterpret_cast<const i64*>(row.picks);
  for (i64 band = 0; is_valid && band < row.bands; band++) {
    is_valid = u64(picks ? picks[band] : band) < u64(array.shape[2]);
  }
  if (!is_valid) throw std::invalid_argument("the samples do not have their row's pixel format");
  const auto* steps = array.strides;
  return {{reinterpret_cast<i64>(array.buf), {steps[0], steps[1], steps[2]}},
          array.shape[0], array.shape[1], row.bands, SampleType(row.sample_type), row.picks};
}

nb::list resample_samples(nb::handle cells, i64 index, nb::handle pixels, i64 views, i64 count,
                          i64 threads) {
  const Row row = Array<Row>(cells)[index];
  const Buffer from(pixels, PyBUF_STRIDED_RO);
  const Raster source = raster_of(from, row);
  std::vector<OwnedRaster> made;
  {
    const WithoutGil unlocked;
    made = resized_on_cpu(row, source, Views(views, count), threads);
  }
  nb::list resized;
  for (OwnedRaster& owned : made) resized.append(array_of(owned));
  return resized;
}

void describe_samples(nb::handle cells, i64 index, nb::handle pixels) {
  const Array<Row> table(cells);
  Row& row = table[index];
  const Buffer from(pixels, PyBUF_STRIDED_RO);
  const auto [first, steps] = raster_of(from, row).place;
  i64 low = first, high = first + from.itemsize;
  for (i32 axis = 0; axis < 3; axis++) {
    (steps[axis] < 0 ? low : high) += (from.shape[axis] - 1) * steps[axis];
  }
  row.address = low, row.length = high - low, row.corner = first - low;
  row.row_stride = steps[0], row.column_stride = steps[1], row.channel_stride = steps[2];
}

std::pair<Indices, Indices> sample_needs(nb::handle cells, const Indices& rows, bool is_on_gpu) {
  const Array<Row> table(cells);
  std::pair<Indices, Indices> bytes;
  for (const i64 row : rows) {
    const Needs needs = needs_of(table[row], is_on_gpu);
    bytes.first.push_back(needs.scratch), bytes.second.push_back(needs.resized);
  }
  return bytes;
}

nb::list pack_passes(nb::handle cells, const Indices& rows, nb::handle places, bool interleaves,
                     i64 scratch, nb::handle resized, const gpu::Reserve& reserve,
                     const std::function<i64(i64)>& take, ResidentTables& resident,
                     const gpu::Reserve& reserve_table) {
  const Array<Row> table(cells);
  const Array<Place> from(places, rows.size()), to(resized);
  const gpu::Rows chosen = rows_of(table, rows);
  const std::vector<Place*> targets = resized_places(table, rows, to);
  const std::vector<Launch> packed = pack(chosen, from.data, scratch, interleaves, targets, reserve,
                                          take, resident, reserve_table);
  nb::list launches;
  for (const auto& [argument, is_fused, blocks] : packed) {
    launches.append(nb::make_tuple(nb::bytes(&argument, sizeof argument), is_fused, blocks));
  }
  return launches;
}

bool decode_tiff_segments(nb::handle file, nb::handle coding, nb::handle segments,
                          nb::handle target, i64 unzstd, i64 threads) {
  const Buffer from(file, PyBUF_SIMPLE), to(target, PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE);
  if (to.ndim != 4) throw std::invalid_argument("the target must have four axes");
  const Array<SegmentCoding> shared(coding, 1);
  const Array<Segment> each(segments);
  const Bytes bytes{{static_cast<const char*>(from.buf), size_t(from.len)}};
  const auto* size = to.shape;
  const Planes planes{static_cast<u8*>(to.buf), size[0], size[1], size[2], size[3], to.itemsize};
  const WithoutGil unlocked;
  const auto function = reinterpret_cast<Unzstd>(unzstd);
  return decode_segments(bytes, *shared.data, each.data, each.count, planes, function, threads);
}

}  // namespace

void bind_samples(nb::module_& module) {
  module.attr("SAMPLE_THREADS") = SAMPLE_THREADS;
  module.def("resample_samples", resample_samples, "cells"_a, "row"_a, "pixels"_a, "views"_a,
             "count"_a, "threads"_a);
  module.def("describe_samples", describe_samples, "cells"_a, "row"_a, "pixels"_a);
  module.def("sample_needs", sample_needs, "cells"_a, "rows"_a, "is_on_gpu"_a);
  nb::class_<ResidentTables>(module, "ResidentTables").def(nb::init<>());
  module.def("pack_passes", pack_passes, "cells"_a, "rows"_a, "places"_a, "interleaves"_a,
             "scratch"_a, "resized"_a, "reserve"_a, "take"_a, "resident"_a, "reserve_table"_a);
  module.def("decode_tiff_segments", decode_tiff_segments, "file"_a, "coding"_a, "segments"_a,
             "target"_a, "unzstd"_a, "threads"_a);
}

}  // namespace vispipe
