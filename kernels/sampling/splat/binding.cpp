#include "common/binding.h"
#include "sampling/splat/params.h"

namespace matchops::splat {
namespace {

Field field_of(const Tensor& t, int dims) {
  // The stride of a dimension of size 1 means nothing.
  const int bytes = size_of(t.dtype);
  const auto stride = [&](int dim) { return t.size[dim] > 1 ? t.stride[dim] * bytes : 0; };
  int last = 1 + dims;
  while (last > 2 && t.size[last] == 1) --last;
  Field field{static_cast<char*>(t.data), t.dtype, stride(0), int(stride(1)), int(stride(last))};
  field.quads = field.channel == bytes && t.size[1] % 4 == 0 && field.cell % (4 * bytes) == 0 &&
                field.batch % (4 * bytes) == 0 && aligned(t.data, 4 * bytes);
  return field;
}

// The flow, with its channels in the order of the axes.
Field flow_of(const Tensor& t, int dims, bool xy) {
  Field field = field_of(t, dims);
  if (xy && field.data) {
    field = field.from(0, dims - 1);
    field.channel = -field.channel;
  }
  return field;
}

// The gradients of a mean's flow and weight are made of value - out. On smooth data that is no
// larger than the error of a result in a half type, so the result is computed again in float32.
void recompute_in_float32(const Context& context, ForwardParams& p) {
  const int64_t cells = p.batch * p.cells;
  const bool channels_last = p.value.quads;
  constexpr int kBytes = sizeof(float);
  p.totals = context.scratch<Totals<float>>(cells);
  p.out = {context.scratch(cells * p.channels * kBytes), DType::float32,
           int64_t{p.cells} * p.channels * kBytes,       channels_last ? kBytes : p.cells * kBytes,
           channels_last ? p.channels * kBytes : kBytes, channels_last};
  run_on_device(context, p);
}

ForwardParams forward_params(const Tensor& value, const Tensor& flow, const Tensor& weight,
                             const Tensor& out, const Tensor& totals, int mode, bool nearest,
                             double eps, bool xy, bool deterministic) {
  ForwardParams p{};
  p.batch = value.size[0];
  p.channels = int(value.size[1]);
  p.dims = int(flow.size[1]);
  p.cells = 1;
  for (int axis = 0; axis < p.dims; ++axis) {
    p.size[axis] = Divisor(value.size[2 + axis]);
    p.cells *= p.size[axis].value;
  }
  p.mode = Mode(mode);
  p.softmax = is_exponential(p.mode);
  p.nearest = nearest;
  p.deterministic = deterministic;
  p.narrow_normaliser = {p.mode, eps};
  p.wide_normaliser = {p.mode, eps};
  p.value = field_of(value, p.dims);
  p.weight = field_of(weight, p.dims);
  p.flow = flow_of(flow, p.dims, xy);
  p.out = field_of(out, p.dims);
  p.totals = p.mode == Mode::sum ? nullptr : totals.data;
  return p;
}

void run_forward(const Context& context, Tensor value, Tensor flow, Tensor weight, Tensor out,
                 Tensor totals, int mode, bool nearest, double eps, bool xy, bool deterministic) {
  run_on_device(context, forward_params(value, flow, weight, out, totals, mode, nearest, eps, xy,
                                        deterministic));
}

void run_backward(const Context& context, Tensor value, Tensor flow, Tensor weight, Tensor out,
                  Tensor totals, Tensor grad_out, Tensor grad_value, Tensor grad_flow,
                  Tensor grad_weight, int mode, bool nearest, double eps, bool xy,
                  bool deterministic) {
  BackwardParams p{
      forward_params(value, flow, weight, out, totals, mode, nearest, eps, xy, deterministic)};
  p.grad_out = field_of(grad_out, p.dims);
  p.grad_value = field_of(grad_value, p.dims);
  p.grad_flow = flow_of(grad_flow, p.dims, xy);
  p.grad_weight = field_of(grad_weight, p.dims);
  if (p.totals && p.wants_geometry() && size_of(p.value.dtype) == 2)
    recompute_in_float32(context, p);
  run_on_device(context, p);
}

MATCHOPS_BINDINGS(module) {
  bind(module, "splat", run_forward);
  bind(module, "splat_backward", run_backward);
}

}  // namespace
}  // namespace matchops::splat
