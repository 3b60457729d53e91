// One element of a single-tap correlation, straight from the definition. The general kernels are
// made of these, and the banded ones fall back on them where a value is not finite.
#pragma once

#include "matching/correlation/params.h"

namespace matchops::correlation {

// Adds channels c, c + c_step, ... of displacements (i, j) .. (i, j + kCount - 1) at pixel (y, x).
template <class T, int kCount>
__device__ __forceinline__ void add_products(Wide<T> (&sum)[kCount], const Problem& p, int64_t b,
                                             int64_t y, int64_t x, int64_t i, int64_t j,
                                             int64_t c = 0, int c_step = 1) {
  const int64_t other_y = y + (p.y.origin + i) * p.y.step;
  const int64_t other_x = x + (p.x.origin + j) * p.x.step;
  if (!inside(y, p.y.size) || !inside(x, p.x.size) || !inside(other_y, p.y.size)) return;
  bool valid[kCount];
#pragma unroll
  for (int n = 0; n < kCount; ++n) {
    valid[n] = j + n < p.x.patch && inside(other_x + n * p.x.step, p.x.size);
  }
  const T* first = p.first.at<T>(b, c, y, x);
  const T* second = p.second.at<T>(b, c, other_y, other_x);
#pragma unroll 2
  for (; c < p.channels; c += c_step) {
    const Wide<T> value = widen(*first);
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      if (valid[n]) sum[n] += value * widen(second[n * p.x.step * p.second.x]);
    }
    first += c_step * p.first.channel;
    second += c_step * p.second.channel;
  }
}

// Writes channels c, c + c_step, ... (kCount at most) of a gradient at pixel (y, x).
template <class T, class Weight, int kCount>
__device__ __forceinline__ void gather_pixel(const BackwardParams& p, const Gather& gather,
                                             int64_t b, int64_t y, int64_t x, int64_t c,
                                             int64_t c_step = 1) {
  const int64_t own_cell_y = p.y.cell(y), own_cell_x = p.x.cell(x);
  Wide<T> sum[kCount] = {};
  for (int64_t i = 0; i < p.y.patch; ++i) {
    const int64_t source_y = y + (gather.origin(p.y) + i) * p.y.step;
    const int64_t cell_y = gather.mirrored ? p.y.cell(source_y) : own_cell_y;
    if (!inside(source_y, p.y.size) || cell_y < 0) continue;
    for (int64_t j = 0; j < p.x.patch; ++j) {
      const int64_t source_x = x + (gather.origin(p.x) + j) * p.x.step;
      const int64_t cell_x = gather.mirrored ? p.x.cell(source_x) : own_cell_x;
      if (!inside(source_x, p.x.size) || cell_x < 0) continue;
      const int64_t plane =
          gather.mirrored ? p.planes() - 1 - (i * p.x.patch + j) : i * p.x.patch + j;
      const Wide<T> weight = widen(*p.grad_out.at<Weight>(b, plane, cell_y, cell_x));
      const T* source = gather.source.at<T>(b, c, source_y, source_x);
#pragma unroll
      for (int n = 0; n < kCount; ++n) {
        if (c + n * c_step >= p.channels) break;
        sum[n] += weight * widen(source[n * c_step * gather.source.channel]);
      }
    }
  }
#pragma unroll
  for (int n = 0; n < kCount; ++n) {
    if (c + n * c_step >= p.channels) break;
    *gather.out.at<T>(b, c + n * c_step, y, x) = narrow<T>(sum[n] * Wide<T>(p.scale));
  }
}

}  // namespace matchops::correlation
