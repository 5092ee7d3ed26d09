// The module vispipe.base._native. A function here unpacks its arguments, and then works without
// the GIL. vispipe/base/_native.pyi holds the same signatures.
// nanobind turns std::bad_alloc into MemoryError, and std::invalid_argument into ValueError.
#include "python/bindings.h"

#include <chrono>

#include "core/crops.h"
#include "cpu/bands.h"
#include "cpu/blend.h"
#include "cpu/interpolate.h"
#include "cpu/look_up.h"
#include "cpu/resized.h"
#include "cpu/warp.h"

namespace vispipe {
namespace {

void look_up_arrays(nb::handle pixels, nb::handle tables, nb::handle target) {
  const Buffer from(pixels, PyBUF_STRIDED_RO), to(target, PyBUF_STRIDED);
  const Buffer entries(tables, PyBUF_C_CONTIGUOUS);
  const i64 size = entries.itemsize;
  if (entries.len != 3 * 256 * size) throw std::invalid_argument("the tables must be 3 x 256");
  if (!std::equal(from.shape, from.shape + from.ndim, to.shape, to.shape + to.ndim)) {
    throw std::invalid_argument("the target must have the pixels' shape");
  }
  const Image first = from.image();
  const i64 count = from.len ? from.len / (3 * first.height * first.width) : 0;
  const WithoutGil unlocked;
  for (i64 i = 0; i < count; i++) {
    look_up(from.image_at(i), static_cast<const u8*>(entries.buf), size, to.image_at(i, size));
  }
}

template <bool IN_BANDS>
nb::list resample_arrays(nb::handle pixels, i64 views, i64 count, i64 threads) {
  const Buffer from(pixels, PyBUF_STRIDED_RO);
  if (from.ndim != 3) throw std::invalid_argument("an image must have three axes");
  std::vector<ResizedImage> made;
  {
    const WithoutGil unlocked;
    const Views all(views, count);
    made = IN_BANDS ? resized_in_bands(from.image(), all, threads)
                    : resized_images_of(from.image(), all, threads);
  }
  nb::list resized;
  for (auto& [image, memory] : made) resized.append(array_of(image, std::move(memory)));
  return resized;
}

nb::tuple write_resized(nb::handle pixels, i64 views, i64 count, i64 threads, bool is_bgr,
                         nb::handle tables, nb::handle target) {
  using Clock = std::chrono::steady_clock;
  const Buffer from(pixels, PyBUF_STRIDED_RO), to(target, PyBUF_STRIDED);
  const Buffer entries(tables, PyBUF_C_CONTIGUOUS);
  const i64 size = entries.itemsize;
  if (from.ndim != 3 || to.ndim != 4 || entries.len != 3 * 256 * size) {
    throw std::invalid_argument("expected one image, tables of 3 x 256, and a stack of targets");
  }
  std::chrono::duration<f64> resizing, writing;
  {
    const WithoutGil unlocked;
    const auto start = Clock::now();
    std::vector<ResizedImage> made = resized_images_of(from.image(), Views(views, count), threads);
    resizing = Clock::now() - start;
    const auto fits = [&](const ResizedImage& resized) {
      return resized.image.height == to.shape[1] && resized.image.width == to.shape[2];
    };
    if (i64(made.size()) != to.shape[0] || !std::all_of(made.begin(), made.end(), fits)) {
      throw std::invalid_argument("the target must have the resized images' shape");
    }
    for (i64 i = 0; i < to.shape[0]; i++) {
      Image& image = made[i].image;
      if (is_bgr) image.data += 2, image.channel_step = -1;
      const Image row = to.image_at(i, size, to.shape[3] == 1);
      look_up(image, static_cast<const u8*>(entries.buf), size, row);
    }
    writing = Clock::now() - start - resizing;
  }
  return nb::make_tuple(resizing.count(), writing.count());
}

nb::capsule join_views(nb::handle cells, nb::handle own_cells, nb::handle places,
                       const std::vector<i64>& counts) {
  using Records = std::vector<ViewRecord>;
  const Array<Row> images(cells, counts.size()), crop_rows(own_cells);
  const Array<Crop> crops(places, crop_rows.count);
  Records& views = *new Records;
  const nb::capsule owner(&views, [](void* all) noexcept { delete static_cast<Records*>(all); });
  for (i64 row = 0, next = 0; row < images.count; row++) {
    Row& image = images[row];
    image.views = views.size(), image.resized_count = 0;
    for (const i64 end = next + counts[row]; next < end; next++) {
      add_views(image, crop_rows[next], crops[next], views);
      image.resized_count += crop_rows[next].resized_count;
    }
    image.view_count = views.size() - image.views;
  }
  for (i64 row = 0; row < images.count; row++) {
    images[row].views = reinterpret_cast<i64>(views.data() + images[row].views);
  }
  return owner;
}

void interpolate_array(nb::handle pixels, nb::handle view, nb::handle levels, nb::handle blur,
                       nb::handle target) {
  const Buffer from(pixels, PyBUF_STRIDED_RO), to(target, PyBUF_STRIDED);
  const Buffer values(levels, PyBUF_C_CONTIGUOUS), weights(blur, PyBUF_C_CONTIGUOUS);
  const Array<FloatView> record(view, 1);
  if (values.len != 3 * 256 * 4 || weights.ndim != 2 || weights.itemsize != 4 || !weights.len) {
    throw std::invalid_argument("the levels must be 3 x 256 of f32, and the blur a matrix of f32");
  }
  const Blur kernel{static_cast<const f32*>(weights.buf), weights.shape[0], weights.shape[1]};
  const WithoutGil unlocked;
  interpolate(from.image(), record[0], static_cast<const f32*>(values.buf), kernel, to.image(4));
}

void warp_array(nb::handle pixels, nb::handle record, nb::handle target, bool is_plain) {
  const Buffer from(pixels, PyBUF_STRIDED_RO), to(target, PyBUF_STRIDED);
  if (from.ndim != 3 || to.ndim != 3) throw std::invalid_argument("an image must have three axes");
  const Warp mapping = Array<Warp>(record, 1)[0];
  const WithoutGil unlocked;
  (is_plain ? warp_plainly : warp)(from.image(), mapping, to.image());
}

}  // namespace
}  // namespace vispipe

NB_MODULE(_native, module) {
  nanobind::set_leak_warnings(false);  // a program may well exit while it holds our objects
  using namespace vispipe;
  module.def("look_up", look_up_arrays, "pixels"_a, "tables"_a, "target"_a);
  module.def("resample", resample_arrays<false>, "pixels"_a, "views"_a, "count"_a, "threads"_a = 1);
  module.def("resample_in_bands", resample_arrays<true>, "pixels"_a, "views"_a, "count"_a,
             "threads"_a);
  module.def("write_resized", write_resized, "pixels"_a, "views"_a, "count"_a, "threads"_a,
             "is_bgr"_a, "tables"_a, "target"_a);
  module.def("join_views", join_views, "cells"_a, "own_cells"_a, "places"_a, "counts"_a);
  module.def("interpolate", interpolate_array, "pixels"_a, "view"_a, "levels"_a, "blur"_a,
             "target"_a);
  module.def("warp", warp_array, "pixels"_a, "record"_a, "target"_a, "is_plain"_a = false);
  module.def("use_vectors", use_vectors, "wanted"_a);
  nb::list filters;
  for (const FilterKind& kind : FILTERS) filters.append(kind.name);
  module.attr("FILTERS") = filters;
  bind_probe(module);
  bind_host(module);
  bind_gpu(module);
  bind_samples(module);
  bind_video(module);
  bind_dlpack(module);
}
