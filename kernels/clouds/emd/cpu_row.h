// Sixteen boxes of the CPU's tree, and lower bounds on the values of the objects within them.
// A leaf's plane (planes.h) is a least-squares fit, and a larger box takes the mean slope of its
// children.
#pragma once

#include "clouds/emd/planes.h"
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

  // Gives a box a level plane. One with padding gets none.
  void start_plane(int i, bool is_full, const Unit<W>& unit) {
    const bool fits = is_full && takes_a_plane(box(i), unit);
    const CentredBox<W> around = fits ? centred(box(i), unit) : CentredBox<W>{};
    middle_.set(i, around.middle);
    half_.set(i, around.half);
    slope_.set(i, {});
    offset_[i] = fits ? 0 : -INFINITY;
  }

  // For a vector of boxes: what no object's value falls below, once the box's least price is added.
  template <class Simd, class V = typename Simd::Vector>
  V least_costs(int i, const Point<W>& from, const Unit<W>& unit) const {
    const V plain =
        unit.least_cost(from, low_.template load<Simd>(i), high_.template load<Simd>(i));
    const CentredBox<V> around{middle_.template load<Simd>(i), half_.template load<Simd>(i)};
    return planes<Simd>(i).least_cost(plain, from, around, unit);
  }

  // Fits the plane of a leaf. `apart` is its points less its middle, and `excess` their prices less
  // the least.
  template <class V, int kVectors>
  void fit(int i, const Point<V> (&apart)[kVectors], const V (&excess)[kVectors],
           const Regression<W>& regression, const Unit<W>& unit) {
    V total{}, x{}, y{}, z{}, lowest = V{} + INFINITY;
    for (const V& some : excess) total += some;
    const W mean = cpu::sum(total) / kLeaf;
    for (int k = 0; k < kVectors; ++k) {
      const V weight = excess[k] - mean;
      x += weight * apart[k].x, y += weight * apart[k].y, z += weight * apart[k].z;
    }
    const Point<W> slope = regression.slope({cpu::sum(x), cpu::sum(y), cpu::sum(z)});
    for (int k = 0; k < kVectors; ++k) {
      lowest = fast::min(lowest, PricePlane<V>::allowed(excess[k], apart[k], slope));
    }
    set_plane(i, slope, lowest, unit);
  }

  // Puts the plane of a larger box under those of its children.
  template <class Floats, class Prices, class V = typename Floats::Vector>
  void fit(int i, const Row& children, const Unit<W>& unit) {
    const auto mean = [](const W(&of)[kFan]) {
      V total{};
      for (int k = 0; k < kFan; k += Floats::kLanes) total += Floats::load(of + k);
      return cpu::sum(total) / kFan;
    };
    const auto& slopes = children.slope_.axes;
    const Point<W> slope{mean(slopes[0]), mean(slopes[1]), mean(slopes[2])};
    V lowest = V{} + INFINITY;
    for (int k = 0; k < kFan; k += Floats::kLanes) {
      const Point<V> apart =
          (children.middle_.template load<Floats>(k) - in_all_lanes<V>(middle(i))) *
          (V{} + unit.factor());
      const V excess = __builtin_convertvector(Prices::load(children.price + k) - price[i], V);
      const V least = children.planes<Floats>(k).template least_with<W>(
          excess, in_all_lanes<V>(slope), children.half_.template load<Floats>(k));
      lowest = fast::min(lowest, least - apart.dot(in_all_lanes<V>(slope)));
    }
    set_plane(i, slope, lowest, unit);
  }

 private:
  template <class Simd>
  PricePlane<typename Simd::Vector> planes(int i) const {
    return {slope_.template load<Simd>(i), Simd::load(offset_ + i)};
  }

  template <class V>
  void set_plane(int i, const Point<W>& slope, const V& offsets, const Unit<W>& unit) {
    const W offset = cpu::fold(offsets, [](auto a, auto b) { return fast::min(a, b); });
    slope_.set(i, slope);
    offset_[i] = PricePlane<W>::under(offset, slope, half_.get(i), unit).offset;
  }

  RowPoints<W> low_, high_, middle_, half_, slope_;
  W offset_[kFan];
};

}  // namespace matchops::emd
