// Chooses among the CUDA strategies.
#include "common/device.h"
#include "sampling/attention/strategies.h"
#include "sampling/shared/query_softmax.h"

#ifdef MATCHOPS_WITH_CUDA
namespace matchops::attention {
namespace {

// Gives the kernels the shapes that the host knows: in their arguments, or if many in memory.
void pass_shapes(const Context& context, Shapes& shapes, int cells,
                 const std::vector<int64_t>& sizes) {
  if (shapes.count > Shapes::kMaxInline) {
    shapes.unchecked = cuda::upload(context, sizes.data(), sizes.size());
    return;
  }
  Shapes{shapes.count, sizes.data()}.for_each(
      cells, [&](int l, const Level& level) { shapes.checked[l] = level; });
}

void backward_in_regions(const Context& context, BackwardParams p) {
  if (p.channels > kChunk && p.wants_point_gradients()) {
    records_point_gradients(context, p, nullptr);
    p.grad = {};
  }
  regions_backward(context, p);
}

// The points' gradients, and then that of the value.
void backward_in_two_steps(const Context& context, BackwardParams p, bool records,
                           const std::vector<int64_t>& sizes) {
  void* softmax = p.grad_value ? sampling::allocate_softmax(context, p) : nullptr;
  if (records && p.wants_point_gradients()) {
    records_point_gradients(context, p, softmax);
  } else {
    if (p.wants_point_gradients()) {
      p.levels = find_levels(context, p);
      general_point_gradients(context, p);
    }
    if (softmax) sampling::find_softmax(context, p, softmax);
  }
  if (p.grad_value) value_gradient(context, p, sizes, softmax);
}

}  // namespace

void run_on_cuda(const Context& context, ForwardParams p, const std::vector<int64_t>& sizes) {
  if (!sizes.empty()) pass_shapes(context, p.shapes, p.cells, sizes);
  // This kernel writes NaN by itself if the shapes are not valid.
  if (p.in_vectors() && suits_records(context, p)) return records_forward(context, p);
  p.levels = find_levels(context, p);
  general_forward(context, p);
  if (sizes.empty()) fill_nan_if_invalid(context, p);
}

void run_on_cuda(const Context& context, BackwardParams p, const std::vector<int64_t>& sizes) {
  if (!sizes.empty()) pass_shapes(context, p.shapes, p.cells, sizes);
  const bool records = p.in_vectors() && suits_records(context, p);
  if (records && suits_regions(context, p)) {
    backward_in_regions(context, p);
  } else {
    backward_in_two_steps(context, p, records, sizes);
  }
  if (sizes.empty()) fill_nan_if_invalid(context, p);
}

}  // namespace matchops::attention
#endif
