// Multi-scale deformable attention: deformable sampling in which a group is a head, and its points
// lie in one level after another, each at a fraction of its level's size.
#pragma once

#include <algorithm>
#include <vector>

#include "sampling/shared/params.h"

namespace matchops::attention {

using sampling::Level;

constexpr int kMaxSide = 1 << 22;  // of a level; ops/functions/_attention.py has the same

// location * size - 0.5. Rounding that would lose the fraction's last bits, and might move it into
// another cell.
template <class W>
MATCHOPS_INLINE Coordinate<W> scaled(W location, int size) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(W) == 4) {
    const float near = fminf(fmaxf(location, -4), 4);
    const float whole = floorf(__fmaf_rd(near, size, -0.5f));
    return {int(whole), fmaf(near, size, -0.5f - whole)};
  }
#endif
  const Coordinate<double> exact = coordinate(0, double(location) * size - 0.5);
  return {exact.cell, W(exact.fraction)};
}

// The levels, or their (height, width) as they were given.
struct Shapes {
  static constexpr int kMaxInline = 8;

  int count;
  const int64_t* unchecked;  // on the device, or null to use the next field
  Level checked[kMaxInline];

  // Calls body(index, level) for each, and returns whether they are valid for so many cells.
  template <class Body>
  MATCHOPS_INLINE bool for_each(int cells, Body&& body) const {
    if (!unchecked) {
      for (int l = 0; l < count; ++l) body(l, checked[l]);
      return true;
    }
    int64_t first = 0;
    bool valid = true;
    for (int l = 0; l < count; ++l) {
      const int64_t height = unchecked[2 * l], width = unchecked[2 * l + 1];
      valid &= uint64_t(height) <= kMaxSide && uint64_t(width) <= kMaxSide;
      const int64_t area = valid ? int64_t{int(height)} * int(width) : 0;
      body(l, Level{area ? int(height) : 0, area ? int(width) : 0, int(first)});
      first += area;
    }
    return valid && first == cells;
  }

  // One level, which is empty if the shapes are not valid.
  MATCHOPS_INLINE Level find(int cells, int index) const {
    if (!unchecked) return checked[index];
    Level found{};
    const bool valid = for_each(cells, [&](int l, const Level& level) {
      if (l == index) found = level;
    });
    return valid ? found : Level{};
  }
};

// Which of a head's points are in which level.
class LevelPoints {
 public:
  LevelPoints() = default;

  // From each level's number of points. Only up to Shapes::kMaxInline levels may differ in that.
  explicit LevelPoints(const std::vector<int64_t>& counts) {
    const auto [least, most] = std::minmax_element(counts.begin(), counts.end());
    most_ = Divisor(*most), equal_ = *least == *most;
    for (int l = 0, first = 0; l < Shapes::kMaxInline; first += counts_[l++].value) {
      firsts_[l] = first;
      if (l < int(counts.size())) counts_[l] = Divisor(counts[l]);
    }
  }

  MATCHOPS_INLINE int most() const { return most_.value; }
  MATCHOPS_INLINE Divisor count(int level) const { return equal_ ? most_ : counts_[level]; }
  MATCHOPS_INLINE int first(int level) const { return equal_ ? level * most() : firsts_[level]; }

  MATCHOPS_INLINE int level_of(int point) const {
    if (equal_) return most_.divide(point);
    int level = 0;
    for (int l = 1; l < Shapes::kMaxInline; ++l) level += point >= firsts_[l];
    return level;
  }

 private:
  bool equal_;
  Divisor most_, counts_[Shapes::kMaxInline];
  int firsts_[Shapes::kMaxInline];
};

struct Problem : sampling::Problem {
  LevelPoints level_points;
  Shapes shapes;
  const Level* levels;  // what shapes.find gives, or null

  struct Anchor {};

  MATCHOPS_INLINE Anchor anchor(int) const { return {}; }

  template <class W>
  MATCHOPS_INLINE sampling::Sample<W> locate(Anchor, int k, W x, W y) const {
    const int l = level_points.level_of(k);
    const Level level = levels ? levels[l] : shapes.find(cells, l);
    return {
        {scaled(y, level.height), scaled(x, level.width)}, level, W(level.height), W(level.width)};
  }
};

using ForwardParams = sampling::Forward<Problem>;
using BackwardParams = sampling::Backward<Problem>;

void run_on_cpu(const Context& context, const ForwardParams& params);
void run_on_cpu(const Context& context, const BackwardParams& params);
// `sizes` has the levels' heights and widths, unless only the device knows them.
void run_on_cuda(const Context& context, ForwardParams params, const std::vector<int64_t>& sizes);
void run_on_cuda(const Context& context, BackwardParams params, const std::vector<int64_t>& sizes);

}  // namespace matchops::attention
