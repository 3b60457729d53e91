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

// With its channels in the order of the axes.
Field flow_of(const Tensor& t, int dims, bool xy) {
  Field field = field_of(t, dims);
  if (xy && field.data) {
    field = field.from(0, dims - 1);
    field.channel = -field.channel;
  }
  return field;
}

void forward(const Context& context, const Problem& p) {
#ifdef MATCHOPS_WITH_CUDA
  if (context.on_cuda()) return cuda_forward(context, p);
#endif
  cpu_forward(context, p);
}

// The gradients of a mean's flow and weight are made of value - out. On smooth data that is no
// larger than the error of a result in a half type, so the result is computed again in float32.
void recompute_in_float32(const Context& context, Problem& p) {
  const int64_t cells = p.batch * p.cells;
  const bool channels_last = p.value.quads;
  constexpr int kBytes = sizeof(float);
  p.totals = context.scratch(cells * sizeof(Totals<float>));
  p.out = {static_cast<char*>(context.scratch(cells * p.channels * kBytes)),
           DType::float32,
           int64_t{p.cells} * p.channels * kBytes,
           channels_last ? kBytes : p.cells * kBytes,
           channels_last ? p.channels * kBytes : kBytes,
           channels_last};
  forward(context, p);
}

void backward(const Context& context, Problem p) {
  if (p.totals && p.wants_geometry() && size_of(p.value.dtype) == 2)
    recompute_in_float32(context, p);
#ifdef MATCHOPS_WITH_CUDA
  if (context.on_cuda()) return cuda_backward(context, p);
#endif
  cpu_backward(context, p);
}

// Computes `out` and `totals`, or if `grad` is given the gradients from them.
void run(const Context& context, Tensor value, Tensor flow, Tensor weight, Tensor out,
         Tensor totals, Tensor grad, Tensor grad_value, Tensor grad_flow, Tensor grad_weight,
         int mode, bool nearest, double eps, bool xy, bool deterministic) {
  Problem p{};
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
  p.grad = field_of(grad, p.dims);
  p.grad_value = field_of(grad_value, p.dims);
  p.grad_flow = flow_of(grad_flow, p.dims, xy);
  p.grad_weight = field_of(grad_weight, p.dims);
  grad.data ? backward(context, p) : forward(context, p);
}

MATCHOPS_BINDINGS(module) { bind(module, "splat", run); }

}  // namespace
}  // namespace matchops::splat
