// Bertsekas's auction with epsilon-scaling, and shortest augmenting paths for when it stalls. This
// file has the steps that the CPU and the GPU share.
//
// The points of one cloud bid for those of the other, the objects. An object's value to a bidder is
// its cost plus its price. A bidder takes the object of least value, and raises its price by the
// lead over the second least, plus epsilon. For any prices, the sum of all bidders' least values
// minus the sum of the prices is a lower bound on the total. So phases with ever smaller epsilon
// follow each other until a matching is within the tolerance of that bound.
//
// Three things keep the number of steps low:
// - A phase leaves its last few bidders unmatched, as they would take most of its time. They are
//   paired with the free objects in any order, which the tolerance has room for.
// - When bids stop matching points, as in a price war along a line, a search for shortest paths
//   from the unmatched bidders raises all prices at once, and matches at least one of them (after
//   Goldberg and Kennedy's global price update).
// - The two clouds swap roles after each search and each phase. Prices that are worked out from the
//   other side give a tighter bound, and lead bidders along the paths that a search has found.
//
// Along curves (curves.h) a bidder that is left over costs a later phase a whole search, as its
// path changes the prices everywhere. So with plain costs the first epsilon is larger there, and no
// bidder is left.
//
// A search also moves only one point past any place on a curve, where about sqrt(N) must pass if
// the points are random. So coarse stages come first, with one in 4^k of each cloud's points.
// Each takes its prices from the one before, and then has only a few points left to move.
//
// If the total falls so far that the unit (costs.h) is too coarse, as between distant clusters, all
// starts again with a finer one. A sample is given up only after a phase with an epsilon of one
// unit. That is within 2 N units of the optimum, which has at least 2^26, so 1% is certain up to
// 2^18 points.
//
// A Market holds a sample's points, prices and matching, and has these members:
//   open(unit, stride)         takes one in `stride` of each cloud's points, unmatched and at 0
//   double price_bidders(stride)    prices each bidder so that the objects could bid for it, and
//                              returns the lower bound in units. Unless the stride is 0, it first
//                              takes new, unmatched bidders as `open` does.
//   swap_roles()
//   int release(epsilon)       after price_bidders, unmatches the bidders whose object is over
//                              epsilon from their least value; returns how many are now unmatched
//   int bid(epsilon)           a round in which each unmatched bidder bids once; returns the same
//   Searched search(epsilon, horizon)    swaps roles if it has matched any
//   double complete()          pairs what is unmatched, and returns the true total
//   float effort(unmatched)    what a round costs, as a share of what a search does
//   bool interrupted()
//   bool along_curves()
#pragma once

#include "clouds/emd/costs.h"
#include "common/integer.h"

namespace matchops::emd {

template <class W>
struct Bid {
  Price<W> best = kTooDear<W>, second = kTooDear<W>;  // the two least values
  int object = 0;                                     // that has the least
};

template <class W>
struct Searched {
  int unmatched;
  Price<W> depth;  // how far it has looked: the horizon, unless it found enough before that
};

// Whether a search from so many bidders has reached enough free objects to stop.
MATCHOPS_INLINE bool reached_enough(int reached, int unmatched) {
  return 4 * reached >= 3 * unmatched;
}

constexpr int kRefinement = 4;  // from one coarse stage to the next

// The stride that leaves a few dozen points. It is over 1 for any cloud that lies along curves.
MATCHOPS_INLINE int coarsest_stride(int count) {
  int stride = 1;
  while (count >= 16 * kRefinement * stride) stride *= kRefinement;
  return stride;
}

// Bids, and searches whenever a search's worth of rounds has not halved the unmatched bidders.
template <class W, class Market>
MATCHOPS_LOCAL void run_phase(Market& market, Price<W> epsilon, int may_remain) {
  using P = Price<W>;
  constexpr P kWidest = 5 * (kCap<W> / 2);  // within which any bidder reaches any free object
  const auto horizon_for = [&](P wanted) {
    return wanted >= kWidest / 2 ? kWidest : 2 * (wanted > 8 * epsilon ? wanted : 8 * epsilon);
  };
  int unmatched = market.release(epsilon), before = unmatched;
  P horizon = horizon_for(0);
  float effort = 0;
  while (unmatched > may_remain && !market.interrupted()) {
    if (effort < 1) {
      effort += market.effort(unmatched);
      unmatched = market.bid(epsilon);
      if (2 * unmatched <= before) before = unmatched, effort = 0;
    } else {
      const Searched<W> searched = market.search(epsilon, horizon);
      horizon = horizon_for(searched.depth < horizon ? searched.depth : 2 * horizon);
      if (searched.unmatched < unmatched) before = unmatched = searched.unmatched, effort = 0;
    }
  }
}

// Prices each cloud from the other, and returns the lower bound in units. A loop, so that the GPU's
// kernel has one copy of the step.
template <class Market>
MATCHOPS_LOCAL double price_both(Market& market, int stride) {
  for (bool first = true;; first = false) {
    const double bound = market.price_bidders(stride);
    if (!first) return bound;
    market.swap_roles();
  }
}

// Returns the total of a matching within the tolerance, or NaN. `longest` is at least any cost.
template <class W, class Market>
MATCHOPS_LOCAL double solve(Market& market, int count, double longest, bool squared,
                            double tolerance) {
  using clouds::larger, clouds::smaller;
  constexpr double kRounding = sizeof(W) == 4 ? 0x1p-21 : 0x1p-50;
  double upper = longest * count, lower = 0;  // the best bounds on the optimum so far
  const auto next_cap = [&] {
    return larger(smaller(2 * upper, longest), Unit<W>::least_cap(squared));
  };
  while (true) {
    const double cap = next_cap();
    const Unit<W> unit(cap, squared);
    // The first matching is of nearest neighbours, which settles clouds that nearly coincide.
    market.open(unit, 1);
    market.price_bidders(0);
    market.swap_roles();
    market.release(0);
    const int contested = count > 1 ? market.bid(1) : 0;
    const bool in_stages = market.along_curves() && 8 * contested > count;
    const bool leaves_none = in_stages || (market.along_curves() && !squared);
    int stride = 1;
    bool refines = false;  // whether a phase follows a coarse stage
    for (double epsilon = kCap<W>;;) {
      const double total = market.complete();
      if (market.interrupted()) return NAN;
      const bool has_refined = refines;
      refines = stride > 1;
      if (!refines && (total == 0 || count == 1)) return total;
      if (!refines) upper = smaller(upper, total);
      // A bidder ends up about 0.35 epsilon from its least value, so this epsilon uses 70% of the
      // tolerance. The bidders that remain unmatched get most of the rest.
      const double per_point = 1 / (ceil_div(count, stride) * unit.size());
      const double share = 2 * tolerance * per_point;
      // Starting again would repeat the coarse stages, so after them a coarser unit will do.
      const double least_epsilon = in_stages && epsilon < kCap<W> ? 8 : 64;
      const bool needs_finer_unit =
          !refines && smaller(share * upper, epsilon) < least_epsilon && 2 * next_cap() < cap;
      if (needs_finer_unit && !has_refined) break;

      stride = ceil_div(stride, kRefinement);
      const double bound = price_both(market, refines ? stride : 0);
      double remaining = 0;
      if (refines) {
        const double least = bound / ceil_div(count, stride), gap = total * per_point - least;
        epsilon = larger(smaller(epsilon, gap / 4), 2 * larger(tolerance, 0.01) * least);
        epsilon = larger(std::floor(smaller<double>(epsilon, kCap<W> / 8)), 1.0);
      } else {
        lower = larger(lower, bound * unit.size());
        if (total <= (1 + tolerance + kRounding) * lower) return total;
        if (needs_finer_unit) break;
        if (epsilon == 1) return NAN;
        if (epsilon == kCap<W> && in_stages) {
          market.open(unit, stride = coarsest_stride(count));
          continue;
        }
        const double gap = (upper - lower) * per_point, last = share * lower;
        const double first = leaves_none ? 3 * gap : gap / 10;
        const double wanted = epsilon == kCap<W> ? first : smaller(epsilon / 8, 0.4 * gap);
        const double most = smaller<double>(epsilon / 1.5, kCap<W> / 8);
        epsilon = larger(std::floor(smaller(wanted < 1.5 * last ? last : wanted, most)), 1.0);
        const bool may_be_last = epsilon <= larger(share * upper, 8.0);
        remaining = larger(0.15 * epsilon / kCap<W>, may_be_last ? 0 : 0.005);
      }
      run_phase<W>(market, Price<W>(epsilon), leaves_none ? 0 : int(remaining * count));
    }
  }
}

// At least the cost of any pair in a box.
template <class W>
MATCHOPS_LOCAL double longest_in(const Box<W>& bounds, W factor, bool squared) {
  return 1.001 * true_cost(bounds.low * factor, bounds.high * factor, squared);
}

}  // namespace matchops::emd
