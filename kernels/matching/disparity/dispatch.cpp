// Chooses among the CUDA strategies.
#include <algorithm>

#include "matching/disparity/strategies.h"

#ifdef MATCHOPS_WITH_CUDA
namespace matchops::disparity {
namespace {

Access access_for(const Problem& p, const Volume& volume, std::initializer_list<Map> maps) {
  const auto all_have = [&](bool (Map::*vectors)(int) const) {
    return std::all_of(maps.begin(), maps.end(),
                       [&](const Map& map) { return !map.data || (map.*vectors)(kRun); });
  };
  if (p.width % kRun == 0 && volume.disparity % kRun == 0 && volume.groups.pixel_vectors(kRun) &&
      all_have(&Map::pixel_vectors)) {
    return Access::pixels;
  }
  const bool whole_runs = p.group_channels % kRun == 0;
  return whole_runs && all_have(&Map::channel_vectors) ? Access::channels : Access::elements;
}

}  // namespace

void run_on_cuda(const Context& context, const ForwardParams& p) {
  tiled_forward(context, p, access_for(p, p.out, {p.left, p.right}));
}

void run_on_cuda(const Context& context, const BackwardParams& p) {
  tiled_backward(context, p,
                 access_for(p, p.grad_out, {p.left, p.right, p.grad_left, p.grad_right}));
}

}  // namespace matchops::disparity
#endif
