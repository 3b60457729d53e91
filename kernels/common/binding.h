// The C++ half of the bridge to ops/_runtime/native.py. An operator's binding.cpp includes this and
// lists its entry points in a MATCHOPS_BINDINGS block.
#pragma once

#include <pybind11/pybind11.h>

#include <functional>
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

// A tensor argument, whose address is that at `place` among those of a run. None has no place.
struct TensorArgument {
  Tensor tensor;
  int place = -1;
};

struct TensorArguments {
  std::vector<TensorArgument> each;
};

// An entry point with all its arguments but the tensors' addresses. module.cpp runs it.
struct Call {
  static constexpr int kMaxAddresses = 64;

  std::function<void(const Context&, void* const* addresses)> function;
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

// From None or (place, dtype, sizes, strides).
template <>
struct type_caster<matchops::TensorArgument> {
  PYBIND11_TYPE_CASTER(matchops::TensorArgument, const_name("TensorArgument"));

  bool load(handle source, bool) {
    if (source.is_none()) return true;
    PyObject** fields = items_of(source.ptr(), 4);
    if (!fields) return false;
    value.place = int(PyLong_AsLong(fields[0]));
    value.tensor.dtype = matchops::DType(PyLong_AsLong(fields[1]));
    return value.place < matchops::Call::kMaxAddresses &&
           load_integers(fields[2], value.tensor.size, 0, matchops::Tensor::kMaxDims) &&
           load_integers(fields[3], value.tensor.stride, 0, matchops::Tensor::kMaxDims);
  }
};

// From a list of those.
template <>
struct type_caster<matchops::TensorArguments> {
  PYBIND11_TYPE_CASTER(matchops::TensorArguments, const_name("list[TensorArgument]"));

  bool load(handle source, bool) {
    if (!PyList_Check(source.ptr())) return false;
    for (const handle item : source) value.each.push_back(item.cast<matchops::TensorArgument>());
    return true;
  }
};

template <>
struct type_caster<matchops::Pair> {
  PYBIND11_TYPE_CASTER(matchops::Pair, const_name("tuple[int, int]"));

  bool load(handle source, bool) { return load_integers(source.ptr(), value.of_axis, 2, 2); }
};

}  // namespace pybind11::detail

namespace matchops {

template <class Argument>
const Argument& placed(const Argument& argument, void* const*) {
  return argument;
}

inline Tensor placed(TensorArgument slot, void* const* addresses) {
  if (slot.place >= 0) slot.tensor.data = addresses[slot.place];
  return slot.tensor;
}

inline std::vector<Tensor> placed(const TensorArguments& slots, void* const* addresses) {
  std::vector<Tensor> tensors;
  for (const TensorArgument& slot : slots.each) tensors.push_back(placed(slot, addresses));
  return tensors;
}

// What Python passes for an entry point's argument.
template <class Argument>
using Passed = std::conditional_t<
    std::is_same_v<Argument, Tensor>, TensorArgument,
    std::conditional_t<std::is_same_v<Argument, std::vector<Tensor>>, TensorArguments, Argument>>;

// Exposes name(*arguments), which returns a Call of `function`.
template <class... Args>
void bind(pybind11::module_& module, const char* name, void (*function)(const Context&, Args...)) {
  module.def(name, [function](Passed<Args>... args) {
    return Call{[function, args...](const Context& context, void* const* addresses) {
      function(context, placed(args, addresses)...);
    }};
  });
}

// Calls the run_on_cpu or the run_on_cuda of the params' namespace.
template <class Params>
void run_on_device(const Context& context, const Params& params) {
#ifdef MATCHOPS_WITH_CUDA
  if (context.on_cuda()) return run_on_cuda(context, params);
#endif
  run_on_cpu(context, params);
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
