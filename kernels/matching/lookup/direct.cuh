// One element of a map's gradient, straight from the definition and without the scale. The general
// kernels are made of these, and the tiled ones fall back on them where a sum is not finite.
//
// A sum that has become NaN stays NaN, so each stops there. That keeps a step whose gradients have
// all overflowed, as happens under loss scaling, from being much slower than others.
#pragma once

#include "matching/lookup/bins.h"

namespace matchops::lookup {

template <class T>
__device__ __forceinline__ Wide<T> first_gradient_at(const BackwardParams& p, int64_t sample, int c,
                                                     int y, int x) {
  using W = Wide<T>;
  W sum = 0;
#pragma unroll 1
  for (int l = 0; l < p.levels; ++l) {
    const Level& level = p.level[l];
    const Position<W> at = p.window<W>(sample, l, y, x);
    const Box box = Box::around(at.y.cell, at.x.cell, at.y.cell, at.x.cell, p.side(), level);
#pragma unroll 1
    for (int row = box.top; row < box.bottom; ++row) {
#pragma unroll 1
      for (int column = box.left; column < box.right; ++column) {
        sum += p.spread<T>(sample, l, y, x, at, row - at.y.cell, column - at.x.cell) *
               widen(*p.second.at<T>(sample, c, 0, level.first_cell + row * level.width + column));
        if (isnan(sum)) return sum;
      }
    }
  }
  return sum;
}

// The gradient of `second` at a cell of level l.
template <class T>
__device__ __forceinline__ Wide<T> second_gradient_at(const BackwardParams& p,
                                                      const WindowBins& bins, int sample, int c,
                                                      int l, int row, int column) {
  using W = Wide<T>;
  W sum = 0;
#pragma unroll 1
  for (int i = 0; i < p.side(); ++i) {
    const int* begins = bins.begins + bins.at(p, sample, l, row + i, column);
#pragma unroll 1
    for (int place = begins[0]; place < begins[p.side()]; ++place) {
      const int pixel = bins.windows[place] % p.pixels();
      const int y = pixel / p.width, x = pixel % p.width;
      const Position<W> at = p.window<W>(sample, l, y, x);
      sum += p.spread<T>(sample, l, y, x, at, row - at.y.cell, column - at.x.cell) *
             widen(*p.first.at<T>(sample, c, y, x));
      if (isnan(sum)) return sum;
    }
  }
  return sum;
}

}  // namespace matchops::lookup
