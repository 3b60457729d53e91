// A team orders a sample's clouds as k-d trees, down to the tiles of boxes.cuh.
//
// Level by level, each aligned span of a power of two points is split along its longest axis by a
// bitonic network. The searches' index (shared/index.h) is built faster, but its order changes from
// run to run and with the padding, and the matching would follow.
#pragma once

#include "clouds/emd/memory.h"
#include "clouds/emd/team.cuh"
#include "clouds/shared/block.cuh"

namespace matchops::emd {

// Moves the points of each span that are lower along its axis into its first half. The comparisons
// all point the same way, so those with points past the end can be left out.
template <class W>
__device__ __forceinline__ void split_spans(Team<W>& team, const Memory<W>& memory, int span) {
  const int count = memory.count(), spans = ceil_div(count, span);
  team.for_each_warp(2 * spans, [&](int item) {
    const Side<W> side = memory.side(item % 2);
    const int first = item / 2 * span, size = min(span, count - first);
    Box<W> box = Box<W>::of(side.points[first + (team.lane() * size >> 6)].at);
    box.include(Box<W>::of(side.points[first + ((team.lane() + 32) * size >> 6)].at));
    const int axis = clouds::warp_bounds(box).longest_axis();
    if (team.lane() == 0) side.tiles[first / kTile].note = axis;
  });
  int last_gap = INT_MAX;
#pragma unroll 1
  for (int run = 1; run < span; run *= 2) {
    // The first step of the last merge already separates the halves.
    const int least_gap = 2 * run < span ? 1 : run;
#pragma unroll 1
    for (int gap = run, partner = 2 * run - 1; gap >= least_gap; partner = gap /= 2) {
      // Up to a gap of its number of threads, a warp or a block keeps to its own points.
      const int widest = max(gap, last_gap);
      widest <= 32 ? __syncwarp() : widest <= blockDim.x ? __syncthreads() : team.sync();
      last_gap = gap;
      team.for_each_thread(spans * span / 2, [&](int pair) {
        const int first = pair + (pair & -gap), second = first ^ partner;
        if (second >= count) return;
#pragma unroll
        for (int which = 0; which < 2; ++which) {
          const Side<W> side = memory.side(which);
          const int axis = side.tiles[(first & -span) / kTile].note;
          const PricedPoint<W> a = side.points[first], b = side.points[second];
          if (a.at.along(axis) > b.at.along(axis)) side.points[first] = b, side.points[second] = a;
        }
      });
    }
  }
  team.sync();
}

// Sets the indices of both sides. Their points are left undefined.
template <class W>
__device__ __forceinline__ void order_points(Team<W>& team, const Memory<W>& memory,
                                             const ForwardParams& p, int64_t sample, W factor) {
  const int count = memory.count();
  // While a point moves, its price is its index.
  team.for_each_thread(2 * count, [&](int item) {
    const int which = item >= count, i = item - which * count;
    memory.side(which).points[i] = {p.side[which].template point<W>(sample, i) * factor, i};
  });
  team.sync();
#pragma unroll 1
  for (int span = 1 << ceil_log2(count); span > kTile; span /= 2) split_spans(team, memory, span);
  team.for_each_thread(2 * count, [&](int item) {
    const int which = item >= count, i = item - which * count;
    memory.side(which).indices[i] = int(memory.side(which).points[i].price);
  });
  team.sync();
}

}  // namespace matchops::emd
