// What the files that define the module share. Only they know of Python.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>

#include <chrono>
#include <stdexcept>
#include <thread>

#include "core/table.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace vispipe {

// Calls a function that takes the GIL. While Python exits, it ends a daemon thread that asks for
// the GIL by unwinding its stack, which C++ code answers with an abort. So the thread stops here
// and waits for the process to end, as it would in Python 3.14.
template <class Function> void or_wait_for_exit(Function take) noexcept {
  try {
    take();
  } catch (...) {
    while (true) std::this_thread::sleep_for(std::chrono::hours(1));
  }
}

// Releases the GIL for its own lifetime.
class WithoutGil {
  PyThreadState* const state = PyEval_SaveThread();

 public:
  WithoutGil() = default;
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() {
    or_wait_for_exit([this] { PyEval_RestoreThread(state); });
  }
};

// Holds an object's memory in place. Declare it before the lock is freed, since it needs the lock
// to let go. It asks for no format, because NumPy has none for bf16.
struct Buffer : Py_buffer {
  Buffer(nb::handle object, int flags) {
    if (PyObject_GetBuffer(object.ptr(), this, flags) != 0) throw nb::python_error();
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { PyBuffer_Release(this); }

  // Gives the first image of ... x rows x columns x 3. If it `is_grey`, one channel stands for all.
  Image image(i64 element_size = 1, bool is_grey = false) const {
    if (ndim < 3 || shape[ndim - 1] != (is_grey ? 1 : 3) || itemsize != element_size) {
      throw std::invalid_argument("an image must be rows x columns x 3, of the expected type");
    }
    const Py_ssize_t *sizes = shape + ndim - 3, *steps = strides + ndim - 3;
    return {static_cast<u8*>(buf), sizes[0], sizes[1], steps[0], steps[1], is_grey ? 0 : steps[2]};
  }

  // Gives the image with this number, counted through the leading axes.
  Image image_at(i64 number, i64 element_size = 1, bool is_grey = false) const {
    Image selected = image(element_size, is_grey);
    for (int axis = ndim - 4; axis >= 0; number /= shape[axis--]) {
      selected.data += number % shape[axis] * strides[axis];
    }
    return selected;
  }
};

// A contiguous array of int64, as structs that are made of those.
template <class T> struct Array {
  const Buffer buffer;
  T* const data;
  const i64 count;

  explicit Array(nb::handle object, i64 expected = -1)
      : buffer(object, PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE),
        data(static_cast<T*>(buffer.buf)),
        count(buffer.len / sizeof(T)) {
    if (buffer.itemsize != 8 || buffer.len % sizeof(T) || (expected >= 0 && count != expected)) {
      throw std::invalid_argument("an array has the wrong type or size");
    }
  }

  T& operator[](i64 index) const {
    if (index < 0 || index >= count) throw std::out_of_range("there is no such row");
    return data[index];
  }
};

using Indices = std::vector<i64>;

inline std::vector<const Row*> rows_of(const Array<Row>& table, const Indices& indices) {
  std::vector<const Row*> rows;
  for (const i64 index : indices) rows.push_back(&table[index]);
  return rows;
}

// Gives where each of some rows' places start in `resized`, which is [table rows, views].
inline std::vector<Place*> resized_places(const Array<Row>& table, const Indices& rows,
                                          const Array<Place>& resized) {
  std::vector<Place*> starts;
  for (const i64 row : rows) {
    const i64 count = table[row].resized_count, capacity = resized.count / table.count;
    if (count > capacity) {
      throw std::invalid_argument("a row has more resized images than there is room for");
    }
    starts.push_back(resized.data + row * capacity);
  }
  return starts;
}

// Fills a struct of functions with the addresses that Python has found in another wheel.
template <class Library> void borrow(Library& library, const std::vector<u64>& addresses) {
  if (addresses.size() * sizeof(u64) != sizeof library) {
    throw std::invalid_argument("it needs an address for each function");
  }
  std::memcpy(&library, addresses.data(), sizeof library);
}

// Hands some memory over to Python.
inline nb::capsule owner_of(std::unique_ptr<u8[]> memory) {
  nb::capsule owner(memory.get(), [](void* all) noexcept { delete[] static_cast<u8*>(all); });
  memory.release();
  return owner;
}

// Gives a NumPy array of an image, which takes over the memory that it lies in.
inline nb::object array_of(const Image& image, std::unique_ptr<u8[]> memory) {
  const nb::capsule owner = owner_of(std::move(memory));
  const size_t shape[] = {size_t(image.height), size_t(image.width), 3};
  const i64 strides[] = {image.row_step, image.column_step, image.channel_step};
  return nb::cast(nb::ndarray<nb::numpy, u8>(image.data, 3, shape, owner, strides));
}

void bind_probe(nb::module_& module);
void bind_host(nb::module_& module);
void bind_gpu(nb::module_& module);
void bind_samples(nb::module_& module);
void bind_video(nb::module_& module);
void bind_dlpack(nb::module_& module);

}  // namespace vispipe
