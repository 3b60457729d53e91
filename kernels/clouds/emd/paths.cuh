// A team's search for shortest paths from the unmatched bidders to the free objects.
//
// A path goes from a bidder to an object, and on from that object's owner. The first step's length
// is how far the object is above the bidder's least value. A later one's is how far the object is
// above the owner's own, plus the slack within which the auction keeps owners, so none is negative.
//
// A warp owns a tile of objects and their labels. In each step it tries the bidders of a list on
// them, and lists the owners of those that have come nearer, within a window of distances. When a
// list is empty the window moves on (Meyer and Sanders' delta-stepping).
//
//               final            |    window     |   pending, or not reached
//   distance  0 ---------------- level --------- top ----------------------- horizon
//
// Distances are rounded down to multiples of about the slack. That costs no accuracy, and saves the
// steps that would improve them by less.
#pragma once

#include "clouds/emd/auction.h"
#include "clouds/emd/memory.h"
#include "clouds/emd/team.cuh"
#include "common/reduce.cuh"

namespace matchops::emd {

template <class W>
struct Paths {
  using P = Price<W>;
  static constexpr int kWindow = 3;  // slacks

  Team<W>& team;
  const Memory<W>& memory;
  const Side<W> bidders, objects;
  const Unit<W> unit;
  const P slack, horizon;
  const bool along_curves;

  // Starts from the first `roots` entries of list `current`, and uses up both lists. Returns the
  // distance below which labels are final, and counts the free objects there.
  __device__ __forceinline__ P label(int current, int roots, int& reached) const {
    team.for_each_thread(memory.tiles() * kTile, [&](int j) {
      memory.labels()[j] = {j < memory.count() ? horizon : -1, 0, false};
    });
    team.sync();
    P level = 0;
    reached = 0;
#pragma unroll 1
    for (int listed = roots;; current ^= 1) {
      const P top = min(level + kWindow * slack, horizon);
      P nearest = horizon;  // of this lane's pending labels
      team.for_each_warp(memory.tiles(), [&](int tile) {
        nearest = min(nearest, step(tile, current, listed, level, top));
      });
      nearest = warp_min(nearest);
      if (nearest < horizon && team.lane() == 0) atomicMax(&team.tally().most, horizon - nearest);
      const Tally<W> tally = team.sync_and_tally();
      reached += tally.reached;
      if ((listed = tally.listed)) continue;
      if (reached_enough(reached, roots)) return top;
      if (!tally.most) return horizon;
      level = horizon - tally.most;
    }
  }

  // Each root that has a path to a free object within `depth` takes one such path: all bidders on
  // it move one step along. The paths of different roots share nothing.
  __device__ __forceinline__ void augment(P depth) const {
    const Label<W>* labels = memory.labels();
    team.for_each_thread(memory.count(), [&](int end) {
      if (objects.mates[end] >= 0 || labels[end].distance >= depth) return;
      int bidder;
      for (int object = end; object >= 0;) object = bidders.mates[bidder = labels[object].from];
      atomicMax(memory.claims() + bidder, unsigned(end + 1));
    });
    team.sync();
    team.for_each_thread(memory.count(), [&](int root) {
      int object = int(memory.claims()[root]) - 1;
      memory.claims()[root] = 0;
      while (object >= 0) {
        const int bidder = labels[object].from, before = bidders.mates[bidder];
        objects.mates[object] = bidder, bidders.mates[bidder] = object;
        object = before;
      }
    });
    team.sync();
  }

 private:
  // One step for one tile. Returns this lane's distance if it is still pending, or the horizon.
  __device__ __forceinline__ P step(int tile, int current, int listed, P level, P top) const {
    const int j = tile * kTile + team.lane();
    const Label<W> old = memory.labels()[j];
    if (!__any_sync(~0u, old.distance >= level)) return horizon;
    const PricedPoint<W> object = objects.points[j];
    Label<W> label = old;
    const Listed<W> best = shortest_way(tile, object.at, old.distance - object.price,
                                        old.distance > level, memory.list(current), listed);
    if (best.bidder >= 0) {
      const P grid = P(1) << (63 - __clzll(slack));
      label = {(best.offset + object.price) & -grid, unsigned(best.bidder), true};
    }
    const bool due = label.pending && label.distance < top;
    Listed<W> owner{-1};
    if (due) {
      label.pending = false;
      owner.bidder = objects.mates[j];
      if (owner.bidder >= 0) {
        const P own = P(unit.cost(object.at - bidders.points[owner.bidder].at)) + object.price;
        owner.offset = label.distance - own + slack;
      } else if (old.pending || old.distance >= top) {
        atomicAdd(&team.tally().reached, 1);
      }
    }
    if (due || best.bidder >= 0) memory.labels()[j] = label;
    team.append(memory.list(current ^ 1), owner.bidder >= 0, owner);
    return label.pending ? label.distance : horizon;
  }

  // The listed bidder with the least cost plus offset below `limit`, and that sum; or -1. Ties go
  // to the lowest bidder, as the list has no fixed order.
  __device__ __forceinline__ Listed<W> shortest_way(int tile, const Point<W>& at, P limit,
                                                    bool can_improve, const Listed<W>* list,
                                                    int listed) const {
    Listed<W> best{-1, can_improve ? limit : -kTooDear<W>};
    const Box<W> box = objects.tiles[tile].box;
#pragma unroll 1
    for (int first = 0; first < listed; first += 32) {
      const Listed<W> mine = list[min(first + team.lane(), listed - 1)];
      const Point<W> from = bidders.points[mine.bidder].at;
      const P bound = P(unit.least_cost(from, box.low, box.high)) + mine.offset;
      bool may_improve = (first + team.lane() < listed) & (bound <= warp_max(best.offset));
      if (along_curves && __any_sync(~0u, may_improve)) {
#pragma unroll 1
        for (int end = 2 * tile; end < 2 * tile + 2; ++end) {
          const Point<W> its = objects.ends[end].at;
          const P loosest = warp_max(best.offset + P(cost_from_object(unit, at - its))) + kEndSlack;
          may_improve &= P(cost_from_bidder(unit, its - from)) + mine.offset <= loosest;
        }
      }
#pragma unroll 1
      for (unsigned near = __ballot_sync(~0u, may_improve); near; near &= near - 1) {
        const Listed<W> one = list[first + __ffs(near) - 1];
        const P sum = P(unit.cost(at - bidders.points[one.bidder].at)) + one.offset;
        if (sum < best.offset || (sum == best.offset && one.bidder < best.bidder)) {
          best = {one.bidder, sum};
        }
      }
    }
    return best;
  }
};

}  // namespace matchops::emd
