// An order of points in which any run of them is compact: that of a Hilbert curve.
#pragma once

#include "clouds/shared/cloud.h"

namespace matchops::clouds {

// The place of a point along a curve through 8^kBits cubic cells that cover `bounds`.
// After Skilling, "Programming the Hilbert curve" (2004).
template <int kBits, class W>
MATCHOPS_INLINE uint32_t curve_place(const Point<W>& point, const Box<W>& bounds) {
  constexpr W kLast = (1 << kBits) - 1;
  const auto& [low, high] = bounds;
  const W scale =
      kLast / larger(larger(high.x - low.x, high.y - low.y), larger(high.z - low.z, W(1e-30)));
  uint32_t cell[3] = {uint32_t((point.x - low.x) * scale), uint32_t((point.y - low.y) * scale),
                      uint32_t((point.z - low.z) * scale)};
  // From coarse to fine, each digit turns or mirrors the cube that it names.
  uint32_t gray = 0;
  for (int bit = kBits - 1; bit >= 0; --bit) {
    const uint32_t finer = (1u << bit) - 1;
    for (int axis = 0; axis < 3; ++axis) {
      const uint32_t set = cell[axis] >> bit & 1;
      const uint32_t differing = set ? 0 : (cell[0] ^ cell[axis]) & finer;
      gray = gray << 1 | set;
      cell[axis] ^= differing;
      cell[0] ^= set ? finer : differing;
    }
  }
  for (int shift = 1; shift < 32; shift *= 2) gray ^= gray >> shift;
  return gray;
}

// A sort key: the point's place on a fine curve in the high half, and its index in the low half.
template <class W>
MATCHOPS_INLINE uint64_t curve_key(const Point<W>& point, const Box<W>& bounds, int index) {
  return uint64_t{curve_place<10>(point, bounds)} << 32 | uint32_t(index);
}

}  // namespace matchops::clouds
