// Chooses the strategies, and deals with shapes that only the device knows.
#include "attention/params.h"
#include "common/launch.cuh"

namespace matchops::attention {
namespace {

__global__ void levels_kernel(const __grid_constant__ Problem p) {
  ptx::await_previous_kernel();
  Level* levels = const_cast<Level*>(p.levels);
  if (p.shapes.for_each(p.cells, [&](int l, const Level& level) { levels[l] = level; })) return;
  for (int l = 0; l < p.shapes.count; ++l) levels[l] = {};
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
  if (checked && p.shapes.count > Shapes::kMostInline) {
    p.shapes.unchecked = cuda::upload(context, sizes.data(), sizes.size());
  } else {
    for (size_t i = 0; i < sizes.size(); ++i) p.shapes.checked[i / 2][i % 2] = int(sizes[i]);
  }
  const bool suits = suits_records(context, p);
  if (suits && !p.backward()) return through_records(context, p);
  if (!suits || p.grad_value) {
    p.levels = static_cast<Level*>(context.scratch(p.shapes.count * sizeof(Level)));
    cuda::launch(context, "attention.levels", levels_kernel, {1, 1}, p);
  }
  if (!p.backward()) general_forward(context, p);
  if (p.wants_point_gradients())
    suits ? through_records(context, p) : general_point_gradients(context, p);
  if (p.grad_value) value_gradient(context, p, sizes);
  if (!checked) spoil_if_invalid(context, p);
}

}  // namespace matchops::attention
