#include "common/binding.h"
#include "matching/disparity/params.h"

namespace matchops::disparity {
namespace {

Problem problem_of(const Tensor& left, const Tensor& right, const Tensor& volume, double scale) {
  const int groups = int(volume.size[1]);
  return {left.size[0],
          groups,
          int(left.size[1] / groups),
          int(volume.size[2]),
          int(left.size[2]),
          int(left.size[3]),
          scale,
          Map::of(left),
          Map::of(right)};
}

void run_forward(const Context& context, Tensor left, Tensor right, Tensor out, double scale) {
  run_on_device(context, ForwardParams{problem_of(left, right, out, scale), Volume::of(out)});
}

void run_backward(const Context& context, Tensor left, Tensor right, Tensor grad_out,
                  Tensor grad_left, Tensor grad_right, double scale) {
  run_on_device(context,
                BackwardParams{problem_of(left, right, grad_out, scale), Volume::of(grad_out),
                               Map::of(grad_left), Map::of(grad_right)});
}

MATCHOPS_BINDINGS(module) {
  bind(module, "disparity_volume", run_forward);
  bind(module, "disparity_volume_backward", run_backward);
}

}  // namespace
}  // namespace matchops::disparity
