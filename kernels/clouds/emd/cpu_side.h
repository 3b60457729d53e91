// One cloud of a sample on the CPU: its points in the order of a k-d tree, their prices and mates,
// and boxes that bound those prices (cpu_row.h), so that a bidder can skip what is too far or dear.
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
#include "clouds/emd/cpu_row.h"
#include "clouds/emd/curves.h"
#include "common/arena.h"

namespace matchops::emd {

constexpr int kMaxLevels = 4;

// Room for a cloud of up to `size` points, padded to whole leaves.
template <class W>
struct SideMemory {
  W* axes[3];
  Price<W>* prices;
  int* mates;    // places in the other cloud, or -1
  int* indices;  // in the cloud as it was given
  Row<W>* rows[kMaxLevels];
  Regression<W>* regressions;  // one for each leaf

  void take(Arena& arena, int size) {
    const int places = round_up(size, kLeaf);
    for (W*& axis : axes) arena.take(axis, places);
    arena.take(prices, places);
    arena.take(mates, places);
    arena.take(indices, places);
    int below = places / kLeaf;
    arena.take(regressions, below);
    for (Row<W>*& level : rows) arena.take(level, below = ceil_div(below, kFan));
  }
};

template <class W, int kBytes>
class Side : public SideMemory<W> {
  using P = Price<W>;
  using Floats = cpu::Simd<W, kBytes>;
  using Prices = cpu::Simd<P, kBytes>;
  using Vector = typename Floats::Vector;
  using Values = typename Prices::Vector;
  static constexpr int kLanes = Floats::kLanes;

 public:
  using SideMemory<W>::axes, SideMemory<W>::prices, SideMemory<W>::rows;

  // Takes the points, which it reorders. Inlining this and set_unit only slows the build.
  __attribute__((noinline)) Side(const SideMemory<W>& memory, clouds::IndexedPoint<W>* points,
                                 int count)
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
        rows[levels_][box / kFan].set_box(
            box % kFan, box_around(points + first, std::min(span, count - first)));
      }
    }
  }

  bool lies_along_curves() const {
    const auto sum = [](int count, auto term) {
      int total = 0;
      for (int i = 0; i < count; ++i) total += term(i);
      return total;
    };
    const auto box_of = [&](int leaf) { return rows[0][leaf / kFan].box(leaf % kFan); };
    return emd::lies_along_curves<W>(count_ / kLeaf, box_of, sum);
  }

  // A refresh must follow before the next search.
  __attribute__((noinline)) void set_unit(const Unit<W>& unit) {
    unit_ = unit;
    for (int level = 0, span = kLeaf; level < levels_; ++level, span *= kFan) {
      for (int box = 0; box < round_up(ceil_div(count_, span), kFan); ++box) {
        Row<W>& row = rows[level][box / kFan];
        row.start_plane(box % kFan, box < count_ / span, unit);
        if (level || !row.has_plane(box % kFan)) continue;
        this->regressions[box] = Regression<W>::of(kLeaf, [&](auto term) {
          double total = 0;
          for (int i = box * kLeaf; i < (box + 1) * kLeaf; ++i) {
            total += term((point(i) - row.middle(box % kFan)) * unit.factor());
          }
          return total;
        });
      }
    }
  }

  Point<W> point(int i) const { return {axes[0][i], axes[1][i], axes[2][i]}; }

  P value(int object, const Point<W>& from) const {
    return P(unit_.cost(in_all_lanes<Vector>(point(object) - from))[0]) + prices[object];
  }

  P least_price() const { return least<kFan>(rows[levels_ - 1]->price); }

  // Brings the boxes up to date after any change of prices.
  void refresh() {
    cpu::out_of_line<kBytes>([&] {
      for (int level = 0, span = kLeaf; level < levels_; ++level, span *= kFan) {
        for (int box = 0; box * span < count_; ++box) refresh_box(level, box);
      }
    });
  }

  // The same after prices have risen within one leaf. A plane still lies under them then, so it can
  // stop at the first box whose least price is unchanged.
  void refresh(int leaf) {
    for (int level = 0, box = leaf; level < levels_ && refresh_box(level, box); ++level)
      box /= kFan;
  }

  // Calls found(object, value) for the objects whose value is below `limit`, which it may lower,
  // and after those of a leaf end_leaf(leaf).
  template <int kLevel = kMaxLevels - 1, class Found, class EndLeaf>
  void find(const Point<W>& from, const P& limit, Found&& found, EndLeaf&& end_leaf,
            int node = 0) const {
    constexpr int kCount = kLevel < 0 ? kLeaf : kFan;
    P values[kCount];
    uint32_t wanted = 0;
    if (kLevel >= levels_) {
      values[0] = limit - 1, wanted = 1;
    } else {
      MATCHOPS_UNROLL
      for (int i = 0; i < kCount; i += kLanes) {
        const Values some = values_of<kLevel>(node, i, from);
        Prices::store(values + i, some);
        wanted |= cpu::lanes_at_most(some, limit - 1) << i;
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
        find<kLevel - 1>(from, limit, found, end_leaf, node * kFan + i);
      }
      if ((wanted &= ~(1u << i))) wanted &= below<kCount>(values, limit);
      if (!wanted) break;
    }
    if constexpr (kLevel < 0) end_leaf(node);
  }

  // With `kBoth` false, the second least value is not looked for.
  template <bool kBoth>
  Bid<W> best_for(const Point<W>& from) const {
    Bid<W> bid;
    const auto found = [&](int object, P value) {
      bid.second = std::max(bid.best, value);
      if (value < bid.best) bid.best = value, bid.object = object;
    };
    find(from, kBoth ? bid.second : bid.best, found, [](int) {});
    return bid;
  }

 private:
  static Box<W> box_around(const clouds::IndexedPoint<W>* points, int count) {
    Box<W> box = Box<W>::empty();
    for (int i = 0; i < count; ++i) box.include(Box<W>::of(points[i].at));
    return box;
  }

  // From a point to a vector of this cloud's points.
  Point<Vector> apart(int first, const Point<W>& from) const {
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
      bits |= cpu::lanes_at_most(Prices::load(values + i), limit - 1) << i;
    }
    return bits;
  }

  template <int kCount>
  static int place_of_least(const P* values) {
    return __builtin_ctz(below<kCount>(values, least<kCount>(values) + 1));
  }

  // The values of a vector of a leaf's points, or bounds on those within a vector of a row's boxes.
  template <int kLevel>
  Values values_of(int node, int i, const Point<W>& from) const {
    if constexpr (kLevel < 0) {
      const int first = node * kLeaf + i;
      return __builtin_convertvector(unit_.cost(apart(first, from)), Values) +
             Prices::load(prices + first);
    } else {
      const Row<W>& row = rows[kLevel][node];
      return __builtin_convertvector(row.template least_costs<Floats>(i, from, unit_), Values) +
             Prices::load(row.price + i);
    }
  }

  void fit_leaf(int leaf) {
    Row<W>& row = rows[0][leaf / kFan];
    Point<Vector> from_middle[kLeaf / kLanes];
    Vector excess[kLeaf / kLanes];
    for (int k = 0, first = leaf * kLeaf; k < kLeaf / kLanes; ++k, first += kLanes) {
      from_middle[k] = apart(first, row.middle(leaf % kFan)) * (Vector{} + unit_.factor());
      excess[k] =
          __builtin_convertvector(Prices::load(prices + first) - row.price[leaf % kFan], Vector);
    }
    row.fit(leaf % kFan, from_middle, excess, this->regressions[leaf], unit_);
  }

  // Returns whether its least price has changed.
  bool refresh_box(int level, int box) {
    Row<W>& row = rows[level][box / kFan];
    const int i = box % kFan;
    const P before = row.price[i];
    row.price[i] =
        level ? least<kFan>(rows[level - 1][box].price) : least<kLeaf>(prices + box * kLeaf);
    if (row.has_plane(i)) {
      level ? row.template fit<Floats, Prices>(i, rows[level - 1][box], unit_) : fit_leaf(box);
    }
    return row.price[i] != before;
  }

  int count_, levels_ = 0;
  Unit<W> unit_{};
};

}  // namespace matchops::emd
