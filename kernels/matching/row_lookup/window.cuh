// One window of the forward pass, for both CUDA strategies.
#pragma once

#include "matching/row_lookup/params.h"

namespace matchops::row_lookup {

constexpr int kCells = 10;  // that a thread keeps in registers, so that their loads overlap

// `row` is entry 0 of the pixel's row, of which only the window's entries need exist.
template <class T, class Entry, class Step>
__device__ __forceinline__ void write_window(const ForwardParams& p, const Pixel& at,
                                             const Place<Wide<T>>& place, int level, int channel,
                                             const Entry* row, Step step) {
  using W = Wide<T>;
  const W fraction = place.fraction(level), shrink = place.shrink(level), scale = W(p.scale);
  T* out = p.first_tap<T>(p.out, at, level, channel);
#pragma unroll 1
  for (int tap = 0; tap < p.taps(); tap += kCells - 1) {
    const int first = place.first_cell(level, p.radius) + tap, taps = p.taps() - tap;
    const int begin = max(-first, 0), count = min(taps + 1, (p.entries >> level) - first) - begin;
    const Entry* entry = row + first * (1 << level) * step;
    W cells[kCells] = {};
#pragma unroll 2
    for (int i = count > 0 ? 1 << level : 0; i > 0; --i, entry += step) {
      Entry values[kCells] = {};
#pragma unroll
      for (int k = 0; k < kCells; ++k) {
        if (inside(k - begin, count)) values[k] = entry[k * (step << level)];
      }
#pragma unroll
      for (int k = 0; k < kCells; ++k) cells[k] += shrink * widen(values[k]);
    }
#pragma unroll
    for (int j = 0; j < kCells - 1; ++j, out += p.out.channel) {
      if (j < taps) *out = narrow<T>(scale * ((1 - fraction) * cells[j] + fraction * cells[j + 1]));
    }
  }
}

}  // namespace matchops::row_lookup
