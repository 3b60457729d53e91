// Bertsekas's auction with epsilon-scaling, for the CPU and the GPU.
//
// The points of x bid for those of y. Each takes the one whose cost plus price is least, and raises
// that price by its lead over the second best, plus epsilon. A phase ends when all have one. For
// any prices, sum_i min_j (cost + price) - sum_j price is a lower bound, so phases with ever
// smaller epsilon follow until the matching is within the tolerance of that.
//
// Costs are rounded down to integers, so that the bound is exact and every bid raises a price. They
// are also capped at twice the total of a known matching, as no better one has such a pair. If the
// total falls so far that the unit is too coarse, as between distant clusters, all starts again
// with a finer one. A sample is given up only at the finest unit, after a phase with an epsilon
// of 1. That phase is within 2N units of the optimum, of at least 2^26, so 1% is certain for N up
// to 2^18.
#pragma once

#include <limits>

#include "clouds/emd/params.h"

namespace matchops::emd {

template <class W>
using Price = std::conditional_t<sizeof(W) == 4, int32_t, int64_t>;

// The cap on a cost, in units. With a price and epsilon it stays under seven times that.
template <class W>
constexpr Price<W> kCap = sizeof(W) == 4 ? 1 << 28 : Price<W>(int64_t{1} << 44);

template <class W>
constexpr Price<W> kNever = std::numeric_limits<Price<W>>::max();

// A power of two that brings the clouds to about unit size, where no square overflows or vanishes.
template <class W>
struct UnitScale {
  int exponent;

  MATCHOPS_INLINE explicit UnitScale(const Box<W>& bounds) {
    constexpr int kMaxExponent = std::numeric_limits<W>::max_exponent - 8;
    int size, far;
    std::frexp(reach(bounds.high - bounds.low), &size);
    std::frexp(clouds::larger(reach(bounds.low), reach(bounds.high)), &far);
    exponent = clouds::smaller<W>(-size, kMaxExponent - clouds::larger<W>(far, 0));
  }

  MATCHOPS_INLINE W factor() const { return std::ldexp(W(1), exponent); }

  MATCHOPS_INLINE W undo(double cost, bool squared) const {
    return W(std::ldexp(cost, squared ? -2 * exponent : -exponent));
  }
};

// What a bidder adds to its view of each object: less than half of epsilon, and different for each
// pair. Without it, bidders at one place would all want the same one of many equally good objects.
template <class W>
struct TieBreak {
  using Bits = std::make_unsigned_t<Price<W>>;

  Bits factor;
  int shift;

  MATCHOPS_INLINE TieBreak(int bidder, int epsilon_bits)
      : factor(epsilon_bits > 2
                   ? Bits(2 * bidder + 1) * Bits(0x9e3779b97f4a7c15 >> (64 - 8 * sizeof(Bits)))
                   : 0),
        shift(epsilon_bits > 2 ? 8 * sizeof(Bits) - (epsilon_bits - 2) : 0) {}
};

template <class W>
struct Bid {
  Price<W> best = kNever<W>, second = kNever<W>;
  int object = 0;

  // Ties go to the lower object, so it does not matter how the objects were divided.
  MATCHOPS_INLINE void merge(const Bid& other) {
    const bool theirs = other.best < best || (other.best == best && other.object < object);
    const Price<W> loser = theirs ? best : other.best, runner_up = theirs ? other.second : second;
    second = loser < runner_up ? loser : runner_up;
    if (theirs) best = other.best, object = other.object;
  }
};

// Returns the total of a matching within the tolerance, or NaN. `longest` is at least any cost. The
// market starts with some matching, and has:
//   total(): that of its matching;
//   open(per_cost): takes a new unit, and prices each object so that its nearest bidder pays kCap;
//   bound(): lowers all prices by the least, and returns the lower bound in units;
//   run_phase(epsilon, epsilon_bits): finds a new matching.
template <class W, class Market>
MATCHOPS_LOCAL double solve(Market& market, int count, double longest, double tolerance) {
  using clouds::larger;
  constexpr double kRounding = sizeof(W) == 4 ? 0x1p-21 : 0x1p-50;
  constexpr double kNothing = sizeof(W) == 4 ? 0x1p-96 : 0x1p-900;
  double total = market.total(), least = 0, cap = 0, unit = 0, epsilon = 0;
  bool reopen = true;
  while (count > 1 && total > kNothing) {
    if (reopen) {
      cap = clouds::smaller(2 * total, longest);
      const W per_cost = W(kCap<W> / cap);
      unit = 1 / double(per_cost), epsilon = kCap<W> / 2;
      market.open(per_cost);
    }
    const double bound = market.bound() * unit;
    least = larger(least, bound);
    if (total <= (1 + tolerance + kRounding) * least) break;
    // A bidder ends up about half of epsilon from its best.
    const double wanted = larger((total - bound) / 4, 1.5 * tolerance * least) / (count * unit);
    const bool finest = epsilon == 1;
    epsilon = larger(std::floor(clouds::smaller(wanted, epsilon / 1.5)), 1.0);
    reopen = epsilon < 8 && cap > 4 * total;
    if (reopen) continue;
    if (finest) return NAN;
    int bits;
    std::frexp(epsilon, &bits);
    market.run_phase(Price<W>(epsilon), bits);
    total = market.total();
  }
  return total;
}

// The longest that a pair in a box can cost.
template <class W>
MATCHOPS_INLINE double longest_in(const Box<W>& bounds, W scale, bool squared) {
  const Point<W> diagonal = (bounds.high - bounds.low) * scale;
  return 1.001 * (squared ? diagonal.dot(diagonal) : std::sqrt(diagonal.dot(diagonal)));
}

}  // namespace matchops::emd
