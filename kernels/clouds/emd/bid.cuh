// A warp finds a bidder's objects of least value. Its lanes test 32 groups, then the 32 tiles of
// the most promising group, and then the points of a few tiles at a time, whose loads overlap.
#pragma once

#include <climits>

#include "clouds/emd/auction.h"
#include "clouds/emd/memory.h"
#include "common/ptx.cuh"
#include "common/reduce.cuh"

namespace matchops::emd {

// What a bidder adds to its view of each object and box: less than `range`, and different for each
// pair. Without it, bidders at one place would all want the same one of many equally good objects.
template <class W>
struct TieBreak {
  Price<W> range;
  unsigned factor;

  __device__ __forceinline__ TieBreak(Price<W> range, int bidder)
      : range(range), factor((2 * bidder + 1) * 0x9e3779b9u) {}

  __device__ __forceinline__ Price<W> of(int place) const {
    const unsigned hash = place * factor + factor;
    if constexpr (sizeof(W) == 4) return __umulhi(hash, range);
    return __umul64hi(uint64_t{hash} << 32, range);
  }
};

// Up to 32 boxes that a bidder has yet to look into, with a lane for each.
template <class W>
class Candidates {
 public:
  static constexpr int kNone = INT_MAX;
  // The bits of a rank that hold 32 times its lane, which is where that box's children begin.
  static constexpr int kLaneBits = 31 * 32;

  // `planes` may be null.
  __device__ __forceinline__ Candidates(const PricedBox<W>* boxes, const PricePlane<W>* planes,
                                        int first, int end, const Point<W>& from,
                                        const Unit<W>& unit, const TieBreak<W>& ties) {
    const int lane = threadIdx.x % 32;
    const unsigned box = min(first + lane, end - 1);
    const PricedBox<W> mine = boxes[box];
    W cost = unit.least_cost(from, mine.box.low, mine.box.high);
    if (planes) cost = planes[box].least_cost(cost, from, centred(mine.box, unit), unit);
    bound_ = Price<W>(cost) + mine.price;
    // A box that could only win by the tie break is not worth a look.
    bound_ += ties.range;
    const int order = int((bound_ + ties.of(first + lane)) >> (sizeof(W) == 4 ? 0 : 16));
    rank_ = first + lane < end ? (order & ~kLaneBits & ~31) | 32 * lane : kNone;
  }

  __device__ __forceinline__ void drop_from(Price<W> limit) {
    if (bound_ >= limit) rank_ = kNone;
  }

  // Takes out the most promising, and returns its rank or kNone.
  __device__ __forceinline__ int take() {
    const int best = warp_min(rank_);
    if (rank_ == best) rank_ = kNone;
    return best;
  }

 private:
  Price<W> bound_;
  int rank_;
};

// For all lanes. With `kBoth` false, only the least value is found.
template <bool kBoth, class W>
__device__ __forceinline__ Bid<W> best_for(int bidder, const Point<W> from, const Memory<W>& memory,
                                           const Side<W>& objects, const Unit<W>& unit,
                                           bool has_planes, Price<W> tie_range) {
  using P = Price<W>;
  static_assert(kTile == 32 && kGroup == 32);
  constexpr int kAtOnce = 4, kNone = Candidates<W>::kNone, kLaneBits = Candidates<W>::kLaneBits;
  const int lane = threadIdx.x % 32, rows = ceil_div(memory.groups(), 32);
  const TieBreak<W> ties(tie_range, bidder);
  Bid<W> mine, all;
  unsigned holders = 0;  // the lanes that have the least value
  // The row of groups at the bidder's own place in the other cloud is likely to be near.
  int row = min(int(unsigned(bidder) / (32 * kGroup * kTile)), rows - 1);
#pragma unroll 1
  for (int left = rows; left--; row = row + 1 < rows ? row + 1 : 0) {
    Candidates<W> groups(objects.groups, nullptr, 32 * row, memory.groups(), from, unit, ties);
#pragma unroll 1
    while (true) {
      groups.drop_from(kBoth ? all.second : all.best);
      const int group = groups.take();
      if (group == kNone) break;
      const int first_tile = 32 * row * kGroup | (group & kLaneBits);
      const int first_place = ptx::pinned(first_tile * kTile + lane);
      Candidates<W> tiles(objects.tiles, has_planes ? objects.planes : nullptr, first_tile,
                          memory.tiles(), from, unit, ties);
#pragma unroll 1
      for (bool more = true; more;) {
        tiles.drop_from(kBoth ? all.second : all.best);
        int taken[kAtOnce];
        if ((taken[0] = tiles.take()) == kNone) break;
#pragma unroll
        for (int k = 1; k < kAtOnce; ++k) taken[k] = tiles.take();
        const auto place = [&](int k) { return first_place | (taken[k] & kLaneBits); };
        PricedPoint<W> points[kAtOnce];
#pragma unroll
        for (int k = 0; k < kAtOnce; ++k) {
          if (taken[k] != kNone) points[k] = objects.points[unsigned(place(k))];
        }
#pragma unroll
        for (int k = 0; k < kAtOnce; ++k) {
          if (taken[k] == kNone) break;
          const P value = P(unit.cost(points[k].at - from)) + points[k].price + ties.of(place(k));
          mine.second = min(mine.second, max(mine.best, value));
          if (value < mine.best) mine.best = value, mine.object = place(k);
        }
        more = taken[kAtOnce - 1] != kNone;
        all.best = warp_min(mine.best);
        if constexpr (kBoth) {
          holders = __ballot_sync(~0u, mine.best == all.best);
          all.second = warp_min(holders == 1u << lane ? mine.second : mine.best);
        }
      }
    }
  }
  if constexpr (kBoth) all.object = __shfl_sync(~0u, mine.object, __ffs(holders) - 1);
  return all;
}

}  // namespace matchops::emd
