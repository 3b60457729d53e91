// Bilinear interpolation in an image that is zero outside, for the CPU and the GPU.
//
// Corner 2 * dy + dx of a position is the cell (y.cell + dy, x.cell + dx).
#pragma once

#include <cmath>
#include <cstdint>

#include "common/integer.h"

namespace matchops {

template <class W>
struct Coordinate {
  int cell;
  W fraction;  // in [0, 1]
};

// The coordinate anchor + displacement, for |anchor| <= 2^29. They are not added as floats, which
// would round the fraction away. A NaN or huge displacement ends up beyond any image of up to 2^28.
template <class W>
MATCHOPS_INLINE Coordinate<W> coordinate(int anchor, W displacement) {
  constexpr W kFar = 1 << 30;
#ifdef __CUDA_ARCH__
  const W near = fmin(fmax(displacement, -kFar), kFar);
#else
  const W near = displacement > -kFar ? (displacement < kFar ? displacement : kFar) : -kFar;
#endif
  const int whole = int(std::floor(near));
  return {anchor + whole, near - W(whole)};
}

// Narrows a displacement without moving it into another cell.
template <class W>
MATCHOPS_INLINE W round_down(double displacement) {
  if constexpr (std::is_same_v<W, double>) return displacement;
#ifdef __CUDA_ARCH__
  return __double2float_rd(displacement);
#else
  const float nearest = float(displacement);
  return nearest > displacement ? std::nextafter(nearest, -INFINITY) : nearest;
#endif
}

// An interpolated value and its derivatives, which at an integer are those from the right.
template <class W>
struct Slopes {
  W value, by_y, by_x;
};

template <class W>
struct Position {
  Coordinate<W> y, x;

  // Whether any corner is in the image. A point that has none adds nothing, whatever its weight.
  MATCHOPS_INLINE bool touches(int height, int width) const {
    return inside(y.cell + 1, height + 1) & inside(x.cell + 1, width + 1);
  }

  // Divides `weight` among the corners.
  MATCHOPS_INLINE void share(W weight, W (&shares)[4]) const {
    const W rows[2] = {weight * (1 - y.fraction), weight * y.fraction};
    for (int dy = 0; dy < 2; ++dy) {
      shares[2 * dy] = rows[dy] * (1 - x.fraction);
      shares[2 * dy + 1] = rows[dy] * x.fraction;
    }
  }

  MATCHOPS_INLINE Slopes<W> interpolate(const W (&corners)[4]) const {
    const W top_slope = corners[1] - corners[0], bottom_slope = corners[3] - corners[2];
    const W top = corners[0] + x.fraction * top_slope;
    const W by_y = corners[2] + x.fraction * bottom_slope - top;
    return {top + y.fraction * by_y, by_y, top_slope + y.fraction * (bottom_slope - top_slope)};
  }
};

// Some adjacent channels of one channels-last image of at most 2^30 cells.
template <class T>
struct Image {
  T* data;
  int height, width;
  int pitch;  // elements from a cell to the next

  template <class W>
  MATCHOPS_INLINE bool has(const Position<W>& at, int corner) const {
    return inside(at.y.cell + corner / 2, height) & inside(at.x.cell + corner % 2, width);
  }

  MATCHOPS_INLINE T* cell(int y, int x) const { return stepped(data, y * width + x, pitch); }

  // Only for a corner that the image has.
  template <class W>
  MATCHOPS_INLINE T* corner(const Position<W>& at, int corner) const {
    return cell(at.y.cell + corner / 2, at.x.cell + corner % 2);
  }
};

}  // namespace matchops
