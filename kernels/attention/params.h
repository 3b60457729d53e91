// Multi-scale deformable attention: deformable sampling in which a group is a head, and point k is
// in level k / P, at a fraction of that level's size.
#pragma once

#include <vector>

#include "common/sampling/problem.h"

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

// The levels' (height, width) as they were given.
struct Shapes {
  static constexpr int kMostInline = 8;

  int count;
  const int64_t* unchecked;  // on the device, or null for the next
  int checked[kMostInline][2];

  // Calls body(index, level) for each, and returns whether they are valid for so many cells.
  template <class Body>
  MATCHOPS_INLINE bool for_each(int cells, Body&& body) const {
    int64_t first = 0;
    bool valid = true;
    for (int l = 0; l < count; ++l) {
      const int64_t height = unchecked ? unchecked[2 * l] : checked[l][0];
      const int64_t width = unchecked ? unchecked[2 * l + 1] : checked[l][1];
      valid &= inside<int64_t>(height, kMaxSide + 1) & inside<int64_t>(width, kMaxSide + 1);
      const int64_t area = valid ? height * width : 0;
      body(l, Level{area ? int(height) : 0, area ? int(width) : 0, int(first)});
      first += area;
    }
    return valid && first == cells;
  }
};

struct Problem : sampling::Problem {
  Divisor level_points;  // P
  Shapes shapes;
  const Level* levels;  // on the device; all empty if the shapes are not valid

  struct Anchor {};

  MATCHOPS_INLINE Anchor anchor(int) const { return {}; }

  template <class W>
  MATCHOPS_INLINE sampling::Sample<W> locate(Anchor, int k, W x, W y) const {
    const Level level = levels[level_points.divide(k)];
    return {
        {scaled(y, level.height), scaled(x, level.width)}, level, W(level.height), W(level.width)};
  }
};

// These compute the gradients that are wanted, or if none is the output. `sizes` has the shapes if
// the host knows them.
void run_on_cpu(const Context& context, const Problem& problem);
void run_on_cuda(const Context& context, Problem problem, const std::vector<int64_t>& sizes);

// CUDA, for most problems. This needs no `levels`, and computes the points' gradients in backward.
bool suits_records(const Context& context, const Problem& problem);
void through_records(const Context& context, const Problem& problem);

// CUDA, for any problem on any device.
void general_forward(const Context& context, const Problem& problem);
void general_point_gradients(const Context& context, const Problem& problem);
void value_gradient(const Context& context, const Problem& problem,
                    const std::vector<int64_t>& sizes);

}  // namespace matchops::attention
