// The boxes over a cloud's points on the GPU, and the bounds on their prices.
//
//   groups   | 1,024 points            | 1,024 points            | the rest |    the least price
//   tiles    | 32 | 32 | ...           | 32 | 32 | ...           | 32 | 7 |      and a plane too
//
// The whole team calls these functions, and the caller adds the barrier.
#pragma once

#include "clouds/emd/curves.h"
#include "clouds/emd/memory.h"
#include "clouds/emd/team.cuh"
#include "clouds/shared/block.cuh"
#include "common/reduce.cuh"

namespace matchops::emd {

// Calls body(tile) with a warp, always the same one. A block has whole groups, so that it needs no
// other to finish them.
template <class W, class Body>
__device__ __forceinline__ void for_each_tile(const Team<W>& team, const Memory<W>& memory,
                                              Body&& body) {
  const int warp = ptx::warp_index(), warps = blockDim.x / 32;
#pragma unroll 1
  for (int group = team.rank(); group < memory.groups(); group += team.blocks()) {
    const int end = min((group + 1) * kGroup, memory.tiles());
#pragma unroll 1
    for (int tile = group * kGroup + warp; tile < end; tile += warps) body(tile);
  }
}

// After that, calls body(group, tile) with a warp for each group and a lane for each of its tiles.
template <class W, class Body>
__device__ __forceinline__ void for_each_group(const Team<W>& team, const Memory<W>& memory,
                                               Body&& body) {
  __syncthreads();
  team.for_each_warp(memory.groups(), [&](int group) {
    body(group, min(group * kGroup + team.lane(), memory.tiles() - 1));
  });
}

// Sets a side's points to point_at(place), unmatched and at a price of 0, and finds their boxes.
template <class W, class PointAt>
__device__ __forceinline__ void set_points(const Team<W>& team, const Memory<W>& memory,
                                           const Side<W>& side, PointAt&& point_at) {
  for_each_tile(team, memory, [&](int tile) {
    const int i = tile * kTile + team.lane();
    PricedPoint<W> point{{INFINITY, INFINITY, INFINITY}, kPaddingPrice<W>};
    Box<W> box = Box<W>::empty();
    if (i < memory.count()) point = {point_at(i), 0}, box = Box<W>::of(point.at);
    side.points[i] = point, side.mates[i] = -1, memory.claims()[i] = 0;
    box = clouds::warp_bounds(box);
    if (team.lane() == 0) side.tiles[tile] = {box, 0};
  });
  for_each_group(team, memory, [&](int group, int tile) {
    const Box<W> box = clouds::warp_bounds(side.tiles[tile].box);
    if (team.lane() == 0) side.groups[group] = {box, 0};
  });
}

// After that, gives the tiles level planes. One with padding gets none.
template <class W>
__device__ __forceinline__ void start_planes(const Team<W>& team, const Memory<W>& memory,
                                             const Side<W>& side, const Unit<W>& unit) {
  for_each_tile(team, memory, [&](int tile) {
    const Box<W> box = side.tiles[tile].box;
    PricePlane<W> plane{{}, -INFINITY};
    if (tile < memory.count() / kTile && takes_a_plane(box, unit)) {
      const auto [middle, half] = centred(box, unit);
      const Point<W> mine = (side.points[tile * kTile + team.lane()].at - middle) * unit.factor();
      const auto sum = [&](auto term) { return warp_sum(term(mine)); };
      const auto regression = Regression<W>::of(kTile, sum);
      if (team.lane() == 0) side.regressions[tile] = regression;
      plane = PricePlane<W>::under(0, {}, half, unit);
    }
    if (team.lane() == 0) side.planes[tile] = plane;
  });
}

// For a warp with a lane for each point of a tile that has a plane: one that lies under `excess` in
// the lanes that count.
template <class W>
__device__ __forceinline__ PricePlane<W> fit_plane(const Regression<W>& regression,
                                                   const CentredBox<W>& box, const Unit<W>& unit,
                                                   const Point<W>& at, W excess,
                                                   bool counts = true) {
  const Point<W> from_middle = (at - box.middle) * unit.factor();
  const Point<W> weighted = from_middle * (excess - warp_sum(excess) / kTile);
  const Point<W> slope =
      regression.slope({warp_sum(weighted.x), warp_sum(weighted.y), warp_sum(weighted.z)});
  const W allowed = counts ? PricePlane<W>::allowed(excess, from_middle, slope) : INFINITY;
  return PricePlane<W>::under(warp_min(allowed), slope, box.half, unit);
}

// Calls visit(place) with a warp for each tile. It returns whether it has changed a price, the same
// in all lanes, and the bounds follow.
template <class W, class Visit>
__device__ __forceinline__ void change_prices(const Team<W>& team, const Memory<W>& memory,
                                              const Side<W>& side, const Unit<W>& unit,
                                              bool has_planes, Visit&& visit) {
  const int lane = team.lane();
  for_each_tile(team, memory, [&](int tile) {
    if (!visit(tile * kTile + lane)) return;
    const PricedPoint<W>& point = side.points[tile * kTile + lane];
    const Price<W> least = warp_min(point.price);
    if (has_planes && side.planes[tile].exists()) {
      const PricePlane<W> plane =
          fit_plane(side.regressions[tile], centred(side.tiles[tile].box, unit), unit, point.at,
                    W(point.price - least));
      __syncwarp();
      if (lane == 0) side.planes[tile] = plane;
    }
    if (lane == 0) side.tiles[tile].price = least;
  });
  for_each_group(team, memory, [&](int group, int tile) {
    const Price<W> least = warp_min(side.tiles[tile].price);
    if (lane == 0) side.groups[group].price = least;
  });
}

// The next two are for any one warp.

template <class W>
__device__ __forceinline__ Price<W> least_price(const Memory<W>& memory, const Side<W>& side) {
  Price<W> least = kTooDear<W>;
#pragma unroll 1
  for (int group = threadIdx.x % 32; group < memory.groups(); group += 32) {
    least = min(least, side.groups[group].price);
  }
  return warp_min(least);
}

template <class W>
__device__ __forceinline__ bool lies_along_curves(const Memory<W>& memory, const Side<W>& side) {
  const auto sum = [](int count, auto term) {
    int mine = 0;
#pragma unroll 1
    for (int i = threadIdx.x % 32; i < count; i += 32) mine += term(i);
    return warp_sum(mine);
  };
  return lies_along_curves<W>(
      memory.count() / kTile, [&](int tile) { return side.tiles[tile].box; }, sum);
}

}  // namespace matchops::emd
