// matchops._C. Operators add their own entry points through MATCHOPS_BINDINGS.
#include <pybind11/stl.h>

#include <map>

#include "common/binding.h"
#include "common/cpu.h"

namespace py = pybind11;
using namespace matchops;

namespace {

// The scratch memory of one run, from take(bytes, stream) until give_back(address). It is made and
// destroyed with the GIL, and used without.
class Scratch {
 public:
  Scratch(py::handle take, py::handle give_back, py::handle stream)
      : take_(take), give_back_(give_back), stream_(stream) {}

  ~Scratch() {
    const py::error_scope pending;
    for (const auto& [_, address] : blocks_) {
      PyObject* result = PyObject_CallOneArg(give_back_.ptr(), address.ptr());
      result ? Py_DecRef(result) : PyErr_WriteUnraisable(give_back_.ptr());
    }
  }

  void* borrow(int64_t bytes) {
    if (bytes == 0) return nullptr;
    const py::gil_scoped_acquire gil;
    const py::object address = take_(bytes, stream_);
    return blocks_.emplace(PyLong_AsVoidPtr(address.ptr()), address).first->first;
  }

  void release(const void* block) {
    const py::gil_scoped_acquire gil;
    if (const auto held = blocks_.extract(const_cast<void*>(block))) give_back_(held.mapped());
  }

 private:
  py::handle take_, give_back_, stream_;
  std::map<void*, py::object> blocks_;
};

void check_signals() {
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals()) throw py::error_already_set();
}

// Without the GIL, and with the device current.
void run(const Call& call, const py::list& addresses, int device, const py::int_& stream,
         int threads, py::handle take, py::handle give_back) {
  void* data[Call::kMaxAddresses] = {};
  for (int i = 0; i < std::min<int>(addresses.size(), Call::kMaxAddresses); ++i) {
    data[i] = PyLong_AsVoidPtr(PyList_GET_ITEM(addresses.ptr(), i));
  }
  Scratch scratch(take, give_back, stream);
  const Context context{limits().dry_run ? 0 : device,
                        PyLong_AsVoidPtr(stream.ptr()),
                        threads,
                        [&](int64_t bytes) { return scratch.borrow(bytes); },
                        [&](const void* block) { scratch.release(block); },
                        check_signals};
  const py::gil_scoped_release no_gil;
#ifdef MATCHOPS_WITH_CUDA
  const cuda::DeviceGuard guard(device);
#endif
  call.function(context, data);
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  py::class_<Call>(module, "Call", py::module_local()).def("run", run);
  module.def("cpu_vector_bytes", &cpu::vector_bytes);
  module.def("recorded", &recorded);
  module.def("set_limits", [](int shared_memory, int multiprocessors, int cuda_arch, int cpu_vector,
                              int indices) {
    limits().shared_memory = shared_memory;
    limits().multiprocessors = multiprocessors;
    limits().cuda_arch = cuda_arch;
    limits().cpu_vector = cpu_vector;
    limits().indices = std::min(indices, 1 << 30);
  });
#ifdef MATCHOPS_WITH_CUDA
  module.def("set_dry_run", [](bool on) { limits().dry_run = on; });
  module.def("take_dry_launches", &take_dry_launches);
  module.attr("cuda_version") = cuda::runtime_version();
  module.attr("cuda_architectures") = cuda::architectures();
  module.def("cuda_arch", [](int device) {
    const cuda::DeviceGuard guard(device);
    return cuda::device_info(device).arch;
  });
  module.def("cuda_shared_memory", [](int device) {
    const cuda::DeviceGuard guard(device);
    return cuda::device_info(device).shared_memory;
  });
#else
  module.attr("cuda_version") = py::none();
  module.attr("cuda_architectures") = "";
#endif
  for (const Binder binder : binders()) binder(module);
}
