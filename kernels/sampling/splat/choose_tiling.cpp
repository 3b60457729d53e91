#include <algorithm>

#include "sampling/splat/tiling.h"

namespace matchops::splat {

Tiling choose_tiling(const Problem& p) {
  Tiling best{};
  int64_t least = 0;
  const auto bins = [&](int axis, int shift) {
    return round_up((1 << shift) + 1, axis == p.dims - 1 ? 2 : 1);
  };
  for (int last = 0; last <= kShift; ++last) {
    for (int first = p.dims == 2 ? kShift - last : 0; first + last <= kShift; ++first) {
      const int shift[3] = {first, p.dims == 2 ? last : kShift - first - last, last};
      int64_t count = 1, tiles = 1;
      for (int axis = 0; axis < p.dims; ++axis) {
        count *= bins(axis, shift[axis]);
        tiles *= ((p.size[axis].value - 1) >> shift[axis]) + 1;
      }
      const int64_t cost = tiles * (kTileCells + count + (p.dims == 2 ? 2 : 8) * (count >> last));
      if (count > kMaxBins || (least && cost >= least)) continue;
      std::copy_n(shift, 3, best.shift);
      best.bin_count = int(count);
      least = cost;
    }
  }
  for (int axis = 0; axis < p.dims; ++axis) {
    best.bins[axis] = Divisor(bins(axis, best.shift[axis]));
    best.tiles[axis] = Divisor(ceil_div(p.size[axis].value, 1 << best.shift[axis]));
  }
  return best;
}

}  // namespace matchops::splat
