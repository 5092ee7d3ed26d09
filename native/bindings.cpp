// The module vispipe.base._native. A function here unpacks its arguments, and then works without
// the interpreter's lock. vispipe/base/_native.pyi holds the same signatures.
#include <nanobind/nanobind.h>

#include <stdexcept>

#include "look_up.h"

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

  Image image(i64 element_size = 1) const {
    if (ndim != 3 || shape[2] != 3 || itemsize != element_size) {
      throw std::invalid_argument("an image must be rows x columns x 3, of the expected type");
    }
    return {static_cast<u8*>(buf), shape[0], shape[1], strides[0], strides[1], strides[2]};
  }
};

void look_up_arrays(nb::handle pixels, nb::handle tables, nb::handle target) {
  const Buffer from(pixels, PyBUF_STRIDED_RO), to(target, PyBUF_STRIDED);
  const Buffer entries(tables, PyBUF_C_CONTIGUOUS);
  const i64 size = entries.itemsize;
  if (entries.len != 3 * 256 * size) throw std::invalid_argument("the tables must be 3 x 256");
  const nb::gil_scoped_release unlocked;
  look_up(from.image(), static_cast<const u8*>(entries.buf), size, to.image(size));
}

}  // namespace
}  // namespace vispipe

NB_MODULE(_native, module) {
  using namespace vispipe;
  module.def("look_up", look_up_arrays, "pixels"_a, "tables"_a, "target"_a);
}
