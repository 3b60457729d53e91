#include "common/binding.h"
#include "matching/correlation/params.h"

namespace matchops::correlation {
namespace {

Problem problem_of(const Tensor& first, const Tensor& second, const Tensor& volume, Pair patch,
                   Pair kernel, Pair stride, Pair padding, Pair dilation, Pair patch_dilation,
                   double scale) {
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
  return {second.size[0], second.size[1], axis(0), axis(1), scale, Map::of(first), Map::of(second)};
}

void run_forward(const Context& context, Tensor first, Tensor second, Tensor out, Pair patch,
                 Pair kernel, Pair stride, Pair padding, Pair dilation, Pair patch_dilation,
                 double scale) {
  const Problem problem = problem_of(first, second, out, patch, kernel, stride, padding, dilation,
                                     patch_dilation, scale);
  forward(context, {problem, Map::of(out)});
}

void run_backward(const Context& context, Tensor first, Tensor second, Tensor grad_out,
                  Tensor grad_first, Tensor grad_second, Pair patch, Pair kernel, Pair stride,
                  Pair padding, Pair dilation, Pair patch_dilation, double scale) {
  const Problem problem = problem_of(first, second, grad_out, patch, kernel, stride, padding,
                                     dilation, patch_dilation, scale);
  backward(context, {problem, Map::of(grad_out), Map::of(grad_first), Map::of(grad_second)});
}

MATCHOPS_BINDINGS(module) {
  bind(module, "correlation", run_forward);
  bind(module, "correlation_backward", run_backward);
}

}  // namespace
}  // namespace matchops::correlation
