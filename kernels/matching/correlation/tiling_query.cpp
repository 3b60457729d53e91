// Lets tests ask, without a GPU, which tiling a described card would get.
#include <pybind11/stl.h>

#include "common/binding.h"
#include "matching/correlation/choose_tiling.h"

namespace matchops::correlation {
namespace {

// A block's threads and bytes of shared memory, for a square patch and a kernel of one tap.
// `gathers` is the number of gradients, and 0 for the forward pass.
std::optional<std::pair<int, int>> query(int arch, int multiprocessors, int shared_memory,
                                         int batch, int channels, int height, int width, int patch,
                                         int step, int element, int gathers, bool channels_last) {
  const auto axis = [&](int size) {
    Axis a{};
    a.size = a.cells = size;
    a.patch = patch;
    a.step = step;
    a.origin = -((patch - 1) / 2);
    a.stride = a.taps = a.tap_step = 1;
    return a;
  };
  const Layout layout = channels_last ? Layout::channels_last : Layout::planar;
  const cuda::DeviceInfo device{arch, multiprocessors, shared_memory};
  const auto tiling = choose_tiling(
      {batch, channels, axis(height), axis(width), element, element, gathers, layout, 0, device});
  if (!tiling) return {};
  return {{32 * tiling->warps, tiling->shared_memory}};
}

MATCHOPS_BINDINGS(module) { module.def("correlation_tiling", query); }

}  // namespace
}  // namespace matchops::correlation
