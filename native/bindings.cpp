// The module vispipe.base._native. A function here unpacks its arguments, and then works without
// the interpreter's lock. vispipe/base/_native.pyi holds the same signatures.
// nanobind turns std::bad_alloc into MemoryError, and std::invalid_argument into ValueError.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string_view.h>

#include <stdexcept>

#include "blend.h"
#include "look_up.h"
#include "resample.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace vispipe {
namespace {

// Holds an object's memory in place. Declare it before the lock is freed, since it needs the lock
// to let go. It asks for no format, because NumPy has none for bf16.
struct Buffer : Py_buffer {
  Buffer(nb::handle object, int flags) {
    if (PyObject_GetBuffer(object.ptr(), this, flags) != 0) throw nb::python_error();
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { PyBuffer_Release(this); }

  // Gives the first image of ... x rows x columns x 3.
  Image image(i64 element_size = 1) const {
    if (ndim < 3 || shape[ndim - 1] != 3 || itemsize != element_size) {
      throw std::invalid_argument("an image must be rows x columns x 3, of the expected type");
    }
    const Py_ssize_t *sizes = shape + ndim - 3, *steps = strides + ndim - 3;
    return {static_cast<u8*>(buf), sizes[0], sizes[1], steps[0], steps[1], steps[2]};
  }

  // Gives the image with this number, counted through the leading axes.
  Image image(i64 element_size, i64 number) const {
    Image found = image(element_size);
    for (int axis = ndim - 4; axis >= 0; number /= shape[axis--]) {
      found.data += number % shape[axis] * strides[axis];
    }
    return found;
  }
};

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
  const nb::gil_scoped_release unlocked;
  for (i64 i = 0; i < count; i++) {
    look_up(from.image(1, i), static_cast<const u8*>(entries.buf), size, to.image(size, i));
  }
}

// A cast would refuse NumPy's booleans.
bool is_true(nb::handle object) { return bool(nb::bool_(object)); }

Axis axis_of(nb::handle object) {
  const auto number = [&](const char* name) { return nb::cast<i32>(object.attr(name)); };
  const auto flag = [&](const char* name) { return is_true(object.attr(name)); };
  Axis axis{number("origin"), number("length"), number("resized"),
            number("first"),  number("kept"),   number("offset")};
  axis.short_weights = flag("short_weights");
  const nb::object filter = object.attr("filter");
  axis.set_filter(nb::cast<std::string_view>(filter), flag("fused"));
  return axis;
}

void resample_arrays(nb::handle pixels, nb::handle view, nb::handle target) {
  const Buffer from(pixels, PyBUF_STRIDED_RO), to(target, PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE);
  if (from.ndim != 3 || to.ndim != 3) throw std::invalid_argument("an image must have three axes");
  const nb::object fill = view.attr("fill");
  const View own{axis_of(view.attr("rows")),
                 axis_of(view.attr("columns")),
                 is_true(view.attr("rows_first")),
                 {nb::cast<u8>(fill[0]), nb::cast<u8>(fill[1]), nb::cast<u8>(fill[2])}};
  const nb::gil_scoped_release unlocked;
  resample(from.image(), own, to.image());
}

}  // namespace
}  // namespace vispipe

NB_MODULE(_native, module) {
  using namespace vispipe;
  module.def("look_up", look_up_arrays, "pixels"_a, "tables"_a, "target"_a);
  module.def("resample", resample_arrays, "pixels"_a, "view"_a, "target"_a);
  module.def("use_vectors", use_vectors, "wanted"_a);
}
