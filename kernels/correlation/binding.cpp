#include <array>

#include "common/binding.h"
#include "correlation/params.h"

namespace matchops::correlation {
namespace {

using Pair = std::array<int64_t, 2>;

// patch_size, kernel_size, stride, padding, dilation and patch_dilation, each as (height, width).
using Geometry = std::array<Pair, 6>;

Problem describe(const Tensor& volume, const Tensor& first, const Tensor& second,
                 const Geometry& geometry, double scale) {
  const auto axis = [&](int i) {
    const auto& [patch, kernel, stride, padding, dilation, patch_dilation] = geometry;
    return Axis{second.size[2 + i], patch[i],    patch_dilation[i], -((patch[i] - 1) / 2),
                volume.size[2 + i], -padding[i], stride[i],         kernel[i],
                dilation[i]};
  };
  return {second.size[0],  second.size[1], axis(0),         axis(1), scale,
          Map::of(volume), Map::of(first), Map::of(second), {},      {}};
}

void run_forward(const Context& context, Tensor volume, Tensor first, Tensor second,
                 Geometry geometry, double scale) {
  forward(context, describe(volume, first, second, geometry, scale));
}

void run_backward(const Context& context, Tensor grad_first, Tensor grad_second, Tensor volume,
                  Tensor first, Tensor second, Geometry geometry, double scale) {
  Problem problem = describe(volume, first, second, geometry, scale);
  problem.grad_first = Map::of(grad_first);
  problem.grad_second = Map::of(grad_second);
  backward(context, problem);
}

MATCHOPS_BINDINGS(module) {
  bind(module, "correlation", run_forward);
  bind(module, "correlation_backward", run_backward);
}

}  // namespace
}  // namespace matchops::correlation
