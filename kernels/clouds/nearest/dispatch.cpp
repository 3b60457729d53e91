// Launches the CUDA kernels, which serve every problem.
#include "clouds/nearest/strategies.h"
#include "common/arena.h"

#ifdef MATCHOPS_WITH_CUDA
namespace matchops::nearest {
namespace {

template <class W>
void run(const Context& context, const ForwardParams& p) {
  Tiles<W> tiles{p, {ceil_div(p.side[0].size, kTile), ceil_div(p.side[1].size, kTile)}};
  const int64_t count = p.batch * (tiles.count[0] + tiles.count[1]), places = count * kTile;
  W* distances;
  Arena::allocate(context, [&](Arena& arena) {
    arena.take(tiles.entries, places);
    arena.take(tiles.boxes, count);
    arena.take(tiles.keys, places);
    arena.take(tiles.progress, p.batch);
    arena.take(distances, p.cost ? places : 0);
  });
  if (p.cost) tiles.p.distance = distances;
  sort_into_tiles(context, tiles);
  search_tiles(context, tiles);
}

}  // namespace

void run_on_cuda(const Context& context, const ForwardParams& p) {
  p.dispatch([&](auto type) { run<decltype(type)>(context, p); });
}

}  // namespace matchops::nearest
#endif
