// The Market of auction.h on the GPU.
//
// In a round all unmatched bidders bid at once, against the same prices:
//
//   a warp for each bidder             finds its object and claims it; the weaker of two claims
//   ------- barrier -------            puts its bidder on the next round's list
//   a warp for each tile of objects    awards them, lists who is outbid, and updates the boxes
//   ------- barrier -------
//
// Lists have no fixed order, and nothing depends on it. While a point bids its own price is not
// needed, so it holds the raise that the point offers, or in a search its least value.
//
// Several blocks may each keep a copy of the sample in their shared memory. They then share out the
// bids of the larger rounds, and repeat all else, which needs no barrier between them.
#pragma once

#include "clouds/emd/bid.cuh"
#include "clouds/emd/paths.cuh"
#include "clouds/emd/tree.cuh"

namespace matchops::emd {

// What a bidder has found.
template <class W>
struct alignas(2 * sizeof(W)) Offer {
  int object;
  Price<W> amount;  // the object's lead over the second best, or else its value
};

// The blocks that have a copy of a sample, and the global memory through which they pass offers.
template <class W>
struct Copies {
  Team<W> team;
  Offer<W>* offers;  // [2, N]: while one half is read the other may be written
  int turn = 0;
};

template <class W>
class Market {
  using P = Price<W>;

 public:
  __device__ __forceinline__ Market(const Team<W>& team, const Copies<W>& copies,
                                    const Memory<W>& memory, const ForwardParams& p, int64_t sample,
                                    W factor)
      : team_(team), copies_(copies), memory_(memory), p_(p), sample_(sample), factor_(factor) {
    order_points(team_, memory_, p, sample, factor);
  }

  __device__ __forceinline__ void open(const Unit<W>& unit, int stride) {
    unit_ = unit;
    memory_.thin_out(stride);
    unmatched_ = count();
#pragma unroll 1
    for (int which = 0; which < 2; ++which) read(which, stride);
    team_.sync();
    if (stride == 1) {
      along_curves_ =
          lies_along_curves(memory_, bidders()) && lies_along_curves(memory_, objects());
    }
#pragma unroll 1
    for (int which = 0; which < 2 && has_planes(); ++which) {
      start_planes(team_, memory_, memory_.side(which), unit_);
    }
    team_.sync();
  }

  __device__ __forceinline__ double price_bidders(int stride) {
    const Memory<W> of_objects = memory_;
    if (stride) {
      memory_.thin_out(stride);
      read(bidding_, stride);
      start_planes(team_, memory_, bidders(), unit_);
      team_.sync();
    }
    sum_of_pair_ = least_price(of_objects, objects()) + kCap<W>;
    for_each_offer<false>(nullptr, count(), of_objects, 0, [&](int, int i, const Offer<W>& offer) {
      bidders().points[i].price = sum_of_pair_ - offer.amount;
    });
    team_.sync();
    change_prices(bidders(), [](int) { return true; });
    return sum([&](int i) {
      return double(sum_of_pair_ - bidders().points[i].price - objects().points[i].price);
    });
  }

  __device__ __forceinline__ void swap_roles() { bidding_ ^= 1; }

  __device__ __forceinline__ int release(P epsilon) {
    return list_unmatched(
        [&](int i) { return own_value(i) + bidders().points[i].price > sum_of_pair_ + epsilon; });
  }

  __device__ __forceinline__ int bid(P epsilon) {
    constexpr unsigned kBidderMask = (1u << kIndexBits) - 1;
    Listed<W>*list = memory_.list(current_), *next = memory_.list(current_ ^ 1);
    for_each_offer<true>(
        list, unmatched_, memory_, tie_range(epsilon), [&](int, int i, const Offer<W>& offer) {
          const P raise = bidders().points[i].price = offer.amount + epsilon;
          // Any bidder may win. The one with about the largest raise ends the contest soonest.
          const unsigned claim = (__float_as_uint(float(raise)) & ~kBidderMask) | i;
          if (const unsigned rival = atomicMax(memory_.claims() + offer.object, claim)) {
            next[atomicAdd(&team_.tally().listed, 1)].bidder = min(claim, rival) & kBidderMask;
          }
        });
    const int losers = team_.sync_and_tally().listed;
    change_prices(objects(), [&](int j) {
      const unsigned claim = memory_.claims()[j];
      if (!__any_sync(~0u, claim)) return false;
      int outbid = -1;
      if (claim) {
        const int winner = claim & kBidderMask;
        memory_.claims()[j] = 0;
        objects().points[j].price += bidders().points[winner].price;
        outbid = objects().mates[j];
        objects().mates[j] = winner, bidders().mates[winner] = j;
        if (outbid >= 0) bidders().mates[outbid] = -1;
      }
      team_.append(next + losers, outbid >= 0, Listed<W>{outbid});
      return true;
    });
    current_ ^= 1;
    return unmatched_ = losers + team_.sync_and_tally().listed;
  }

  __device__ __forceinline__ Searched<W> search(P epsilon, P horizon) {
    Listed<W>* roots = memory_.list(current_);
    for_each_offer<false>(
        roots, unmatched_, memory_, 0, [&](int slot, int i, const Offer<W>& offer) {
          bidders().points[i].price = offer.amount, roots[slot].offset = -offer.amount;
        });
    const Paths<W> paths{
        team_,  memory_, bidders(), objects(), unit_, has_planes(), epsilon + tie_range(epsilon),
        horizon};
    int reached;
    const P depth = paths.label(current_, unmatched_, reached);
    change_prices(objects(), [&](int j) {
      if (j < count()) objects().points[j].price += max(depth - memory_.labels()[j].distance, P(0));
      return true;
    });
    if (reached) {
      paths.augment(depth);
      sum_of_pair_ = least_price(memory_, objects()) + kCap<W>;
      change_prices(bidders(), [&](int i) {
        P& price = bidders().points[i].price;
        if (i < count()) {
          price = sum_of_pair_ - (bidders().mates[i] < 0 ? price + depth : own_value(i));
        }
        return true;
      });
      swap_roles();
    }
    return {list_unmatched([](int) { return false; }), depth};
  }

  // The n-th unmatched point of one cloud gets the n-th of the other.
  __device__ __forceinline__ double complete() {
    if (unmatched_) {
      const auto unmatched_in = [&](const Side<W>& side, int tile) {
        const int i = tile * kTile + team_.lane();
        return __ballot_sync(~0u, i < count() && side.mates[i] < 0);
      };
      team_.for_each_warp(2 * memory_.tiles(), [&](int item) {
        const Side<W> side = memory_.side(item % 2);
        const unsigned lanes = unmatched_in(side, item / 2);
        if (team_.lane() == 0) side.tiles[item / 2].note = __popc(lanes);
      });
      team_.sync();
      team_.for_each_warp(2 * memory_.tiles(), [&](int item) {
        const Side<W> side = memory_.side(item % 2);
        const unsigned lanes = unmatched_in(side, item / 2), lane = team_.lane();
        if (!lanes) return;
        int before = 0;
        for (int tile = lane; tile < item / 2; tile += 32) before += side.tiles[tile].note;
        const int slot = warp_sum(before) + __popc(lanes & ((1u << lane) - 1));
        if (lanes >> lane & 1) memory_.list(item % 2)[slot].bidder = item / 2 * kTile + lane;
      });
      team_.sync();
      team_.for_each_thread(unmatched_, [&](int slot) {
        const int x = memory_.list(0)[slot].bidder, y = memory_.list(1)[slot].bidder;
        memory_.side(0).mates[x] = y, memory_.side(1).mates[y] = x;
      });
      team_.sync();
    }
    return sum([&](int i) {
      const Side<W> x = memory_.side(0), y = memory_.side(1);
      return true_cost(x.points[i].at, y.points[x.mates[i]].at, p_.squared);
    });
  }

  // A round takes about as long with few bidders as with many.
  static __device__ __forceinline__ float effort(int) { return 1.f / 60; }

  static __device__ __forceinline__ bool interrupted() { return false; }

  __device__ __forceinline__ bool along_curves() const { return along_curves_; }

  __device__ __forceinline__ void write(const Team<W>& writers, int64_t* match) const {
    const Side<W> x = memory_.side(0), y = memory_.side(1);
    writers.for_each_thread(count(), [&](int i) { match[x.indices[i]] = y.indices[x.mates[i]]; });
  }

 private:
  // An owner's object can be this much further from its least value than epsilon.
  static __device__ __forceinline__ P tie_range(P epsilon) { return epsilon / 4; }

  // Planes pay where a bid would visit many tiles. Along a curve, plain costs make it visit most.
  __device__ __forceinline__ bool has_planes() const {
    return memory_.size() > 2048 || (along_curves_ && !p_.squared);
  }

  __device__ __forceinline__ void read(int which, int stride) const {
    const Side<W> side = memory_.side(which);
    set_points(team_, memory_, side, [&](int i) {
      return p_.side[which].template point<W>(sample_, side.indices[i * stride]) * factor_;
    });
  }

  __device__ __forceinline__ int count() const { return memory_.count(); }
  __device__ __forceinline__ Side<W> bidders() const { return memory_.side(bidding_); }
  __device__ __forceinline__ Side<W> objects() const { return memory_.side(bidding_ ^ 1); }

  template <class Visit>
  __device__ __forceinline__ void change_prices(const Side<W>& side, Visit&& visit) const {
    emd::change_prices(team_, memory_, side, unit_, has_planes(), visit);
  }

  // Calls use(slot, bidder, offer) with one thread for each entry of the current list, or without a
  // list for each bidder. With `kLead` the amount is the lead, and otherwise the least value.
  template <bool kLead, class Use>
  __device__ __forceinline__ void for_each_offer(const Listed<W>* list, int entries,
                                                 const Memory<W>& of_objects, P tie_range,
                                                 Use&& use) {
    // A barrier between the copies takes as long as about this many bids.
    constexpr int kWorthSharing = 48;
    const auto bidder_in = [](const Listed<W>* list, int slot) {
      return list ? list[slot].bidder : slot;
    };
    const bool shares = copies_.team.blocks() > 1 && entries > kWorthSharing;
    Offer<W>* offers = copies_.offers + copies_.turn * memory_.size();
    const Listed<W>* ours = list;
    int our_entries = entries;
    if (shares) {
      Listed<W>* spare = memory_.list(current_ ^ 1);
      team_.for_each_warp(ceil_div(entries, 32), [&](int item) {
        const int slot = 32 * item + team_.lane(), i = bidder_in(list, min(slot, entries - 1));
        const bool mine = slot < entries && i % copies_.team.blocks() == copies_.team.rank();
        team_.append(spare, mine, Listed<W>{i});
      });
      ours = spare, our_entries = team_.sync_and_tally().listed;
    }
    team_.for_each_warp(our_entries, [&](int slot) {
      const int i = bidder_in(ours, slot);
      const Bid<W> bid = best_for<kLead>(i, bidders().points[i].at, of_objects, objects(), unit_,
                                         has_planes(), tie_range);
      const Offer<W> offer{bid.object, kLead ? bid.second - bid.best : bid.best};
      __syncwarp();
      if (team_.lane() == 0) shares ? void(offers[i] = offer) : use(slot, i, offer);
    });
    if (!shares) return;
    copies_.team.sync();
    copies_.turn ^= 1;
    team_.for_each_thread(entries, [&](int slot) {
      const int i = bidder_in(list, slot);
      use(slot, i, offers[i]);
    });
  }

  __device__ __forceinline__ P own_value(int bidder) const {
    const PricedPoint<W> object = objects().points[bidders().mates[bidder]];
    return P(unit_.cost(object.at - bidders().points[bidder].at)) + object.price;
  }

  // Lists the unmatched bidders, after unmatching those for which gives_up(bidder) holds.
  template <class GivesUp>
  __device__ __forceinline__ int list_unmatched(GivesUp&& gives_up) {
    team_.for_each_warp(memory_.tiles(), [&](int tile) {
      const int i = tile * kTile + team_.lane();
      int& mate = bidders().mates[i];
      if (mate >= 0 && gives_up(i)) objects().mates[mate] = -1, mate = -1;
      team_.append(memory_.list(current_), i < count() && mate < 0, Listed<W>{i});
    });
    return unmatched_ = team_.sync_and_tally().listed;
  }

  // Of term(place) over a cloud, in a fixed order. It ends with a barrier.
  template <class Term>
  __device__ __forceinline__ double sum(Term&& term) {
    team_.for_each_warp(memory_.tiles(), [&](int tile) {
      const int i = tile * kTile + team_.lane();
      const double of_tile = warp_sum(i < count() ? term(i) : 0.0);
      if (team_.lane() == 0) memory_.sums()[tile] = of_tile;
    });
    team_.sync();
    double mine = 0;
    for (int tile = team_.lane(); tile < memory_.tiles(); tile += 32) mine += memory_.sums()[tile];
    team_.sync();
    return warp_sum(mine);
  }

  Team<W> team_;
  Copies<W> copies_;
  Memory<W> memory_;
  const ForwardParams& p_;
  const int64_t sample_;
  const W factor_;  // of the coordinates
  bool along_curves_;
  Unit<W> unit_;
  int bidding_ = 0;    // the side
  int current_ = 0;    // the list that has the unmatched bidders
  int unmatched_ = 0;  // their number
  P sum_of_pair_ = 0;  // a bidder's price plus its least value, when it was priced
};

}  // namespace matchops::emd
