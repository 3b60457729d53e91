// A warp's walk through the spatial index: depth first, and the most promising child first.
//
// The warp holds a row of up to 32 children of a node, with a lane for each. A lane keeps a bound
// on what its child can offer, which is tested again whenever the search has improved.
#pragma once

#include "clouds/shared/index.h"
#include "common/reduce.cuh"

namespace matchops::clouds {

constexpr int kMaxDepth = 4;  // of the rows above the tiles, for 2^27 points
constexpr int kNoRank = INT_MAX;

// What the lanes of a block's warps keep of the rows to which they will return.
template <class Bound, int kThreads>
using WalkStack = Bound[kMaxDepth][kThreads];

// The search has these members:
//   Bound                  with a static none(), which is never wanted
//   Bound bound(node)      for this lane's child
//   int rank(bound)        lowest first, of which the last five bits are ignored; or kNoRank
//   bool enters(node)      the last word on the chosen child, the same in all lanes
//   void visit(points)     takes a tile
//   void end_row()         before the walk leaves a row
template <class W, class Search, int kThreads>
__device__ __forceinline__ void walk(const Tree<W>& tree, Search& search,
                                     WalkStack<typename Search::Bound, kThreads>& stack) {
  using Bound = typename Search::Bound;
  const int lane = threadIdx.x % 32;
  const auto bound_in = [&](Range row) {
    return row.begin + lane < row.end ? search.bound(tree.nodes[row.begin + lane]) : Bound::none();
  };
  Range row = tree.top, stacked{};  // lane d has the row at depth d
  Bound bound = bound_in(row);
#pragma unroll 1
  for (int depth = 0;;) {
    const int rank = search.rank(bound);
    const int best = warp_min(rank == kNoRank ? kNoRank : (rank & ~31) | lane);
    if (best == kNoRank) {
      search.end_row();
      row.begin += 32;
      if (row.begin < row.end) {
        bound = bound_in(row);
        continue;
      }
      if (--depth < 0) return;
      row = {__shfl_sync(~0u, stacked.begin, depth), __shfl_sync(~0u, stacked.end, depth)};
      bound = stack[depth][threadIdx.x];
      continue;
    }
    const int child = row.begin + (best & 31);
    if (lane == (best & 31)) bound = Bound::none();
    if (!search.enters(tree.nodes[child])) continue;
    if (child < tree.tiles) {
      search.visit(tree.points + child * kTile);
      continue;
    }
    if (lane == depth) stacked = row;
    stack[depth++][threadIdx.x] = bound;
    row = tree.children(child);
    bound = bound_in(row);
  }
}

}  // namespace matchops::clouds
