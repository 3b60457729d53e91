// One cloud of a sample on the CPU: its points in the order of a k-d tree, their prices and mates,
// and boxes that know their least price, so that a bidder can skip what is too far or too dear.
//
//   level 1    | box 0            | box 1            | ...    a Row is the 16 children of a box
//   level 0    | box 0 ... box 15 | box 16 ...       |
//   leaves       32 points each
//
// The searches' tree (shared/kd_tree.h) has no prices, and tests one box at a time for a packet of
// points. Here one point tests a vector of boxes.
#pragma once

#include <utility>

#include "clouds/emd/auction.h"
#include "common/arena.h"
#include "common/cpu.h"

namespace matchops::emd {

constexpr int kLeaf = 32, kFan = 16, kMaxLevels = 4;

template <class W>
struct Row {
  W low[3][kFan], high[3][kFan];
  Price<W> price[kFan];
};

// For the leaves of a Row: both ends of each, and what curves.h keeps for them.
template <class W>
struct RowEnds {
  W at[2][3][kFan];
  Price<W> price[2][kFan];
};

// Room for a cloud of up to `size` points, padded to whole leaves.
template <class W>
struct SideMemory {
  W* axes[3];
  Price<W>* prices;
  int* mates;    // places in the other cloud, or -1
  int* indices;  // in the cloud as it was given
  Row<W>* rows[kMaxLevels];
  RowEnds<W>* ends;

  void take(Arena& arena, int size) {
    const int places = round_up(size, kLeaf);
    for (W*& axis : axes) arena.take(axis, places);
    arena.take(prices, places);
    arena.take(mates, places);
    arena.take(indices, places);
    int below = places / kLeaf;
    arena.take(ends, ceil_div(below, kFan));
    for (Row<W>*& level : rows) arena.take(level, below = ceil_div(below, kFan));
  }
};

template <class W, int kBytes>
class Side : public SideMemory<W> {
  using P = Price<W>;
  using Floats = cpu::Simd<W, kBytes>;
  using Prices = cpu::Simd<P, kBytes>;
  using Coordinates = Point<typename Floats::Vector>;
  using Values = typename Prices::Vector;
  static constexpr int kLanes = Floats::kLanes;

 public:
  using SideMemory<W>::axes, SideMemory<W>::prices, SideMemory<W>::rows, SideMemory<W>::ends;

  // Takes the points, which it reorders.
  Side(const SideMemory<W>& memory, clouds::IndexedPoint<W>* points, int count)
      : SideMemory<W>(memory), count_(count) {
    for (int span = 1 << ceil_log2(count); span > kLeaf; span /= 2) {
      for (int first = 0; first + span / 2 < count; first += span) {
        split(points + first, span / 2, std::min(span, count - first));
      }
    }
    for (int i = 0; i < round_up(count, kLeaf); ++i) {
      for (int axis = 0; axis < 3; ++axis) {
        axes[axis][i] = i < count ? points[i].at.along(axis) : INFINITY;
      }
      prices[i] = kPaddingPrice<W>;
      if (i < count) this->indices[i] = points[i].index;
    }
    for (int span = kLeaf; !levels_ || span < count; span *= kFan, ++levels_) {
      for (int box = 0; box < round_up(ceil_div(count, span), kFan); ++box) {
        const int first = std::min(box * span, count);
        const Box<W> bounds = box_around(points + first, std::min(span, count - first));
        Row<W>& row = rows[levels_][box / kFan];
        for (int axis = 0; axis < 3; ++axis) {
          row.low[axis][box % kFan] = bounds.low.along(axis);
          row.high[axis][box % kFan] = bounds.high.along(axis);
        }
        row.price[box % kFan] = kPaddingPrice<W>;
      }
    }
  }

  bool lies_along_curves() const {
    const int stretches = count_ / (kStretch * kLeaf);
    int on_curves = 0;
    for (int stretch = 0; stretch < stretches; ++stretch) {
      on_curves += tiles_on_a_curve<W>(stretch, [&](int leaf) { return box_at(0, leaf); });
    }
    return are_curves(on_curves, stretches);
  }

  // From the next refresh on, searches also use the bound of curves.h. The unit may change later.
  void use_ends(const Unit<W>& unit) {
    end_unit_ = &unit;
    std::fill_n(ends, ceil_div(count_, kFan * kLeaf), RowEnds<W>{});
    for (int leaf = 0, leaves = ceil_div(count_, kLeaf); leaf < leaves; ++leaf) {
      const int first = leaf / kStretch * kStretch;
      const Box<W> outer[2] = {box_at(0, first), box_at(0, std::min(first + kStretch, leaves) - 1)};
      for (int end = 0; end < 2; ++end) {
        const Point<W> at = end_beyond(outer[end], outer[1 - end]);
        for (int axis = 0; axis < 3; ++axis)
          ends[leaf / kFan].at[end][axis][leaf % kFan] = at.along(axis);
      }
    }
  }

  Point<W> point(int i) const { return {axes[0][i], axes[1][i], axes[2][i]}; }

  P value(int object, const Point<W>& from, const Unit<W>& unit) const {
    const Point<W> apart = point(object) - from;
    const typename Floats::Vector zero{};
    return P(unit.cost(Coordinates{zero + apart.x, zero + apart.y, zero + apart.z})[0]) +
           prices[object];
  }

  P least_price() const { return least<kFan>(rows[levels_ - 1]->price); }

  // Brings the boxes up to date after any change of prices.
  void refresh() const {
    for (int level = 0, span = kLeaf; level < levels_; ++level, span *= kFan) {
      for (int box = 0; box * span < count_; ++box) refresh_box(level, box);
    }
  }

  // The same after a change within one leaf.
  void refresh(int leaf) const {
    for (int level = 0, box = leaf; level < levels_ && refresh_box(level, box); ++level)
      box /= kFan;
  }

  // Calls found(object, value) for the objects whose value is below `limit`, which it may lower,
  // and after those of a leaf end_leaf(leaf).
  template <int kLevel = kMaxLevels - 1, class Found, class EndLeaf>
  void find(const Point<W>& from, const Unit<W>& unit, const P& limit, Found&& found,
            EndLeaf&& end_leaf, int node = 0) const {
    constexpr int kCount = kLevel < 0 ? kLeaf : kFan;
    P values[kCount];
    uint32_t wanted = 0;
    if (kLevel >= levels_) {
      values[0] = limit - 1, wanted = 1;
    } else {
      MATCHOPS_UNROLL
      for (int i = 0; i < kCount; i += kLanes) {
        const Values some = values_of<kLevel>(node, i, from, unit);
        Prices::store(values + i, some);
        wanted |= cpu::lanes_at_most(some, Values{} + (limit - 1)) << i;
      }
    }
    if (!wanted) return;
    // The most promising goes first, and usually rules out most others.
    const bool several = wanted & (wanted - 1);
    for (int i = several ? place_of_least<kCount>(values) : __builtin_ctz(wanted);;
         i = __builtin_ctz(wanted)) {
      if constexpr (kLevel < 0) {
        found(node * kLeaf + i, values[i]);
      } else {
        find<kLevel - 1>(from, unit, limit, found, end_leaf, node * kFan + i);
      }
      if ((wanted &= ~(1u << i))) wanted &= below<kCount>(values, limit);
      if (!wanted) break;
    }
    if constexpr (kLevel < 0) end_leaf(node);
  }

  // With `kBoth` false, the second least value is not looked for.
  template <bool kBoth>
  Bid<W> best_for(const Point<W>& from, const Unit<W>& unit) const {
    Bid<W> bid;
    const auto found = [&](int object, P value) {
      bid.second = std::max(bid.best, value);
      if (value < bid.best) bid.best = value, bid.object = object;
    };
    find(from, unit, kBoth ? bid.second : bid.best, found, [](int) {});
    return bid;
  }

 private:
  static Box<W> box_around(const clouds::IndexedPoint<W>* points, int count) {
    Box<W> box = Box<W>::empty();
    for (int i = 0; i < count; ++i) box.include(Box<W>::of(points[i].at));
    return box;
  }

  Box<W> box_at(int level, int box) const {
    const Row<W>& row = rows[level][box / kFan];
    return {one_of(row.low, box % kFan), one_of(row.high, box % kFan)};
  }

  static Point<W> one_of(const W (&at)[3][kFan], int i) { return {at[0][i], at[1][i], at[2][i]}; }

  // From a point to a vector of this cloud's points.
  Coordinates apart(int first, const Point<W>& from) const {
    return {Floats::load(axes[0] + first) - from.x, Floats::load(axes[1] + first) - from.y,
            Floats::load(axes[2] + first) - from.z};
  }

  static void split(clouds::IndexedPoint<W>* points, int left, int count) {
    const int axis = box_around(points, count).longest_axis();
    std::nth_element(points, points + left, points + count,
                     [axis](auto& a, auto& b) { return a.at.along(axis) < b.at.along(axis); });
  }

  template <int kCount>
  static P least(const P* values) {
    P least = values[0];
#pragma GCC unroll 1  // which leaves the loop to the vectoriser
    for (int i = 0; i < kCount; ++i) least = std::min(least, values[i]);
    return least;
  }

  // A bit for each value that is below the limit.
  template <int kCount>
  static uint32_t below(const P* values, P limit) {
    uint32_t bits = 0;
    MATCHOPS_UNROLL
    for (int i = 0; i < kCount; i += kLanes) {
      bits |= cpu::lanes_at_most(Prices::load(values + i), Values{} + (limit - 1)) << i;
    }
    return bits;
  }

  template <int kCount>
  static int place_of_least(const P* values) {
    return __builtin_ctz(below<kCount>(values, least<kCount>(values) + 1));
  }

  // The values of a vector of a leaf's points, or bounds on those within a vector of a row's boxes.
  template <int kLevel>
  Values values_of(int node, int i, const Point<W>& from, const Unit<W>& unit) const {
    if constexpr (kLevel < 0) {
      const int first = node * kLeaf + i;
      return __builtin_convertvector(unit.cost(apart(first, from)), Values) +
             Prices::load(prices + first);
    } else {
      const Row<W>& row = rows[kLevel][node];
      const auto corner = [i](const W(&at)[3][kFan]) {
        return Coordinates{Floats::load(at[0] + i), Floats::load(at[1] + i),
                           Floats::load(at[2] + i)};
      };
      const auto costs = unit.least_cost(from, corner(row.low), corner(row.high));
      Values bounds = __builtin_convertvector(costs, Values) + Prices::load(row.price + i);
      for (int end = 0; kLevel == 0 && end_unit_ && end < 2; ++end) {
        const Coordinates at = corner(ends[node].at[end]);
        const auto to_end =
            cost_from_bidder(unit, Coordinates{at.x - from.x, at.y - from.y, at.z - from.z});
        const Values by_end =
            __builtin_convertvector(to_end, Values) + Prices::load(ends[node].price[end] + i);
        bounds = by_end > bounds ? by_end : bounds;
      }
      return bounds;
    }
  }

  void refresh_ends(int leaf) const {
    for (int end = 0; end < 2; ++end) {
      const Point<W> at = one_of(ends[leaf / kFan].at[end], leaf % kFan);
      P lowered[kLeaf];
      for (int i = 0; i < kLeaf; i += kLanes) {
        const auto to_end = cost_from_object(*end_unit_, apart(leaf * kLeaf + i, at));
        Prices::store(lowered + i, Prices::load(prices + leaf * kLeaf + i) -
                                       __builtin_convertvector(to_end, Values));
      }
      ends[leaf / kFan].price[end][leaf % kFan] = least<kLeaf>(lowered) - kEndSlack;
    }
  }

  // Returns whether its price has changed.
  bool refresh_box(int level, int box) const {
    if (end_unit_ && !level) refresh_ends(box);
    const P now =
        level ? least<kFan>(rows[level - 1][box].price) : least<kLeaf>(prices + box * kLeaf);
    return std::exchange(rows[level][box / kFan].price[box % kFan], now) != now;
  }

  int count_, levels_ = 0;
  const Unit<W>* end_unit_ = nullptr;  // null unless it uses the ends
};

}  // namespace matchops::emd
