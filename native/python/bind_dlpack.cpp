// Lends arrays to other libraries through DLPack.
//
// nanobind's own export takes the GIL whenever a borrower lets go, which is slow
// among many threads. Here the borrowers share one reference, and only the last needs the lock.
#include <memory>

#include "python/bindings.h"

namespace vispipe {
namespace {

using Reference = std::shared_ptr<PyObject>;
constexpr char REFERENCE[] = "vispipe reference", UNTAKEN[] = "dltensor";

// DLPack's DLManagedTensor.
struct Managed {
  nb::dlpack::dltensor tensor;
  void* loan;
  void (*deleter)(Managed*);
};

struct Loan {
  Reference owner;
  std::vector<int64_t> shape, strides;
  Managed managed{};
};

void let_go(PyObject* object) {
  if (!nb::is_alive()) return;
  or_wait_for_exit([object] {
    const PyGILState_STATE state = PyGILState_Ensure();
    Py_DECREF(object);
    PyGILState_Release(state);
  });
}

nb::capsule shared_reference(nb::handle object) {
  return nb::capsule(new Reference(object.inc_ref().ptr(), let_go), REFERENCE,
                     [](void* held) noexcept { delete static_cast<Reference*>(held); });
}

// A borrower renames the capsule, and from then on calls the deleter itself.
void end_if_untaken(PyObject* capsule) {
  if (!PyCapsule_IsValid(capsule, UNTAKEN)) return;
  const nb::error_scope pending;
  Managed* const managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule, UNTAKEN));
  managed->deleter(managed);
}

nb::object to_dlpack(u64 address, const std::vector<int64_t>& shape, u8 type_code, u8 item_bytes,
                     int device_type, int device, nb::handle owner) {
  const auto* reference = static_cast<Reference*>(PyCapsule_GetPointer(owner.ptr(), REFERENCE));
  if (!reference) throw nb::python_error();
  std::unique_ptr<Loan> loan(new Loan{*reference, shape, std::vector<int64_t>(shape.size(), 1)});
  for (size_t axis = shape.size(); axis > 1; axis--) {
    loan->strides[axis - 2] = loan->strides[axis - 1] * shape[axis - 1];
  }
  loan->managed = {{reinterpret_cast<void*>(address), {device_type, device}, i32(shape.size()),
                    {type_code, u8(8 * item_bytes), 1}, loan->shape.data(), loan->strides.data()},
                   loan.get(),
                   [](Managed* managed) { delete static_cast<Loan*>(managed->loan); }};
  PyObject* const capsule = PyCapsule_New(&loan->managed, UNTAKEN, end_if_untaken);
  if (!capsule) throw nb::python_error();
  loan.release();
  return nb::steal(capsule);
}

}  // namespace

void bind_dlpack(nb::module_& module) {
  module.def("shared_reference", shared_reference, "owner"_a);
  module.def("to_dlpack", to_dlpack, "address"_a, "shape"_a, "type_code"_a, "item_bytes"_a,
             "device_type"_a, "device"_a, "owner"_a);
}

}  // namespace vispipe
