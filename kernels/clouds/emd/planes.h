// A lower bound on the values of the objects in a box, for the CPU and the GPU.
//
// The plain bound is the cost of a box's near side plus its least price. That is loose wherever
// points have far to move, as prices then fall about as fast as costs rise, and the least price is
// on the far side. So a box also keeps a plane that lies under its prices. A cost is convex, and
// lies over its tangent. The sum of the two planes is least in a corner of the box:
//
//   price(middle + d) >= least price + offset + slope . d
//   cost(middle + d)  >= cost(middle) + gradient . d
//   value             >= least price + offset + cost(middle) - |slope + gradient| . half
//
// Where the slopes cancel, this is off by the square of the box's size, and the plain bound by the
// size itself. Any slope gives a valid bound, and that of a least-squares fit a good one. Lengths
// are scaled as in Unit. V is a scalar on the GPU, and on the CPU a vector with a lane for each
// box.
#pragma once

#include "clouds/emd/costs.h"

namespace matchops::emd {

// Each term of a bound gives way by this share of its size, which covers its own rounding and that
// of the cost. A bound that was too high could lead a search for paths round in a circle.
template <class W>
constexpr W kPlaneRounding = sizeof(W) == 4 ? 0x1p-19 : 0x1p-48;

template <class V, class W>
MATCHOPS_LOCAL Point<V> in_all_lanes(const Point<W>& point) {
  return {V{} + point.x, V{} + point.y, V{} + point.z};
}

template <class V>
MATCHOPS_LOCAL Point<V> magnitudes(const Point<V>& of) {
  using clouds::larger;
  return {larger(of.x, -of.x), larger(of.y, -of.y), larger(of.z, -of.z)};
}

// Whether a box is small enough in this unit that a fit cannot overflow.
template <class W>
MATCHOPS_LOCAL bool takes_a_plane(const Box<W>& box, const Unit<W>& unit) {
  return reach(box.high - box.low) * unit.factor() <= W(kCap<W>);
}

template <class V>
struct CentredBox {
  Point<V> middle;  // not scaled
  Point<V> half;    // of its sides
};

template <class W>
MATCHOPS_LOCAL CentredBox<W> centred(const Box<W>& box, const Unit<W>& unit) {
  using clouds::larger;
  const Point<W> middle = box.high - (box.high - box.low) * W(0.5);
  const Point<W> below = middle - box.low, above = box.high - middle;
  const Point<W> half{larger(below.x, above.x), larger(below.y, above.y), larger(below.z, above.z)};
  return {middle, half * unit.factor()};
}

template <class V>
struct alignas(alignof(V) > 16 ? alignof(V) : 16) PricePlane {
  Point<V> slope;
  V offset;  // minus infinity for a box that has no plane

  MATCHOPS_LOCAL bool exists() const { return offset != -INFINITY; }

  // What a point allows the offset to be, from its price less the least, and its place.
  template <class W>
  static MATCHOPS_LOCAL V allowed(const V& excess, const Point<V>& from_middle,
                                  const Point<W>& slope) {
    return (1 - kPlaneRounding<W>)*excess - from_middle.dot(in_all_lanes<V>(slope));
  }

  // From the least of those.
  static MATCHOPS_LOCAL PricePlane under(V allowed, const Point<V>& slope, const Point<V>& half,
                                         const Unit<V>& unit) {
    const V of_cost = half.dot(unit.squared() ? half : Point<V>{1, 1, 1});
    const V terms = std::abs(allowed) + magnitudes(slope).dot(half) + of_cost;
    return {slope, allowed - kPlaneRounding<V> * terms};
  }

  // The least within a box of this plane plus `base - tilt . d`. The base is not negative.
  template <class W>
  MATCHOPS_LOCAL V least_with(const V& base, const Point<V>& tilt, const Point<V>& half) const {
    return (1 - kPlaneRounding<W>)*base + offset - magnitudes(slope - tilt).dot(half);
  }

  // What no object's value falls below, once the box's least price is added. It is no less than
  // `plain`, which is Unit::least_cost.
  template <class W>
  MATCHOPS_LOCAL V least_cost(const V& plain, const Point<W>& from, const CentredBox<V>& box,
                              const Unit<W>& unit) const {
    const Point<V> apart = (box.middle - in_all_lanes<V>(from)) * (V{} + unit.factor());
    const V square = W(0x1p-60) + apart.dot(apart);
    const V to_gradient = unit.squared() ? V{} + 2 : fast::rsqrt(square);
    const V cost = unit.squared() ? square : square * to_gradient;
    const V sloped = least_with<W>(cost, apart * -to_gradient, box.half);
    return fast::min(clouds::larger(sloped, plain), V{} + W(kCap<W>));  // NaN gives `plain`
  }
};

// Turns the sum of a box's points, weighted by their prices less the mean price, into the slope of
// a least-squares fit. It is the inverse of the points' scatter matrix.
template <class W>
struct alignas(16) Regression {
  Point<W> rows[3];

  // sum(term) adds up term(point) over `count` points, which are relative to the middle.
  template <class Sum>
  static MATCHOPS_LOCAL Regression of(int count, Sum&& sum) {
    double sums[3], scatter[3][3];
    MATCHOPS_UNROLL
    for (int a = 0; a < 3; ++a) {
      sums[a] = sum([a](const Point<W>& at) { return double(at.along(a)); });
      MATCHOPS_UNROLL
      for (int b = 0; b <= a; ++b) {
        scatter[a][b] = scatter[b][a] =
            sum([a, b](const Point<W>& at) { return double(at.along(a)) * at.along(b); });
      }
    }
    // The ridge leaves a flat or straight box without a slope across it.
    const double ridge = 1 + 1e-3 * (scatter[0][0] + scatter[1][1] + scatter[2][2]);
    const auto entry = [&](int a, int b) {
      return scatter[a % 3][b % 3] - sums[a % 3] * sums[b % 3] / count + (a % 3 == b % 3) * ridge;
    };
    const auto cofactors = [&](int a) {
      const auto at = [&](int b) {
        return entry(a + 1, b + 1) * entry(a + 2, b + 2) -
               entry(a + 1, b + 2) * entry(a + 2, b + 1);
      };
      return Point<double>{at(0), at(1), at(2)};
    };
    const double factor = 1 / cofactors(0).dot({entry(0, 0), entry(0, 1), entry(0, 2)});
    const auto row = [&](int a) {
      const Point<double> exact = cofactors(a) * factor;
      return Point<W>{W(exact.x), W(exact.y), W(exact.z)};
    };
    return {{row(0), row(1), row(2)}};
  }

  MATCHOPS_LOCAL Point<W> slope(const Point<W>& sum) const {
    return {rows[0].dot(sum), rows[1].dot(sum), rows[2].dot(sum)};
  }
};

}  // namespace matchops::emd
