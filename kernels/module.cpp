// matchops._C. Operators add their own entry points through MATCHOPS_BINDINGS.
#include <pybind11/stl.h>

#include "common/binding.h"
#include "common/cpu.h"

namespace py = pybind11;
using namespace matchops;

PYBIND11_MODULE(_C, module) {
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
  module.attr("cuda_version") = cuda::runtime_version();
  module.attr("cuda_architectures") = MATCHOPS_CUDA_ARCHITECTURES;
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
