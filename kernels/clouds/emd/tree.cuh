// A team orders a sample's clouds as k-d trees, and keeps the least price of each of their boxes.
//
//   groups   | 1,024 points            | 1,024 points            | the rest |
//   tiles    | 32 | 32 | ...           | 32 | 32 | ...           | 32 | 7 |
//
// Level by level, each aligned span of a power of two points is split along its longest axis by a
// bitonic network. The searches' index (shared/index.h) is built faster, but its order changes from
// run to run and with the padding, and the matching would follow.
#pragma once

#include "clouds/emd/curves.h"
#include "clouds/emd/memory.h"
#include "clouds/emd/team.cuh"
#include "clouds/shared/block.cuh"
#include "common/reduce.cuh"

namespace matchops::emd {

// Calls visit(place) with a warp for each tile. It returns whether it has changed a price, the same
// in all lanes, and the boxes follow. The caller adds the barrier.
template <class W, class Visit>
__device__ __forceinline__ void change_prices(const Team<W>& team, const Memory<W>& memory,
                                              const Side<W>& side, const Unit<W>& unit,
                                              bool along_curves, Visit&& visit) {
  const int warp = ptx::warp_index(), warps = blockDim.x / 32, lane = team.lane();
  // A block has whole groups, so that it needs no other to finish them.
#pragma unroll 1
  for (int group = team.rank(); group < memory.groups(); group += team.blocks()) {
    const int end = min((group + 1) * kGroup, memory.tiles());
#pragma unroll 1
    for (int tile = group * kGroup + warp; tile < end; tile += warps) {
      if (!visit(tile * kTile + lane)) continue;
      const Price<W> least = warp_min(side.points[tile * kTile + lane].price);
      if (lane == 0) side.tiles[tile].price = least;
#pragma unroll 1
      for (int end = 2 * tile; along_curves && end < 2 * tile + 2; ++end) {
        const PricedPoint<W> point = side.points[tile * kTile + lane];
        const Point<W> at = side.ends[end].at;
        const Price<W> lowered =
            warp_min(point.price - Price<W>(cost_from_object(unit, point.at - at)));
        __syncwarp();
        if (lane == 0) side.ends[end].price = lowered - kEndSlack;
      }
    }
  }
  __syncthreads();
  team.for_each_warp(memory.groups(), [&](int group) {
    const int tile = min(group * kGroup + lane, memory.tiles() - 1);
    const Price<W> least = warp_min(side.tiles[tile].price);
    if (lane == 0) side.groups[group].price = least;
  });
}

template <class W>
__device__ __forceinline__ Price<W> least_price(const Memory<W>& memory, const Side<W>& side) {
  Price<W> least = kTooDear<W>;
#pragma unroll 1
  for (int group = threadIdx.x % 32; group < memory.groups(); group += 32) {
    least = min(least, side.groups[group].price);
  }
  return warp_min(least);
}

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

// Reads a sample, multiplied by `factor`, and makes its trees. Prices and mates are not yet set.
template <class W>
__device__ __forceinline__ void build_trees(Team<W>& team, const Memory<W>& memory,
                                            const ForwardParams& p, int64_t sample, W factor) {
  const int count = memory.count(), lane = team.lane();
  // While a point moves, its price is its index.
  team.for_each_thread(2 * count, [&](int item) {
    const int which = item >= count, i = item - which * count;
    memory.side(which).points[i] = {p.side[which].template point<W>(sample, i) * factor, i};
  });
  team.sync();
#pragma unroll 1
  for (int span = 1 << ceil_log2(count); span > kTile; span /= 2) split_spans(team, memory, span);

  team.for_each_warp(2 * memory.tiles(), [&](int item) {
    const Side<W> side = memory.side(item % 2);
    const int i = item / 2 * kTile + lane;
    Box<W> box = Box<W>::empty();
    if (i < count) {
      side.indices[i] = int(side.points[i].price), box = Box<W>::of(side.points[i].at);
    } else {
      side.points[i] = {{INFINITY, INFINITY, INFINITY}, kPaddingPrice<W>};
    }
    box = clouds::warp_bounds(box);
    if (lane == 0) side.tiles[item / 2].box = box;
  });
  team.sync();
  team.for_each_warp(2 * memory.groups(), [&](int item) {
    const Side<W> side = memory.side(item % 2);
    const int tile = min(item / 2 * kGroup + lane, memory.tiles() - 1);
    const Box<W> box = clouds::warp_bounds(side.tiles[tile].box);
    const int first = tile / kStretch * kStretch;
    const Box<W> outer[2] = {side.tiles[first].box,
                             side.tiles[min(first + kStretch, memory.tiles()) - 1].box};
    if (item / 2 * kGroup + lane == tile) {
      for (int end = 0; end < 2; ++end)
        side.ends[2 * tile + end].at = end_beyond(outer[end], outer[1 - end]);
    }
    if (lane == 0) side.groups[item / 2].box = box;
  });
  team.sync();
}

// For all lanes of a warp, once the trees are built.
template <class W>
__device__ __forceinline__ bool lies_along_curves(const Memory<W>& memory, const Side<W>& side) {
  const int stretches = memory.count() / (kStretch * kTile);
  int on_curves = 0;
#pragma unroll 1
  for (int stretch = threadIdx.x % 32; stretch < stretches; stretch += 32) {
    on_curves += tiles_on_a_curve<W>(stretch, [&](int tile) { return side.tiles[tile].box; });
  }
  return are_curves(warp_sum(on_curves), stretches);
}

}  // namespace matchops::emd
