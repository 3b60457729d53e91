// The C++ half of the bridge to ops/_native.py. An operator's binding.cpp includes this and lists
// its entry points in a MATCHOPS_BINDINGS block.
#pragma once

#include <pybind11/pybind11.h>

#include <map>
#include <vector>

#include "common/context.h"
#include "common/tensor.h"

#ifdef MATCHOPS_WITH_CUDA
#include "common/device.h"
#endif

namespace matchops {

// A size argument: (height, width).
struct Pair {
  int64_t of_axis[2];
};

}  // namespace matchops

namespace pybind11::detail {

// These read their tuples through the C API, as pybind11's own casters take microseconds.
inline bool load_integers(PyObject* source, int64_t* to, Py_ssize_t least, Py_ssize_t most) {
  if (!PyTuple_Check(source) && !PyList_Check(source)) return false;
  const Py_ssize_t count = PySequence_Fast_GET_SIZE(source);
  if (count < least || count > most) return false;
  for (Py_ssize_t i = 0; i < count; ++i) {
    to[i] = PyLong_AsLongLong(PySequence_Fast_GET_ITEM(source, i));
    if (to[i] == -1 && PyErr_Occurred()) throw error_already_set();
  }
  return true;
}

// Null unless it is a tuple of that length.
inline PyObject** items_of(PyObject* source, Py_ssize_t count) {
  const bool fits = PyTuple_Check(source) && PyTuple_GET_SIZE(source) == count;
  return fits ? PySequence_Fast_ITEMS(source) : nullptr;
}

// From None or (address, (dtype, sizes, strides)).
template <>
struct type_caster<matchops::Tensor> {
  PYBIND11_TYPE_CASTER(matchops::Tensor, const_name("Tensor"));

  bool load(handle source, bool) {
    if (source.is_none()) return true;
    PyObject** both = items_of(source.ptr(), 2);
    PyObject** fields = both ? items_of(both[1], 3) : nullptr;
    if (!fields) return false;
    value.data = PyLong_AsVoidPtr(both[0]);
    value.dtype = matchops::DType(PyLong_AsLong(fields[0]));
    return load_integers(fields[1], value.size, 0, matchops::Tensor::kMaxDims) &&
           load_integers(fields[2], value.stride, 0, matchops::Tensor::kMaxDims);
  }
};

template <>
struct type_caster<matchops::Pair> {
  PYBIND11_TYPE_CASTER(matchops::Pair, const_name("tuple[int, int]"));

  bool load(handle source, bool) { return load_integers(source.ptr(), value.of_axis, 2, 2); }
};

}  // namespace pybind11::detail

namespace matchops {

// Exposes `function` as name(device, stream, threads, allocate, *arguments). It runs without the
// GIL and with its device current. `allocate(device, bytes)` returns an owner and its address.
template <class... Args>
void bind(pybind11::module_& module, const char* name, void (*function)(const Context&, Args...)) {
  module.def(name, [function](int device, uintptr_t stream, int threads, pybind11::handle allocate,
                              Args... args) {
    std::map<const void*, pybind11::object> owners;
    const auto scratch = [&](int64_t bytes) {
      const pybind11::gil_scoped_acquire gil;
      const pybind11::tuple block = allocate(device, bytes);
      void* address = reinterpret_cast<void*>(block[1].cast<uintptr_t>());
      owners[address] = block[0];
      return address;
    };
    const auto release = [&](const void* block) {
      const pybind11::gil_scoped_acquire gil;
      owners.erase(block);
    };
    const Context context{device, reinterpret_cast<void*>(stream), threads, std::ref(scratch),
                          release};
    const pybind11::gil_scoped_release no_gil;
#ifdef MATCHOPS_WITH_CUDA
    const cuda::DeviceGuard guard(device);
#endif
    function(context, args...);
  });
}

// Calls the run_on_cpu or the run_on_cuda of the problem's namespace.
template <class Problem>
void run_on_device(const Context& context, const Problem& problem) {
#ifdef MATCHOPS_WITH_CUDA
  if (context.on_cuda()) return run_on_cuda(context, problem);
#endif
  run_on_cpu(context, problem);
}

using Binder = void (*)(pybind11::module_&);

inline std::vector<Binder>& binders() {
  static std::vector<Binder> all;
  return all;
}

}  // namespace matchops

// Opens a function that module.cpp calls at import.
#define MATCHOPS_BINDINGS(module)                                             \
  static void add_bindings(pybind11::module_&);                               \
  static const bool added = (matchops::binders().push_back(add_bindings), 1); \
  static void add_bindings(pybind11::module_& module)
