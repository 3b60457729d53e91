// The auction's costs and prices, for the CPU and the GPU.
//
// Costs are rounded down to whole units, so that the lower bound is exact and every bid raises a
// price. They are also capped, at the longest pair or at twice the total of a known matching, as no
// better matching has such a pair. The unit follows from the cap.
#pragma once

#include <limits>

#include "clouds/emd/params.h"
#include "common/fast_math.h"

namespace matchops::emd {

template <class W>
using Price = std::conditional_t<sizeof(W) == 4, int, long long>;

// The cap, in units. Prices start from 0 to one cap, and a cost plus a price stays under five.
template <class W>
constexpr Price<W> kCap = sizeof(W) == 4 ? 1 << 28 : Price<W>(int64_t{1} << 44);

// Padding lies infinitely far away and has this price, so nobody wants it.
template <class W>
constexpr Price<W> kPaddingPrice = 4 * kCap<W>;

template <class W>
constexpr Price<W> kTooDear = kCap<W> + kPaddingPrice<W>;

// A power of two that brings a sample's largest coordinate to the limit of usable ones. It is never
// below 1, so it loses no bit, and it leaves the most room below for small distances.
template <class W>
struct Magnification {
  int exponent;

  MATCHOPS_INLINE explicit Magnification(const Box<W>& bounds) {
    std::frexp(clouds::larger(reach(bounds.low), reach(bounds.high)), &exponent);
    exponent = int(clouds::smaller<W>((sizeof(W) == 4 ? 60 : 499) - exponent,
                                      std::numeric_limits<W>::max_exponent - 1));
  }

  MATCHOPS_INLINE W factor() const { return std::ldexp(W(1), exponent); }

  MATCHOPS_INLINE W undo(double cost, bool squared) const {
    return W(std::ldexp(cost, squared ? -2 * exponent : -exponent));
  }
};

// The cost of a pair, neither rounded nor capped.
template <class W>
MATCHOPS_LOCAL double true_cost(const Point<W>& a, const Point<W>& b, bool squared) {
  const Point<double> apart{double(a.x) - b.x, double(a.y) - b.y, double(a.z) - b.z};
  if (squared) return apart.dot(apart);
  // The square of a difference of doubles can underflow.
  return sizeof(W) == 4 ? std::sqrt(apart.dot(apart)) : hypot(hypot(apart.x, apart.y), apart.z);
}

// Turns differences of coordinates into costs. They are scalars on the GPU and vectors on the CPU.
template <class W>
class Unit {
 public:
  // The least cap for which the factor and its square are finite.
  static MATCHOPS_INLINE double least_cap(bool squared) {
    return sizeof(W) == 8 ? 0x1p-970 : squared ? 0x1p-224 : 0x1p-98;
  }

  Unit() = default;
  MATCHOPS_LOCAL Unit(double cap, bool squared)
      : factor_(W(squared ? std::sqrt(kCap<W> / cap) : kCap<W> / cap)), squared_(squared) {}

  // The true cost of one unit.
  MATCHOPS_LOCAL double size() const { return 1 / (factor_ * double(squared_ ? factor_ : 1)); }

  // A difference of coordinates times the factor has a length, or a square, that is in units.
  MATCHOPS_LOCAL W factor() const { return factor_; }
  MATCHOPS_LOCAL bool squared() const { return squared_; }

  // The caller rounds this down.
  template <class V>
  MATCHOPS_LOCAL V cost(const Point<V>& apart) const {
    return scaled_cost(apart, factor_);
  }

  // No more than the cost of any point in a box, however the two are rounded.
  template <class V>
  MATCHOPS_LOCAL V least_cost(const Point<W>& from, const Point<V>& low,
                              const Point<V>& high) const {
    const auto gap = [](W at, V low, V high) {
      return clouds::larger(clouds::larger(low - at, at - high), V{});
    };
    return scaled_cost(Point<V>{gap(from.x, low.x, high.x), gap(from.y, low.y, high.y),
                                gap(from.z, low.z, high.z)},
                       factor_ * kBoxShare);
  }

 private:
  // The GPU's square root is approximate. On the CPU each step of a cost is monotonic, so a box
  // needs no margin, and one of equal points is ruled out by a tie.
#ifdef __CUDACC__
  static constexpr W kBoxShare = W(1 - (sizeof(W) == 4 ? 0x1p-20 : 0x1p-49));
#else
  static constexpr W kBoxShare = 1;
#endif

  // Scaling comes before squaring, so a square overflows only above the cap and underflows only
  // below a unit. A pair must cost the same wherever this is inlined: the sum starts from a
  // constant, which leaves the compiler only one way to fuse it.
  template <class V>
  MATCHOPS_LOCAL V scaled_cost(const Point<V>& apart, W factor) const {
    constexpr W kMost = W(kCap<W>);
    const V x = apart.x * factor, y = apart.y * factor, z = apart.z * factor;
    const V square = W(0x1p-60) + x * x + y * y + z * z;
    const V capped = fast::min(square, V{} + (squared_ ? kMost : kMost * kMost));
    return squared_ ? capped : fast::sqrt(capped);
  }

  W factor_;
  bool squared_;
};

}  // namespace matchops::emd
