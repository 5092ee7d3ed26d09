// The module's functions for inputs: reading files, filling the table, and taking pixels.
#include <filesystem>
#include <fstream>

#include <sys/stat.h>

#include "core/threads.h"
#include "formats/orientation.h"
#include "formats/probe.h"
#include "python/bindings.h"

namespace vispipe {
namespace {

// A thread is woken for at least so many.
constexpr i64 THREAD_FILES = 4, THREAD_HEADERS = 64, THREAD_BYTES = 4 << 20;
constexpr i64 COMMON_SIDE = 65535;  // Python applies the limit on a side to any longer one

std::string_view view_of(nb::handle bytes) {
  return {PyBytes_AS_STRING(bytes.ptr()), size_t(PyBytes_GET_SIZE(bytes.ptr()))};
}

// Gives an empty path for a name that no file can have.
std::filesystem::path path_of(nb::handle name) {
  PyObject* encoded = nullptr;
  if (!PyUnicode_FSConverter(name.ptr(), &encoded)) return PyErr_Clear(), std::filesystem::path();
  return std::filesystem::u8path(view_of(nb::steal(encoded)));
}

// Gives each file's size and time of change, or None. Python is left to ask on Windows.
nb::list file_stamps(nb::list names) {
  struct File {
    std::filesystem::path path;
    i64 size = -1, seconds = 0, nanoseconds = 0;
  };
  std::vector<File> files;
  for (const nb::handle name : names) files.push_back({path_of(name)});
#ifndef _WIN32
  {
    const WithoutGil unlocked;
    for (File& file : files) {
      struct stat status;
      if (stat(file.path.c_str(), &status)) continue;
#ifdef __APPLE__
      const timespec time = status.st_mtimespec;
#else
      const timespec time = status.st_mtim;
#endif
      file.size = status.st_size, file.seconds = time.tv_sec, file.nanoseconds = time.tv_nsec;
    }
  }
#endif
  constexpr i64 BILLION = 1'000'000'000, MOST_SECONDS = 9 * BILLION;  // nanoseconds fit an i64
  nb::list stamps;
  for (const File& file : files) {
    if (file.size < 0 || file.seconds > MOST_SECONDS || file.seconds < -MOST_SECONDS) {
      stamps.append(nb::none());
    } else {
      stamps.append(nb::make_tuple(file.size, file.seconds * BILLION + file.nanoseconds));
    }
  }
  return stamps;
}

// Only the lock's holder can make bytes, so the sizes are found first and the files read after.
nb::list read_files(nb::list names, i64 most_bytes, i64 threads) {
  struct File {
    std::filesystem::path path;
    i64 size = 0;
    char* data = nullptr;
  };
  std::vector<File> files;
  for (const nb::handle name : names) files.push_back({path_of(name)});
  const auto for_each = [&](auto task) {
    const WithoutGil unlocked;
    const i64 count = files.size();
    in_parallel(count, least(threads, count / THREAD_FILES), [&](i64 i) { task(files[i]); });
  };
  for_each([&](File& file) {
    std::error_code error;  // also for a pipe or a device, whose opening could wait for ever
    const auto size = std::filesystem::file_size(file.path, error);
    file.size = error || size > u64(most_bytes) ? 0 : size;
  });
  nb::list contents;
  for (File& file : files) {
    PyObject* const made = file.size ? PyBytes_FromStringAndSize(nullptr, file.size) : nullptr;
    const auto bytes = nb::steal(made);
    bytes.is_valid() ? void(file.data = PyBytes_AS_STRING(bytes.ptr())) : PyErr_Clear();
    contents.append(bytes.is_valid() ? bytes : nb::none());
  }
  for_each([](File& file) {
    try {
      std::filebuf stream;
      stream.pubsetbuf(nullptr, 0);
      const bool is_open = file.data && stream.open(file.path, std::ios::in | std::ios::binary);
      if (is_open && stream.sgetn(file.data, file.size) == file.size) return;
    } catch (const std::exception&) {
    }
    file.data = nullptr;
  });
  for (size_t i = 0; i < files.size(); i++) {
    if (!files[i].data) contents[i] = nb::none();
  }
  return contents;
}

nb::list copy_spans(nb::handle spans) {
  struct Span {
    i64 address, length;
  };
  const Array<Span> given(spans);
  std::vector<char*> targets;
  nb::list copies;
  for (i64 i = 0; i < given.count; i++) {
    const auto bytes = nb::steal(PyBytes_FromStringAndSize(nullptr, given[i].length));
    if (!bytes.is_valid()) throw nb::python_error();
    targets.push_back(PyBytes_AS_STRING(bytes.ptr()));
    copies.append(bytes);
  }
  const WithoutGil unlocked;
  for (i64 i = 0; i < given.count; i++) {
    std::copy_n(reinterpret_cast<const char*>(given[i].address), given[i].length, targets[i]);
  }
  return copies;
}

nb::tuple probe(nb::handle cells, nb::list contents, i64 metadata, png::Background background,
                i64 max_pixels, i64 threads) {
  const auto counted = Metadata(metadata);
  const Array<Row> rows(cells);
  std::vector<std::string_view> files(rows.count);
  Details* const details = new Details[rows.count];
  const nb::capsule owner(details, [](void* all) noexcept { delete[] static_cast<Details*>(all); });
  i64 bytes = 0;
  for (i64 i = 0; i < rows.count; i++) {
    const nb::object content = i < i64(contents.size()) ? nb::object(contents[i]) : nb::none();
    if (rows[i].address) {
      files[i] = {reinterpret_cast<const char*>(rows[i].address), size_t(rows[i].length)};
    } else if (PyBytes_Check(content.ptr())) {
      files[i] = view_of(content);
    } else if (PyObject_CheckBuffer(content.ptr())) {
      const Buffer pixels(content, PyBUF_STRIDED_RO);
      if (pixels.ndim == 3 && pixels.shape[2] == 3) rows[i] = probe_pixels(pixels.image());
    }
    bytes += files[i].size();
  }
  const auto probe_row = [&](i64 i) {
    try {
      if (files[i].data()) rows[i] = probe_file({files[i]}, counted, background, details[i]);
    } catch (const std::bad_alloc&) {  // the row is left to Python
    }
  };
  // A progressive JPEG is searched from end to end.
  if (const i64 wanted = most(rows.count / THREAD_HEADERS, bytes / THREAD_BYTES)) {
    const WithoutGil unlocked;
    in_parallel(rows.count, least(threads, wanted), probe_row);
  } else {  // taking the lock back could take longer than all of this
    in_parallel(rows.count, 1, probe_row);
  }
  std::vector<i64> left;
  for (i64 i = 0; i < rows.count; i++) {
    const i64 height = rows[i].height, width = rows[i].width;
    if (!height || !width || most(height, width) > COMMON_SIDE || height * width > max_pixels) {
      left.push_back(i);
    }
  }
  return nb::make_tuple(left, owner);
}

u64 address_of(nb::handle array) { return reinterpret_cast<u64>(Buffer(array, PyBUF_SIMPLE).buf); }

void describe(nb::handle cells, i64 index, nb::handle pixels) {
  const Row described = probe_pixels(Buffer(pixels, PyBUF_STRIDED_RO).image());
  // The plan's columns stay.
  std::memcpy(&Array<Row>(cells)[index], &described, offsetof(Row, resized_height));
}

i64 orientation_of(nb::handle exif, nb::handle xmp) {
  const Buffer a(exif, PyBUF_SIMPLE), b(xmp, PyBUF_SIMPLE);
  return orientation({static_cast<char*>(a.buf), size_t(a.len)},
                     {static_cast<char*>(b.buf), size_t(b.len)});
}

i64 torchvision_orientation_of(nb::bytes file) { return torchvision_orientation({view_of(file)}); }

void use_libdeflate(const std::vector<u64>& addresses) { borrow(png::libdeflate, addresses); }

nb::object decode_png(nb::bytes file, png::Background background) {
  std::unique_ptr<u8[]> memory;
  Image image;
  {
    const Bytes bytes{view_of(file)};
    const WithoutGil unlocked;
    image = png::decode({bytes, background}, memory);
  }
  return image.data ? array_of(image, std::move(memory)) : nb::none();
}

// The start of the struct that Arrow's C data interface defines.
struct ArrowArray {
  i64 length, null_count, offset, n_buffers, n_children;
  const void** buffers;
  ArrowArray** children;
};

nb::object arrow_bytes(nb::handle capsule) {
  auto* array = static_cast<ArrowArray*>(PyCapsule_GetPointer(capsule.ptr(), "arrow_array"));
  if (!array) throw nb::python_error();
  if (array->n_children == 1 && !array->offset) array = array->children[0];
  if (array->n_children || array->n_buffers != 2 || array->offset || !array->buffers[1]) {
    throw std::invalid_argument("the Arrow array does not hold plain bytes");
  }
  const size_t length = array->length;
  return nb::cast(nb::ndarray<nb::numpy, const u8>(array->buffers[1], 1, &length, capsule));
}

}  // namespace

void bind_probe(nb::module_& module) {
  nb::enum_<Kind> kinds(module, "Kind");
  nb::list columns;
#define VISPIPE_ADD_KIND(name) kinds.value(#name, name);
#define VISPIPE_ADD_COLUMN(name) columns.append(#name);
  VISPIPE_KINDS(VISPIPE_ADD_KIND)
  VISPIPE_COLUMNS(VISPIPE_ADD_COLUMN)
  module.attr("COLUMNS") = columns;
  module.def("read_files", read_files, "names"_a, "most_bytes"_a, "threads"_a);
  module.def("file_stamps", file_stamps, "names"_a);
  module.def("copy_spans", copy_spans, "spans"_a);
  module.def("probe", probe, "cells"_a, "contents"_a, "metadata"_a, "background"_a,
             "max_pixels"_a, "threads"_a);
  module.def("use_libdeflate", use_libdeflate, "addresses"_a);
  module.def("decode_png", decode_png, "file"_a, "background"_a);
  module.def("address_of", address_of, "array"_a);
  module.def("describe", describe, "cells"_a, "row"_a, "pixels"_a);
  module.def("orientation", orientation_of, "exif"_a, "xmp"_a);
  module.def("torchvision_orientation", torchvision_orientation_of, "file"_a);
  module.def("arrow_bytes", arrow_bytes, "capsule"_a);
}

}  // namespace vispipe
