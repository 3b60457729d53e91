#include "common/binding.h"
#include "matching/lookup/params.h"
#include "matching/lookup/pooling.h"

namespace matchops::lookup {
namespace {

// From [B, C, S], or from [B, C, H, W] with evenly spaced cells.
Map row_of(const Tensor& t) {
  Map map = Map::of(t);
  map.x = t.size[3] > 1 ? t.stride[3] : t.size[2] > 1 ? t.stride[2] : 0;
  map.y = 0;
  return map;
}

void run(const Context& context, Tensor volume, Tensor first, Tensor second, Tensor coords,
         Tensor grad_first, Tensor grad_second, Tensor grad_coords, Pair size, int levels,
         int radius, double scale, bool x_major, bool add_first, bool add_second) {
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
  p.volume = Map::of(volume);
  p.grad_first = Map::of(grad_first);
  p.grad_second = row_of(grad_second);
  p.grad_coords = Map::of(grad_coords);
  p.add_first = add_first;
  p.add_second = add_second;
  run_on_device(context, p);
}

void pool(const Context& context, Tensor map, Tensor cells, int levels, bool backward) {
  run_on_device(context, Pooling{Levels::of(map.size[2], map.size[3], levels), map.size[0],
                                 int(map.size[1]), backward, Map::of(map), row_of(cells)});
}

MATCHOPS_BINDINGS(module) {
  bind(module, "lookup", run);
  bind(module, "lookup_pool", pool);
}

}  // namespace
}  // namespace matchops::lookup
