// The kernels for level shapes that only the device knows.
#include "common/launch.cuh"
#include "sampling/attention/strategies.h"

namespace matchops::attention {
namespace {

struct LevelsArgs {
  Shapes shapes;
  int cells;
  Level* levels;
};

__global__ void levels_kernel(const __grid_constant__ LevelsArgs args) {
  ptx::await_previous_kernel();
  const auto write = [&](int l, const Level& level) { args.levels[l] = level; };
  if (args.shapes.for_each(args.cells, write)) return;
  for (int l = 0; l < args.shapes.count; ++l) write(l, {});
}

struct FillNanArgs {
  Shapes shapes;
  int cells;
  void* results[3];  // any may be null
  int64_t bytes[3];
};

// A number with all its bits set is a NaN in every dtype.
__global__ void fill_nan_kernel(const __grid_constant__ FillNanArgs args) {
  ptx::await_previous_kernel();
  if (args.shapes.for_each(args.cells, [](int, const Level&) {})) return;
  for (int i = 0; i < 3; ++i) {
    cuda::for_each_item(args.results[i] ? args.bytes[i] / 2 : 0, [&](int64_t item) {
      static_cast<uint16_t*>(args.results[i])[item] = 0xffff;
    });
  }
}

void fill_nan(const Context& context, const FillNanArgs& args) {
  cuda::launch(context, "attention.fill_nan", fill_nan_kernel, {32, 256}, args);
}

}  // namespace

const Level* find_levels(const Context& context, const Problem& p) {
  const LevelsArgs args{p.shapes, p.cells, context.scratch<Level>(p.shapes.count)};
  cuda::launch(context, "attention.levels", levels_kernel, {1, 1}, args);
  return args.levels;
}

void fill_nan_if_invalid(const Context& context, const ForwardParams& p) {
  fill_nan(context,
           {p.shapes, p.cells, {p.out}, {p.batch * p.queries * p.pitch() * size_of(p.dtype)}});
}

void fill_nan_if_invalid(const Context& context, const BackwardParams& p) {
  const int64_t points = p.batch * p.queries * p.groups * p.points;
  fill_nan(context,
           {p.shapes,
            p.cells,
            {p.grad_value, p.grad.offset, p.grad.weight},
            {p.batch * p.cells * p.pitch() * size_of(p.dtype),
             2 * points * size_of(p.grad.offset_dtype), points * size_of(p.grad.weight_dtype)}});
}

}  // namespace matchops::attention
