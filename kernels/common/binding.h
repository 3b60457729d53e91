// The C++ half of the bridge to ops/_native.py. An operator's binding.cpp includes this and lists
// its entry points in a MATCHOPS_BINDINGS block.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <vector>

#include "common/context.h"
#include "common/tensor.h"

#ifdef MATCHOPS_WITH_CUDA
#include "common/device.h"
#endif

namespace pybind11::detail {

// From None or (address, dtype, sizes, strides).
template <>
struct type_caster<matchops::Tensor> {
  PYBIND11_TYPE_CASTER(matchops::Tensor, const_name("Tensor"));

  bool load(handle source, bool) {
    if (source.is_none()) return true;
    const auto fields = source.cast<tuple>();
    const auto sizes = fields[2].cast<tuple>(), strides = fields[3].cast<tuple>();
    if (sizes.size() > matchops::Tensor::kMaxDims) return false;
    value.data = reinterpret_cast<void*>(fields[0].cast<uintptr_t>());
    value.dtype = matchops::DType(fields[1].cast<int>());
    for (size_t dim = 0; dim < sizes.size(); ++dim) {
      value.size[dim] = sizes[dim].cast<int64_t>();
      value.stride[dim] = strides[dim].cast<int64_t>();
    }
    return true;
  }
};

}  // namespace pybind11::detail

namespace matchops {

// Exposes `function` as name(device, stream, threads, allocate, *arguments). It runs without the
// GIL and with its device current. `allocate(bytes)` returns an owner and the address it owns.
template <class... Args>
void bind(pybind11::module_& module, const char* name, void (*function)(const Context&, Args...)) {
  module.def(name, [function](int device, uintptr_t stream, int threads, pybind11::handle allocate,
                              Args... args) {
    std::vector<pybind11::object> owners;
    const auto scratch = [&](int64_t bytes) {
      const pybind11::gil_scoped_acquire gil;
      const pybind11::tuple block = allocate(bytes);
      owners.push_back(block[0]);
      return reinterpret_cast<void*>(block[1].cast<uintptr_t>());
    };
    const Context context{device, reinterpret_cast<void*>(stream), threads, scratch};
    const pybind11::gil_scoped_release no_gil;
#ifdef MATCHOPS_WITH_CUDA
    const cuda::DeviceGuard guard(device);
#endif
    function(context, args...);
  });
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
