// The sizes of the GPU's spatial index.
#include "clouds/shared/index.h"

#ifdef MATCHOPS_WITH_CUDA
namespace matchops::clouds {

template <class W>
void Index<W>::take(Arena& arena, int64_t batch, const Cloud& of) {
  // Buckets come from a sample of the cloud, and so vary in size. With this mean nearly all fit.
  constexpr int kMeanBucket = kBlockPoints<W> * 5 / 8;
  cloud = of;
  const int depth = of.size <= kBlockPoints<W> ? 0 : ceil_log2(ceil_div(of.size, kMeanBucket));
  buckets = 1 << depth;
  rounds = ceil_div(depth, ceil_log2(kBlockPoints<W> / kMinSamples));
  tiles = depth ? of.size / kTile + buckets : ceil_div(of.size, kTile);
  top = {tiles, tiles + 2 * buckets};
  while (top.size() > 32) top = {top.end, top.end + top.size() / 32};
  node_count = top.end;
  if (tiles <= 32) top = {0, tiles};

  arena.take(points, batch * tiles * kTile);
  arena.take(nodes, batch * node_count);
  arena.take(links, batch * (node_count - tiles));
  arena.take(reach, batch);
  const int64_t dealing = rounds ? batch : 0;
  arena.take(dealt, dealing * tiles * kTile);
  for (Range*& places : parts) arena.take(places, dealing * buckets);
  arena.take(splits, dealing * buckets * kSplitBytes);
  arena.take(counters, dealing * buckets * 2);
}

template <class W>
void build(const Context& context, const Indices<W>& indices) {
  deal_into_buckets(context, indices);
  split_into_tiles(context, indices);
}

template struct Index<float>;
template struct Index<double>;
template void build(const Context&, const Indices<float>&);
template void build(const Context&, const Indices<double>&);

}  // namespace matchops::clouds
#endif
