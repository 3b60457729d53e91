// What the auction needs for clouds that lie along curves, if costs are not squared.
//
// Along a curve, prices fall about as fast as costs rise, so thousands of objects are nearly as
// good as a bidder's best. A box's bound, the cost of its near end plus the price of its far end,
// then rules out none of them. The triangle inequality gives one that does. For any place A, a
// bidder q and any object p of a tile:
//
//   q - - - - - - [ . . p . . ] - - A        cost(q, p) + price(p)
//                                              >= cost(q, A) + min over p (price(p) - cost(p, A))
//
// That is tight where p lies between q and A. So a tile has two ends A, a little way along the
// curve on either side, and keeps that minimum for both. Other clouds gain nothing, and do without.
// Only the GPU has ends. The CPU's planes (cpu_row.h) do the same for clouds of any shape.
#pragma once

#include "clouds/emd/costs.h"

namespace matchops::emd {

// The tiles of an aligned stretch share their ends, as the direction of a single one is too noisy.
constexpr int kStretch = 8;

// How many tiles of a stretch look like pieces of a curve. Such a tile is about an eighth as long
// as its stretch. One of a surface is a third as long, and one of a far cluster much shorter.
template <class W, class BoxOfTile>
MATCHOPS_LOCAL int tiles_on_a_curve(int stretch, BoxOfTile&& box_of) {
  const auto extent = [](const Box<W>& of) { return (of.high - of.low).along(of.longest_axis()); };
  Box<W> all = Box<W>::empty();
  int count = 0;
  for (int i = 0; i < kStretch; ++i) all.include(box_of(stretch * kStretch + i));
  for (int i = 0; i < kStretch; ++i) {
    const W length = extent(box_of(stretch * kStretch + i));
    count += (4 * length < extent(all)) & (extent(all) < 20 * length);
  }
  return count;
}

// Whether so many tiles of a cloud's whole stretches make it worth treating as curves.
MATCHOPS_INLINE bool are_curves(int on_curves, int stretches) {
  return stretches >= 4 && 3 * on_curves > 2 * kStretch * stretches;
}

// The end beyond the tile at one end of a stretch, given the tile at its other end.
template <class W>
MATCHOPS_INLINE Point<W> end_beyond(const Box<W>& tile, const Box<W>& other) {
  const auto middle = [](const Box<W>& box) { return box.high - (box.high - box.low) * W(0.5); };
  return middle(tile) - (middle(other) - middle(tile)) * W(0.25);
}

// The cost from a bidder to an end, and from an object to an end, with room for the rounding of all
// three costs. The caller rounds them down, and takes kEndSlack off their difference.
template <class W>
constexpr W kEndRounding = sizeof(W) == 4 ? 0x1p-19 : 0x1p-48;
constexpr int kEndSlack = 2;

template <class W, class V>
MATCHOPS_LOCAL V cost_from_bidder(const Unit<W>& unit, const Point<V>& apart) {
  return unit.cost(apart) * (1 - kEndRounding<W>);
}

template <class W, class V>
MATCHOPS_LOCAL V cost_from_object(const Unit<W>& unit, const Point<V>& apart) {
  return unit.cost(apart) * (1 + kEndRounding<W>);
}

}  // namespace matchops::emd
