// Lets tests ask, without a GPU, which tiling a described card would get.
#include <pybind11/stl.h>

#include "common/binding.h"
#include "sampling/deform2d/tiling.h"

namespace matchops::deform2d {
namespace {

// A block's threads and bytes of shared memory, for a square kernel that keeps the map's size.
std::optional<std::pair<int, int>> query(int arch, int multiprocessors, int shared_memory,
                                         int batch, int height, int width, int groups, int channels,
                                         int kernel, int dtype, bool softmax, bool backward) {
  const auto axis = [&](int size) {
    Axis a{};
    a.size = a.cells = size;
    a.stride = a.dilation = 1;
    a.centre = (kernel - 1) / 2;
    a.reach = kernel - 1 - a.centre;
    return a;
  };
  alignas(16) static char gradient;  // only its presence counts
  Problem p{};
  p.batch = batch;
  p.groups = groups;
  p.channels = channels;
  p.y = axis(height);
  p.x = axis(width);
  p.points = p.skipped = kernel * kernel;
  p.kernel_height = Divisor(kernel);
  p.scale = p.exact_scale = 1;
  p.softmax = softmax;
  p.dtype = DType(dtype);
  if (backward) p.grad.offset = p.grad.weight = &gradient;
  const auto tiling = choose_tiling({arch, multiprocessors, shared_memory}, p);
  if (!tiling) return {};
  return {{tiling->threads, tiling->shared_memory}};
}

MATCHOPS_BINDINGS(module) { module.def("deform2d_tiling", query); }

}  // namespace
}  // namespace matchops::deform2d
