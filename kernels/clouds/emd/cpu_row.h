// Sixteen boxes of the CPU's tree, and lower bounds on the values of the objects within them.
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
// size itself. Any slope gives a valid bound. A leaf takes that of a least-squares fit, and a
// larger box the mean of its children's. Lengths are scaled as in Unit.
#pragma once

#include "clouds/emd/costs.h"
#include "common/cpu.h"

namespace matchops::emd {

constexpr int kLeaf = 32, kFan = 16;

// One point for each box of a row.
template <class W>
struct RowPoints {
  W axes[3][kFan];

  Point<W> get(int i) const { return {axes[0][i], axes[1][i], axes[2][i]}; }

  void set(int i, const Point<W>& point) {
    for (int axis = 0; axis < 3; ++axis) axes[axis][i] = point.along(axis);
  }

  template <class Simd>
  Point<typename Simd::Vector> load(int i) const {
    return {Simd::load(axes[0] + i), Simd::load(axes[1] + i), Simd::load(axes[2] + i)};
  }
};

template <class V, class W>
Point<V> in_all_lanes(const Point<W>& point) {
  return {V{} + point.x, V{} + point.y, V{} + point.z};
}

template <class V>
Point<V> magnitudes(const Point<V>& of) {
  using clouds::larger;
  return {larger(of.x, -of.x), larger(of.y, -of.y), larger(of.z, -of.z)};
}

// Turns the sum of a leaf's points, weighted by their prices less the mean price, into the slope of
// a least-squares fit. It is the inverse of the points' scatter matrix.
template <class W>
struct Regression {
  Point<W> rows[3];

  template <class PointAt>
  static Regression of(PointAt&& point_at) {
    double sums[3] = {}, scatter[3][3] = {};
    for (int i = 0; i < kLeaf; ++i) {
      const Point<W> point = point_at(i);
      for (int a = 0; a < 3; ++a) {
        sums[a] += point.along(a);
        for (int b = 0; b < 3; ++b) scatter[a][b] += double(point.along(a)) * point.along(b);
      }
    }
    // The ridge leaves a flat or straight leaf without a slope across it.
    const double ridge = 1 + 1e-3 * (scatter[0][0] + scatter[1][1] + scatter[2][2]);
    const auto entry = [&](int a, int b) {
      return scatter[a % 3][b % 3] - sums[a % 3] * sums[b % 3] / kLeaf + (a % 3 == b % 3) * ridge;
    };
    const auto cofactor = [&](int a, int b) {
      return entry(a + 1, b + 1) * entry(a + 2, b + 2) - entry(a + 1, b + 2) * entry(a + 2, b + 1);
    };
    double determinant = 0;
    for (int b = 0; b < 3; ++b) determinant += entry(0, b) * cofactor(0, b);
    Regression inverse;
    for (int a = 0; a < 3; ++a) {
      inverse.rows[a] = {W(cofactor(a, 0) / determinant), W(cofactor(a, 1) / determinant),
                         W(cofactor(a, 2) / determinant)};
    }
    return inverse;
  }

  Point<W> slope(const Point<W>& sum) const {
    return {rows[0].dot(sum), rows[1].dot(sum), rows[2].dot(sum)};
  }
};

template <class W>
class Row {
 public:
  Price<W> price[kFan];  // the least in each box

  Box<W> box(int i) const { return {low_.get(i), high_.get(i)}; }

  Point<W> middle(int i) const { return middle_.get(i); }

  bool has_plane(int i) const { return offset_[i] != -INFINITY; }

  void set_box(int i, const Box<W>& box) {
    low_.set(i, box.low);
    high_.set(i, box.high);
    price[i] = kPaddingPrice<W>;
  }

  // Gives a box a level plane. One with padding gets none, nor does one that is so large in this
  // unit that a fit could overflow.
  void start_plane(int i, bool is_full, const Unit<W>& unit) {
    const Point<W> sides = high_.get(i) - low_.get(i);
    const bool fits = is_full && reach(sides) * unit.factor() <= W(kCap<W>);
    const Point<W> middle = fits ? high_.get(i) - sides * W(0.5) : Point<W>{};
    const Point<W> below = middle - low_.get(i), above = high_.get(i) - middle;
    const Point<W> half{std::max(below.x, above.x), std::max(below.y, above.y),
                        std::max(below.z, above.z)};
    middle_.set(i, middle);
    half_.set(i, fits ? half * unit.factor() : Point<W>{});
    slope_.set(i, {});
    offset_[i] = fits ? 0 : -INFINITY;
  }

  // For a vector of boxes: what no object's value falls below, once the box's least price is added.
  template <class Simd, class V = typename Simd::Vector>
  V least_costs(int i, const Point<W>& from, const Unit<W>& unit) const {
    const V plain =
        unit.least_cost(from, low_.template load<Simd>(i), high_.template load<Simd>(i));
    const Point<V> apart =
        (middle_.template load<Simd>(i) - in_all_lanes<V>(from)) * (V{} + unit.factor());
    const V square = W(0x1p-60) + apart.dot(apart);
    const V to_gradient = unit.squared() ? V{} + 2 : fast::rsqrt(square);
    const V cost = unit.squared() ? square : square * to_gradient;
    const V sloped = least_with<Simd>(i, cost, apart * -to_gradient);
    return fast::min(sloped > plain ? sloped : plain, V{} + W(kCap<W>));  // NaN gives `plain`
  }

  // Fits the plane of a leaf. `apart` is its points less its middle, and `excess` their prices less
  // the least.
  template <class V, int kVectors>
  void fit(int i, const Point<V> (&apart)[kVectors], const V (&excess)[kVectors],
           const Regression<W>& regression, const Unit<W>& unit) {
    V total{}, x{}, y{}, z{}, lowest = V{} + INFINITY;
    for (const V& some : excess) total += some;
    const W mean = sum(total) / kLeaf;
    for (int k = 0; k < kVectors; ++k) {
      const V weight = excess[k] - mean;
      x += weight * apart[k].x, y += weight * apart[k].y, z += weight * apart[k].z;
    }
    const Point<W> slope = regression.slope({sum(x), sum(y), sum(z)});
    for (int k = 0; k < kVectors; ++k) {
      lowest =
          fast::min(lowest, (1 - kRounding) * excess[k] - apart[k].dot(in_all_lanes<V>(slope)));
    }
    set_plane(i, slope, lowest, unit);
  }

  // Puts the plane of a larger box under those of its children.
  template <class Floats, class Prices, class V = typename Floats::Vector>
  void fit(int i, const Row& children, const Unit<W>& unit) {
    const auto mean = [](const W(&of)[kFan]) {
      V total{};
      for (int k = 0; k < kFan; k += Floats::kLanes) total += Floats::load(of + k);
      return sum(total) / kFan;
    };
    const auto& slopes = children.slope_.axes;
    const Point<W> slope{mean(slopes[0]), mean(slopes[1]), mean(slopes[2])};
    V lowest = V{} + INFINITY;
    for (int k = 0; k < kFan; k += Floats::kLanes) {
      const Point<V> apart =
          (children.middle_.template load<Floats>(k) - in_all_lanes<V>(middle(i))) *
          (V{} + unit.factor());
      const V excess = __builtin_convertvector(Prices::load(children.price + k) - price[i], V);
      lowest = fast::min(lowest, children.least_with<Floats>(k, excess, in_all_lanes<V>(slope)) -
                                     apart.dot(in_all_lanes<V>(slope)));
    }
    set_plane(i, slope, lowest, unit);
  }

 private:
  // Each term of a bound gives way by this share of its size, which covers its own rounding and
  // that of the cost. A bound that was too high could lead a search for paths round in a circle.
  static constexpr W kRounding = sizeof(W) == 4 ? 0x1p-19 : 0x1p-48;

  template <class V>
  static W sum(const V& vector) {
    return cpu::fold(vector, [](auto a, auto b) { return a + b; });
  }

  // The least within each box of its plane plus `base - tilt . d`. The base is not negative.
  template <class Simd, class V>
  V least_with(int i, const V& base, const Point<V>& tilt) const {
    return (1 - kRounding) * base + Simd::load(offset_ + i) -
           magnitudes(slope_.template load<Simd>(i) - tilt).dot(half_.template load<Simd>(i));
  }

  template <class V>
  void set_plane(int i, const Point<W>& slope, const V& offsets, const Unit<W>& unit) {
    const W offset = cpu::fold(offsets, [](auto a, auto b) { return fast::min(a, b); });
    const Point<W> half = half_.get(i);
    const W of_cost = half.dot(unit.squared() ? half : Point<W>{1, 1, 1});
    slope_.set(i, slope);
    offset_[i] = offset - kRounding * (std::abs(offset) + magnitudes(slope).dot(half) + of_cost);
  }

  RowPoints<W> low_, high_, middle_, half_, slope_;
  W offset_[kFan];
};

}  // namespace matchops::emd
