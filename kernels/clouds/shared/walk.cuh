// A warp's walk through the spatial index: depth first, and the most promising child first.
//
// The warp holds a row of up to 32 children of a node, with a lane for each. A lane keeps a bound
// on what its child can offer, which is tested again whenever the search has improved.
#pragma once

#include "clouds/shared/index.h"
#include "common/ptx.cuh"
#include "common/reduce.cuh"

namespace matchops::clouds {

constexpr int kMaxDepth = 4;  // of the rows above the tiles, for 2^27 points
constexpr int kNoRank = INT_MAX;

// What a lane keeps of the rows to which it will return. The spare entry spreads the lanes' stacks
// over the banks of shared memory.
template <class Bound>
using WalkStack = Bound[kMaxDepth + 1];

// Keeps a tree's addresses in registers, which the compiler would otherwise work out at each step.
template <class W>
__device__ __forceinline__ Tree<W> pinned(const Tree<W>& tree) {
  return {ptx::pinned(tree.points), ptx::pinned(tree.nodes), ptx::pinned(tree.links), tree.tiles,
          tree.top};
}

// The search has these members:
//   Bound                  with a static none(), which is never wanted
//   Bound bound(node)      for this lane's child
//   int rank(bound)        lowest first, of which the last five bits are ignored; or kNoRank
//   bool enters(node)      the last word on the chosen child, the same in all lanes
//   void visit(point)      takes this lane's point of a tile
//   void end_row()         before the walk leaves a row
template <class W, class Search>
__device__ __forceinline__ void walk(const Tree<W>& tree, Search& search,
                                     WalkStack<typename Search::Bound>& stack, int lane) {
  using Bound = typename Search::Bound;
  const auto bound_in = [&](Range row) {
    return row.begin + lane < row.end ? search.bound(tree.nodes[unsigned(row.begin + lane)])
                                      : Bound::none();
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
      bound = stack[depth];
      continue;
    }
    const int child = row.begin + (best & 31);
    if (lane == (best & 31)) bound = Bound::none();
    if (!search.enters(tree.nodes[child])) continue;
    if (child < tree.tiles) {
      search.visit(tree.points[unsigned(child * kTile + lane)]);
      continue;
    }
    if (lane == depth) stacked = row;
    stack[depth++] = bound;
    row = tree.children(child);
    bound = bound_in(row);
  }
}

}  // namespace matchops::clouds
