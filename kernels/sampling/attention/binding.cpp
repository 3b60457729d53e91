#include <pybind11/stl.h>

#include <numeric>

#include "common/binding.h"
#include "sampling/attention/params.h"

namespace matchops::attention {
namespace {

// From [B, Q, M, L, P, 2] and [B, Q, M, L, P], in which L and P may be one dimension.
sampling::Points points_of(const Tensor& location, const Tensor& weight) {
  // The stride of a dimension of size 1 means nothing.
  const auto query = [](const Tensor& t) {
    return int(t.size[1] > 1 ? t.stride[1] : t.size[0] > 1 ? t.stride[0] : 0);
  };
  const auto head = [](const Tensor& t) { return int(t.size[2] > 1 ? t.stride[2] : 0); };
  return {location.data,   weight.data,    location.dtype, weight.dtype,
          query(location), head(location), query(weight),  head(weight)};
}

// `counts` has each level's points, or is empty if L and P are two dimensions.
Problem problem_of(const Tensor& value, const Tensor& location, const Tensor& weight,
                   const Tensor& shapes, bool softmax, std::vector<int64_t> counts) {
  if (counts.empty()) counts.assign(weight.size[3], weight.size[4]);
  Problem p{};
  p.batch = value.size[0];
  p.cells = int(value.size[1]);
  p.groups = int(value.size[2]);
  p.channels = int(value.size[3]);
  p.queries = int(weight.size[1]);
  p.shapes.count = int(counts.size());
  p.shapes.unchecked = static_cast<const int64_t*>(shapes.data);
  p.level_points = LevelPoints(counts);
  p.points = int(std::accumulate(counts.begin(), counts.end(), int64_t{}));
  p.softmax = softmax;
  p.dtype = value.dtype;
  p.value = value.data;
  p.in = points_of(location, weight);
  return p;
}

// The levels' shapes are in the tensor `shapes`, on a GPU, or else in `sizes`.
template <class Params>
void run(const Context& context, Params p, std::vector<int64_t> sizes) {
  if (p.shapes.unchecked) sizes.clear();
#ifdef MATCHOPS_WITH_CUDA
  if (context.on_cuda()) return run_on_cuda(context, p, sizes);
#endif
  std::vector<Level> levels;
  p.shapes.unchecked = sizes.data();
  p.shapes.for_each(p.cells, [&](int, const Level& level) { levels.push_back(level); });
  p.levels = levels.data();
  run_on_cpu(context, p);
}

void run_forward(const Context& context, Tensor value, Tensor location, Tensor weight,
                 Tensor shapes, Tensor out, std::vector<int64_t> sizes, bool softmax,
                 std::vector<int64_t> counts) {
  run(context,
      ForwardParams{problem_of(value, location, weight, shapes, softmax, counts), out.data},
      std::move(sizes));
}

void run_backward(const Context& context, Tensor value, Tensor location, Tensor weight,
                  Tensor shapes, Tensor grad_out, Tensor grad_value, Tensor grad_location,
                  Tensor grad_weight, std::vector<int64_t> sizes, bool softmax,
                  std::vector<int64_t> counts, bool deterministic) {
  BackwardParams p{problem_of(value, location, weight, shapes, softmax, counts)};
  p.grad_out = grad_out.data;
  p.grad_value = grad_value.data;
  p.grad = points_of(grad_location, grad_weight);
  p.deterministic = deterministic;
  run(context, p, std::move(sizes));
}

MATCHOPS_BINDINGS(module) {
  bind(module, "attention", run_forward);
  bind(module, "attention_backward", run_backward);
}

}  // namespace
}  // namespace matchops::attention
