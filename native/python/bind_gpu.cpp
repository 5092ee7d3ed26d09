// The module's functions for the CUDA back end. It links no CUDA: Python passes in the addresses
// of the two driver functions that it calls.
#include <nanobind/stl/function.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>

#include "cuda/gpu.h"
#include "cuda/jpeg_index.h"
#include "python/bindings.h"

namespace vispipe {
namespace {

using CopyFunction = int (*)(u64 target, u64 source, size_t bytes, u64 stream);
using LaunchFunction = int (*)(u64 function, u32 blocks, u32, u32, u32 threads, u32, u32,
                               u32 shared_bytes, u64 stream, const void** arguments, void**);
constexpr int INVALID_VALUE = 1;

nb::bytes to_python(const std::string& bytes) { return nb::bytes(bytes.data(), bytes.size()); }

Indices scratch_bytes(const gpu::Decoder& decoder, nb::handle cells, Indices rows) {
  const Array<Row> table(cells);
  for (i64& row : rows) row = decoder.scratch_bytes(table[row]);
  return rows;
}

Indices resize_scratch_bytes(nb::handle cells, Indices rows, bool are_lasting) {
  const Array<Row> table(cells);
  for (i64& row : rows) row = gpu::resize::scratch_bytes(table[row], are_lasting);
  return rows;
}

nb::tuple pack(const gpu::Decoder& decoder, nb::handle cells, const Indices& rows,
               const Indices& uploads, i64 scratch, nb::handle places,
               const gpu::Reserve& reserve) {
  const Array<Row> table(cells);
  if (uploads.size() <= rows.size()) throw std::invalid_argument("a row has no upload");
  const Array<Place> to(places, rows.size());
  const auto made = decoder.pack(rows_of(table, rows), uploads.data(), scratch, to.data, reserve);
  return nb::make_tuple(to_python(made.argument), made.blocks, made.scratch_end, made.report);
}

void jpeg_index_costs(nb::handle cells, const Indices& rows, nb::handle costs) {
  const Array<Row> table(cells);
  const Array<gpu::IndexCosts> to(costs, rows.size());
  for (i64 i = 0; i < to.count; i++) to[i] = gpu::index_costs(table[rows[i]]);
}

void index_jpegs(nb::handle cells, const Indices& rows, nb::handle target, i64 threads) {
  const Array<Row> table(cells);
  const gpu::Rows chosen = rows_of(table, rows);
  const Buffer to(target, PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE);
  const WithoutGil unlocked;
  gpu::index_files(chosen, static_cast<u8*>(to.buf), to.len, threads);
}

nb::list pack_resizes(nb::handle cells, const Indices& rows, nb::handle places, bool are_lasting,
                      i64 scratch, nb::handle resized, const gpu::Reserve& reserve,
                      const std::function<i64(i64)>& take) {
  const Array<Row> table(cells);
  const Array<Place> from(places, rows.size()), to(resized);
  const gpu::Rows chosen = rows_of(table, rows);
  const std::vector<Place*> targets = resized_places(table, rows, to);
  nb::list launches;
  for (const auto& launch :
       gpu::resize::pack(chosen, from.data, are_lasting, scratch, targets, reserve, take)) {
    launches.append(nb::make_tuple(to_python(gpu::bytes_of(launch.argument)), launch.blocks));
  }
  return launches;
}

nb::bytes spans_of(nb::handle cells, const Indices& rows) {
  const Array<Row> table(cells);
  std::vector<gpu::Span> spans;
  for (const i64 row : rows) spans.push_back({table[row].address, table[row].length});
  return nb::bytes(spans.data(), spans.size() * sizeof(gpu::Span));
}

std::vector<gpu::Span> unpacked(nb::bytes packed) {
  std::vector<gpu::Span> spans(packed.size() / sizeof(gpu::Span));
  char* const to = reinterpret_cast<char*>(spans.data());
  std::copy_n(packed.c_str(), spans.size() * sizeof(gpu::Span), to);
  return spans;
}

Indices lay_out(nb::bytes spans, i64 start) {
  Indices addresses = gpu::lay_out(unpacked(spans));
  for (i64& offset : addresses) offset += start;
  return addresses;
}

// Gives the status of the first call of cuMemcpyAsync that fails, or zero.
int upload(nb::bytes spans, i64 start, i64 size, u64 staged, u64 target, u64 copy, u64 stream,
           i64 threads) {
  const std::vector<gpu::Span> from = unpacked(spans);
  const auto function = reinterpret_cast<CopyFunction>(copy);
  const WithoutGil unlocked;
  int status = 0;
  gpu::gather(from, start, size, reinterpret_cast<u8*>(staged), threads, [&](i64 at, i64 bytes) {
    if (!status) status = function(target + at, staged + at, bytes, stream);
  });
  return status;
}

int launch(u64 launcher, const std::vector<std::tuple<u64, i64, u32, u32>>& grids,
           nb::bytes argument, u64 stream) {
  const void* pointer = argument.data();
  const WithoutGil unlocked;
  for (const auto& [function, blocks, threads, shared_bytes] : grids) {
    if (blocks > INT32_MAX) return INVALID_VALUE;
    const int status = reinterpret_cast<LaunchFunction>(launcher)(
        function, u32(blocks), 1, 1, threads, 1, 1, shared_bytes, stream, &pointer, nullptr);
    if (status) return status;
  }
  return 0;
}

}  // namespace

void bind_gpu(nb::module_& module) {
  nb::class_<gpu::Decoder>(module, "GpuDecoder")
      .def_ro("kernels", &gpu::Decoder::kernels)
      .def_ro("status_names", &gpu::Decoder::status_names)
      .def("scratch_bytes", scratch_bytes, "cells"_a, "rows"_a)
      .def("pack", pack, "cells"_a, "rows"_a, "uploads"_a, "scratch"_a, "places"_a, "reserve"_a);
  module.attr("SEQUENTIAL_DECODER") = gpu::SEQUENTIAL_DECODER;
  module.attr("PROGRESSIVE_DECODER") = gpu::PROGRESSIVE_DECODER;
  module.attr("PNG_DECODER") = gpu::PNG_DECODER;
  module.attr("WEBP_DECODER") = gpu::WEBP_DECODER;
  module.def("jpeg_index_costs", jpeg_index_costs, "cells"_a, "rows"_a, "costs"_a);
  module.def("index_jpegs", index_jpegs, "cells"_a, "rows"_a, "target"_a, "threads"_a);
  module.attr("RESIZE_KERNELS") = gpu::resize::KERNELS;
  module.def("resize_scratch_bytes", resize_scratch_bytes, "cells"_a, "rows"_a, "are_lasting"_a);
  module.def("pack_resizes", pack_resizes, "cells"_a, "rows"_a, "places"_a, "are_lasting"_a,
             "scratch"_a, "resized"_a, "reserve"_a, "take"_a);
  module.def("lay_out", lay_out, "spans"_a, "start"_a);
  module.def("spans_of", spans_of, "cells"_a, "rows"_a);
  module.def("upload", upload, "spans"_a, "start"_a, "size"_a, "staged"_a, "target"_a, "copy"_a,
             "stream"_a, "threads"_a);
  module.def("launch", launch, "launcher"_a, "grids"_a, "argument"_a, "stream"_a);
}

}  // namespace vispipe
