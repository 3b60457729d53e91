#include "common/binding.h"
#include "matching/correlation/params.h"

namespace matchops::correlation {
namespace {

// Computes `volume` if neither gradient is given, and otherwise the gradients from it.
void run(const Context& context, Tensor volume, Tensor first, Tensor second, Tensor grad_first,
         Tensor grad_second, Pair patch, Pair kernel, Pair stride, Pair padding, Pair dilation,
         Pair patch_dilation, double scale) {
  const auto axis = [&](int i) {
    Axis a;
    a.size = second.size[2 + i];
    a.patch = patch.of_axis[i];
    a.step = patch_dilation.of_axis[i];
    a.origin = -((a.patch - 1) / 2);
    a.cells = volume.size[2 + i];
    a.start = -padding.of_axis[i];
    a.stride = stride.of_axis[i];
    a.taps = kernel.of_axis[i];
    a.tap_step = dilation.of_axis[i];
    return a;
  };
  const Problem problem{second.size[0],
                        second.size[1],
                        axis(0),
                        axis(1),
                        scale,
                        Map::of(volume),
                        Map::of(first),
                        Map::of(second),
                        Map::of(grad_first),
                        Map::of(grad_second)};
  grad_first.data || grad_second.data ? backward(context, problem) : forward(context, problem);
}

MATCHOPS_BINDINGS(module) { bind(module, "correlation", run); }

}  // namespace
}  // namespace matchops::correlation
