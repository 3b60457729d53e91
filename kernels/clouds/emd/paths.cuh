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
// A step waits for a barrier, so there should be few. A warp therefore follows the paths within its
// own tile at once, and the window widens while the lists are short, as they are along a curve.
//
// Distances are rounded down to a grid of about the slack. That costs no accuracy, and saves the
// steps that would improve them by less. An object chooses at random among the bidders that tie on
// that grid. Otherwise one root would take a whole dense cluster, and match only one point of it.
#pragma once

#include "clouds/emd/bid.cuh"
#include "clouds/emd/boxes.cuh"

namespace matchops::emd {

template <class W>
struct Paths {
  using P = Price<W>;
  static constexpr int kWindow = 3;                       // slacks, at the least
  static constexpr int kShortList = 64, kLongList = 256;  // bidders

  Team<W>& team;
  const Memory<W>& memory;
  const Side<W> bidders, objects;
  const Unit<W> unit;
  const bool has_planes;
  const P slack, at_least;  // the latter for the horizon
  const P grid = P(1) << (63 - __clzll(slack)), horizon = (at_least + grid - 1) & -grid;

  // Starts from the first `roots` entries of list `current`, and uses up both lists. Returns the
  // distance below which labels are final, and counts the free objects there.
  __device__ __forceinline__ P label(int current, int roots, int& reached) const {
    team.for_each_thread(memory.tiles() * kTile, [&](int j) {
      memory.labels()[j] = {j < memory.count() ? horizon : -1, 0, false};
    });
    team.sync();
    P level = 0, window = kWindow * slack;
    reached = 0;
#pragma unroll 1
    for (int listed = roots, longest = roots;; current ^= 1) {
      const P top = min(level + window, horizon);
      P nearest = horizon;  // of this lane's pending labels
      team.for_each_warp(memory.tiles(), [&](int tile) {
        nearest = min(nearest, step(tile, current, listed, level, top));
      });
      nearest = warp_min(nearest);
      if (nearest < horizon && team.lane() == 0) atomicMax(&team.tally().most, horizon - nearest);
      const Tally<W> tally = team.sync_and_tally();
      reached += tally.reached;
      longest = max(longest, listed = tally.listed);
      if (listed) continue;
      if (reached_enough(reached, roots)) return top;
      if (!tally.most) return horizon;
      level = horizon - tally.most;
      if (longest < kShortList && window < kCap<W> / 16) window *= 2;
      if (longest > kLongList) window = max(window / 2, kWindow * slack);
      longest = 0;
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
  template <class V>
  static __device__ __forceinline__ V of_lane(V value, int lane) {
    return __shfl_sync(~0u, value, lane);
  }

  static __device__ __forceinline__ Point<W> of_lane(const Point<W>& point, int lane) {
    return {of_lane(point.x, lane), of_lane(point.y, lane), of_lane(point.z, lane)};
  }

  // One step for one tile. Returns this lane's distance if it is still pending, or the horizon.
  __device__ __forceinline__ P step(int tile, int current, int listed, P level, P top) const {
    const int j = tile * kTile + team.lane();
    const Label<W> old = memory.labels()[j];
    if (!__any_sync(~0u, old.distance >= level)) return horizon;
    const PricedPoint<W> object = objects.points[j];
    Label<W> label = from_list(tile, object, old, level, memory.list(current), listed);
    const auto is_due = [&] { return label.pending && label.distance < top; };
    Listed<W> owner{-1};
    bool due = false;
    if (__any_sync(~0u, is_due())) {
      owner.bidder = objects.mates[j];
      const Point<W> from = bidders.points[max(owner.bidder, 0)].at;
      const P lead = slack - P(unit.cost(object.at - from)) - object.price;
      // Dijkstra's algorithm within the tile.
#pragma unroll 1
      for (bool waits = owner.bidder >= 0;;) {
        const P mine = waits && is_due() ? label.distance : horizon, least = warp_min(mine);
        if (least == horizon) break;
        const int lane = __ffs(__ballot_sync(~0u, mine == least)) - 1;
        waits &= lane != team.lane();
        const P cost = P(unit.cost(object.at - of_lane(from, lane)));
        const P distance = least + of_lane(lead, lane) + cost + object.price;
        const unsigned bidder = of_lane(owner.bidder, lane);
        if (distance < label.distance && label.distance > level) {
          label = {distance & -grid, bidder, true};
        }
      }
      owner.offset = label.distance + lead;
      if ((due = is_due())) label.pending = false;
      if (due && owner.bidder < 0 && (old.pending || old.distance >= top)) {
        atomicAdd(&team.tally().reached, 1);
      }
    }
    if (due || label.distance < old.distance) memory.labels()[j] = label;
    team.append(memory.list(current ^ 1), due && owner.bidder >= 0, owner);
    return label.pending ? label.distance : horizon;
  }

  // This lane's label after all listed bidders have been tried. It does not depend on their order.
  __device__ __forceinline__ Label<W> from_list(int tile, const PricedPoint<W>& object,
                                                const Label<W>& old, P level, const Listed<W>* list,
                                                int listed) const {
    constexpr int kAtOnce = 4, kWorthAFit = 12;  // bidders
    const bool can_improve = old.distance > level;
    if (!listed || !__any_sync(~0u, can_improve)) return old;
    const Box<W> box = objects.tiles[tile].box;
    // Its offset is a distance, with the tie break in the bits below the grid.
    Listed<W> best{-1, old.distance};
    // A lane reads its entries two turns ahead, and their points one.
    const auto entry = [&](int first) { return list[min(first + team.lane(), listed - 1)]; };
    Listed<W> next = entry(0), after_next = entry(32);
    Point<W> next_from = bidders.points[next.bidder].at;
#pragma unroll 1
    for (int first = 0; first < listed; first += 32) {
      const Listed<W> mine = next;
      const Point<W> from = next_from;
      next = after_next, after_next = entry(first + 64);
      next_from = bidders.points[next.bidder].at;
      // The most that a bidder's cost plus its offset may be.
      const P limit = min(old.distance - 1, best.offset | (grid - 1)) - object.price;
      const P most = warp_max(can_improve ? limit : -kTooDear<W>);
      const W plain = unit.least_cost(from, box.low, box.high);
      bool may_improve = (first + team.lane() < listed) & (P(plain) + mine.offset <= most);
      // How far an object's limit is below the highest acts as its price would in a bid.
      if (has_planes && __popc(__ballot_sync(~0u, may_improve)) >= kWorthAFit &&
          objects.planes[tile].exists()) {
        const CentredBox<W> around = centred(box, unit);
        const PricePlane<W> plane = fit_plane(objects.regressions[tile], around, unit, object.at,
                                              W(most - limit), can_improve);
        may_improve &= P(plane.least_cost(plain, from, around, unit)) + mine.offset <= most;
      }
      // Several at a time, as each is a long chain of instructions. Trying one twice does no harm.
#pragma unroll 1
      for (unsigned near = __ballot_sync(~0u, may_improve); near;) {
        int lane = 0;
#pragma unroll
        for (int k = 0; k < kAtOnce; ++k, near &= near - 1) {
          if (near) lane = __ffs(near) - 1;
          const int bidder = of_lane(mine.bidder, lane);
          const P cost = P(unit.cost(object.at - of_lane(from, lane)));
          const P key = ((of_lane(mine.offset, lane) + cost + object.price) & -grid) |
                        TieBreak<W>(grid, bidder).of(tile * kTile + team.lane());
          const bool better = (key < best.offset) | ((key == best.offset) & (bidder < best.bidder));
          best = {better ? bidder : best.bidder, better ? key : best.offset};
        }
      }
    }
    if (!can_improve || best.bidder < 0) return old;
    return {best.offset & -grid, unsigned(best.bidder), true};
  }
};

}  // namespace matchops::emd
