#include "common/binding.h"
#include "sampling/deform2d/params.h"

namespace matchops::deform2d {
namespace {

// From [B, Ho, Wo, G, K, 2] and [B, Ho, Wo, G, K], or from one packed [B, Ho, Wo, >= 3 * G * K].
Points points_of(const Tensor& offset, const Tensor& weight, bool packed, int points) {
  // The stride of a dimension of size 1 means nothing.
  const auto pixel = [](const Tensor& t) {
    return int(t.stride[t.size[2] > 1 ? 2 : t.size[1] > 1]);
  };
  if (!packed) {
    return {offset.data,   weight.data,           offset.dtype,  weight.dtype,
            pixel(offset), int(offset.stride[3]), pixel(weight), int(weight.stride[3])};
  }
  if (!offset.data) return {};
  void* weights = static_cast<char*>(offset.data) + 2 * int64_t{points} * size_of(offset.dtype);
  return {offset.data,   weights,    offset.dtype,  offset.dtype,
          pixel(offset), 3 * points, pixel(offset), 3 * points};
}

int exact_scale(const Problem& p) {
  const int64_t reach = std::max(p.y.reach, p.x.reach);
  for (int scale = 1; scale <= 256 && scale * reach <= 1 << 27; scale *= 2) {
    if (p.scale == scale) return scale;
  }
  return 0;
}

// Without `weight`, `offset` is packed. `out` may be its gradient, as only its size counts.
Problem problem_of(const Tensor& value, const Tensor& offset, const Tensor& weight,
                   const Tensor& out, int groups, Pair kernel, Pair stride, Pair padding,
                   Pair dilation, double scale, bool softmax, bool remove_center) {
  const auto axis = [&](int i) {
    const int extent = int(dilation.of_axis[i] * (kernel.of_axis[i] - 1));
    Axis a;
    a.size = int(value.size[1 + i]);
    a.cells = int(out.size[1 + i]);
    a.stride = int(stride.of_axis[i]);
    a.dilation = int(dilation.of_axis[i]);
    a.centre = extent / 2;
    a.reach = extent - a.centre;
    a.origin = a.centre - int(padding.of_axis[i]);
    return a;
  };
  const int taps = int(kernel.of_axis[0] * kernel.of_axis[1]);
  Problem p{};
  p.batch = value.size[0];
  p.groups = groups;
  p.channels = int(value.size[3] / groups);
  p.y = axis(0);
  p.x = axis(1);
  p.columns = Divisor(p.x.cells);
  p.queries = p.y.cells * p.x.cells;
  p.cells = p.y.size * p.x.size;
  p.points = taps - remove_center;
  p.kernel_height = Divisor(kernel.of_axis[0]);
  p.skipped = remove_center ? taps / 2 : taps;
  p.scale = scale;
  p.float_scale = float(scale);
  p.exact_scale = exact_scale(p);
  p.softmax = softmax;
  p.dtype = value.dtype;
  p.value = value.data;
  p.in = points_of(offset, weight, !weight.data, p.points);
  return p;
}

void run_forward(const Context& context, Tensor value, Tensor offset, Tensor weight, Tensor out,
                 int groups, Pair kernel, Pair stride, Pair padding, Pair dilation, double scale,
                 bool softmax, bool remove_center) {
  const Problem problem = problem_of(value, offset, weight, out, groups, kernel, stride, padding,
                                     dilation, scale, softmax, remove_center);
  run_on_device(context, ForwardParams{problem, out.data});
}

void run_backward(const Context& context, Tensor value, Tensor offset, Tensor weight,
                  Tensor grad_out, Tensor grad_value, Tensor grad_offset, Tensor grad_weight,
                  int groups, Pair kernel, Pair stride, Pair padding, Pair dilation, double scale,
                  bool softmax, bool remove_center, bool deterministic) {
  BackwardParams p{problem_of(value, offset, weight, grad_out, groups, kernel, stride, padding,
                              dilation, scale, softmax, remove_center)};
  const bool packed = !weight.data;
  p.grad_out = grad_out.data;
  p.grad_value = grad_value.data;
  p.grad = points_of(grad_offset, grad_weight, packed, p.points);
  if (packed && grad_offset.data) p.grad_padding = int(offset.size[3] - 3 * groups * p.points);
  p.deterministic = deterministic;
  run_on_device(context, p);
}

MATCHOPS_BINDINGS(module) {
  bind(module, "deform2d", run_forward);
  bind(module, "deform2d_backward", run_backward);
}

}  // namespace
}  // namespace matchops::deform2d
