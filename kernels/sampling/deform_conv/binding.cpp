#include "common/binding.h"
#include "sampling/deform_conv/strategies.h"

#ifdef MATCHOPS_WITH_CUDA
namespace matchops::deform_conv {
namespace {

// `out` may be its gradient, as only its size counts.
Problem problem_of(const Tensor& input, const Tensor& offset, const Tensor& weight,
                   const Tensor& mask, const Tensor& out, Pair stride, Pair padding,
                   Pair dilation) {
  const auto axis = [&](int i) {
    return Axis{int(input.size[2 + i]), int(out.size[2 + i]),     int(weight.size[2 + i]),
                int(stride.of_axis[i]), int(dilation.of_axis[i]), int(padding.of_axis[i])};
  };
  return {input.size[0],
          int(input.size[1]),
          int(weight.size[0]),
          int(input.size[1] / weight.size[1]),
          int(offset.size[1] / (2 * weight.size[2] * weight.size[3])),
          axis(0),
          axis(1),
          Map::of(input),
          Map::of(offset),
          Map::of(weight),
          Map::of(mask)};
}

void run_forward(const Context& context, Tensor input, Tensor offset, Tensor weight, Tensor mask,
                 Tensor bias, Tensor out, Pair stride, Pair padding, Pair dilation) {
  const Problem problem = problem_of(input, offset, weight, mask, out, stride, padding, dilation);
  run_on_cuda(context, ForwardParams{problem, bias.data, bias.stride[0], Map::of(out)});
}

void run_backward(const Context& context, Tensor input, Tensor offset, Tensor weight, Tensor mask,
                  Tensor grad_out, Tensor grad_input, Tensor grad_offset, Tensor grad_weight,
                  Tensor grad_mask, Pair stride, Pair padding, Pair dilation, bool deterministic) {
  run_on_cuda(context, BackwardParams{problem_of(input, offset, weight, mask, grad_out, stride,
                                                 padding, dilation),
                                      Map::of(grad_out), Map::of(grad_input), Map::of(grad_offset),
                                      Map::of(grad_weight), Map::of(grad_mask), deterministic});
}

MATCHOPS_BINDINGS(module) {
  bind(module, "deform_conv", run_forward);
  bind(module, "deform_conv_backward", run_backward);
  module.def("deform_conv_part_channels", [](int dtype, int of_weight_group, int of_offset_group) {
    return Tiling::part_channels_of(DType(dtype), of_weight_group, of_offset_group);
  });
  module.def("deform_conv_shared_memory",
             [](int dtype, int outputs) { return column_gradient_bytes(DType(dtype), outputs); });
}

}  // namespace
}  // namespace matchops::deform_conv
#endif
