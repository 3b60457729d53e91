// Launches the CUDA kernels, which serve every problem.
#include "clouds/nearest/strategies.h"

#ifdef MATCHOPS_WITH_CUDA
namespace matchops::nearest {
namespace {

template <class W>
void run(const Context& context, const ForwardParams& p) {
  SearchArgs<W> args{p, {p.batch, 2}};
  const int64_t averaged = p.cost ? p.batch : 0;
  args.small = p.cost && p.larger_size() <= kAveragedTogether;
  W* distances;
  Arena::allocate(context, [&](Arena& arena) {
    for (int side = 0; side < 2; ++side) args.indices.side[side].take(arena, p.batch, p.side[side]);
    arena.take(distances, averaged * p.row());
    arena.take(args.sums, averaged * kMaxParts * 2);
    arena.take(args.indices.counters, averaged);
  });
  if (p.cost) args.p.distance = distances;
  if (!p.cost) args.indices.counters = nullptr;
  clouds::build(context, args.indices);
  search_in_packets(context, args);
  if (p.cost && !args.small) average_distances(context, args);
}

}  // namespace

void run_on_cuda(const Context& context, const ForwardParams& p) {
  p.dispatch([&](auto type) { run<decltype(type)>(context, p); });
}

}  // namespace matchops::nearest
#endif
