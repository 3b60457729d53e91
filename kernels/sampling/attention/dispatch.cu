// Chooses the strategies, and deals with shapes that only the device knows.
#include "sampling/attention/params.h"
#include "sampling/shared/scatter.cuh"

namespace matchops::attention {
namespace {

__global__ void levels_kernel(const __grid_constant__ Problem p) {
  ptx::await_previous_kernel();
  Level* levels = const_cast<Level*>(p.levels);
  if (p.shapes.for_each(p.cells, [&](int l, const Level& level) { levels[l] = level; })) return;
  for (int l = 0; l < p.shapes.count; ++l) levels[l] = {};
}

void run_general(const Context& context, Problem p) {
  p.levels = static_cast<Level*>(context.scratch(p.shapes.count * sizeof(Level)));
  cuda::launch(context, "attention.levels", levels_kernel, {1, 1}, p);
  p.backward() ? general_point_gradients(context, p) : general_forward(context, p);
}

// The output or the points' gradients, and then that of the value.
void run_in_parts(const Context& context, const Problem& p, int bins) {
  void* softmax = p.grad_value ? sampling::allocate_softmax(context, p) : nullptr;
  if (suits_records(context, p) && p.wants_point_gradients()) {
    through_records(context, p, softmax);
  } else {
    if (!p.backward() || p.wants_point_gradients()) run_general(context, p);
    if (softmax) sampling::find_softmax(context, p, softmax);
  }
  if (p.grad_value) value_gradient(context, p, bins, softmax);
}

// Fills the results with NaN if the shapes are not valid. All bits set is that in every dtype.
struct Spoil {
  Shapes shapes;
  int cells;
  void* results[3];
  int64_t bytes[3];
};

__global__ void spoil_kernel(const __grid_constant__ Spoil args) {
  ptx::await_previous_kernel();
  if (args.shapes.for_each(args.cells, [](int, const Level&) {})) return;
  for (int i = 0; i < 3; ++i) {
    cuda::for_each_item(args.results[i] ? args.bytes[i] / 2 : 0, [&](int64_t item) {
      static_cast<uint16_t*>(args.results[i])[item] = 0xffff;
    });
  }
}

void spoil_if_invalid(const Context& context, const Problem& p) {
  const int64_t planes = p.batch * p.groups, points = planes * p.queries * p.points;
  const Spoil args{
      p.shapes,
      p.cells,
      {p.backward() ? p.grad_value : p.out, p.grad.offset, p.grad.weight},
      {planes * (p.backward() ? p.cells : p.queries) * p.channels * size_of(p.dtype),
       2 * points * size_of(p.grad.offset_dtype), points * size_of(p.grad.weight_dtype)}};
  cuda::launch(context, "attention.spoil", spoil_kernel, {32, 256}, args);
}

}  // namespace

void run_on_cuda(const Context& context, Problem p, const std::vector<int64_t>& sizes) {
  const bool checked = !p.shapes.unchecked;
  int bins = 0;
  if (checked) {
    Shapes{p.shapes.count, sizes.data()}.for_each(p.cells, [&](int l, const Level& level) {
      if (l < Shapes::kMostInline) p.shapes.checked[l] = level;
      bins += (level.height + 1) * scatter::Layer::bins_across(level.width);
    });
    if (p.shapes.count > Shapes::kMostInline) {
      p.shapes.unchecked = cuda::upload(context, sizes.data(), sizes.size());
    }
  }
  if (!p.backward() && suits_records(context, p)) return through_records(context, p);
  suits_regions(context, p) ? through_regions(context, p) : run_in_parts(context, p, bins);
  if (!checked) spoil_if_invalid(context, p);
}

}  // namespace matchops::attention
