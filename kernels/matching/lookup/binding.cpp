#include "common/binding.h"
#include "matching/lookup/params.h"
#include "matching/lookup/pooling.h"
#include "matching/shared/repack.h"

namespace matchops::lookup {
namespace {

// Views a [B, C, S] tensor, or a [B, C, H, W] one with evenly spaced cells, as a single row.
Map row_of(const Tensor& t) {
  Map map = Map::of(t);
  map.x = t.size[3] > 1 ? t.stride[3] : t.size[2] > 1 ? t.stride[2] : 0;
  map.y = 0;
  return map;
}

Problem problem_of(const Tensor& first, const Tensor& second, const Tensor& coords, Pair size,
                   int levels, int radius, double scale, bool x_major) {
  Problem p{Levels::of(size.of_axis[0], size.of_axis[1], levels)};
  p.batch = first.size[0];
  p.channels = int(first.size[1]);
  p.height = int(first.size[2]);
  p.width = int(first.size[3]);
  p.radius = radius;
  p.x_major = x_major;
  p.scale = scale;
  p.first = Map::of(first);
  p.second = row_of(second);
  p.coords = Map::of(coords);
  return p;
}

void run_forward(const Context& context, Tensor first, Tensor second, Tensor coords, Tensor out,
                 Pair size, int levels, int radius, double scale, bool x_major) {
  const Problem problem = problem_of(first, second, coords, size, levels, radius, scale, x_major);
  run_on_device(context, ForwardParams{problem, Map::of(out)});
}

void run_backward(const Context& context, Tensor first, Tensor second, Tensor coords,
                  Tensor grad_out, Tensor grad_first, Tensor grad_second, Tensor grad_coords,
                  Pair size, int levels, int radius, double scale, bool x_major) {
  const Problem problem = problem_of(first, second, coords, size, levels, radius, scale, x_major);
  run_on_device(context, BackwardParams{problem, Map::of(grad_out), Map::of(grad_first),
                                        row_of(grad_second), Map::of(grad_coords)});
}

void run_sum(const Context& context, Tensor first, Tensor second, Tensor grad_first,
             Tensor grad_second, std::vector<Tensor> lookups, Pair size, int levels, int radius,
             double scale, bool x_major, bool add) {
  const Problem problem = problem_of(first, second, {}, size, levels, radius, scale, x_major);
  run_on_device(context, SumParams{problem, Lookups::of(lookups), Map::of(grad_first),
                                   row_of(grad_second), add});
}

template <bool kBackward>
void pool(const Context& context, Tensor map, Tensor cells, int levels) {
  run_on_device(context, Pooling{Levels::of(map.size[2], map.size[3], levels), map.size[0],
                                 int(map.size[1]), kBackward, Map::of(map), row_of(cells)});
}

MATCHOPS_BINDINGS(module) {
  bind(module, "lookup", run_forward);
  bind(module, "lookup_backward", run_backward);
  bind(module, "lookup_sum", run_sum);
  bind(module, "lookup_pool", pool<false>);
  bind(module, "lookup_pool_backward", pool<true>);
#ifdef MATCHOPS_WITH_CUDA
  bind(module, "copy_channels_last", cuda::copy_channels_last);
#endif
}

}  // namespace
}  // namespace matchops::lookup
