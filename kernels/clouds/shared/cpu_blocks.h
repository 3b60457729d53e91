// Scaled clouds with a row for each axis, so that a vector holds one coordinate of many points.
#pragma once

#include "clouds/shared/cpu_samples.h"
#include "clouds/shared/kd_tree.h"

namespace matchops::clouds {

// A block is [dims][kLeafPoints]. Past a cloud's length its points are infinitely far.
template <class W>
class Blocks {
 public:
  // The points of y in their own order, or with `trees` a block for each leaf.
  Blocks(const Context& context, const Clouds& clouds, const Sample<W>* samples,
         const KdTrees<W>* trees)
      : dims_(trees ? 3 : clouds.side[1].dims), count_(ceil_div(clouds.side[1].size, kLeafPoints)) {
    data_ = context.scratch<W>(clouds.batch * count_ * dims_ * kLeafPoints);
    const Cloud& cloud = clouds.side[1];
    cpu::parallel_for(context, clouds.batch * count_, [&](auto, int64_t sample, int) {
      const int first = int(peel(sample, count_)) * kLeafPoints;
      if (samples[sample].state != State::valid) return;
      const int filled = std::min(cloud.length(sample) - first, kLeafPoints);
      W* block = at(sample, first);
      std::fill_n(block, dims_ * kLeafPoints, W(INFINITY));
      if (trees) {
        const IndexedPoint<W>* points = trees->tree(sample, 1).points + first;
        for (int i = 0; i < filled; ++i) {
          const auto& [x, y, z] = points[i].at;
          block[i] = x, block[kLeafPoints + i] = y, block[2 * kLeafPoints + i] = z;
        }
        return;
      }
      for (int i = 0; i < filled; ++i) {
        for (int axis = 0; axis < dims_; ++axis) {
          block[axis * kLeafPoints + i] =
              cloud.coordinate<W>(sample, first + i, axis) * samples[sample].scale.factor;
        }
      }
    });
  }

  // The block that begins with point `first`, a multiple of kLeafPoints.
  W* at(int64_t sample, int first) const {
    return data_ + (sample * count_ * kLeafPoints + first) * dims_;
  }

 private:
  int dims_, count_;
  W* data_;
};

// A sum of squares that the compiler cannot fuse in two ways, as only one product meets each sum.
template <class V>
V square_of(const V& x, const V& y, const V& z) {
  V square = V{} + x * x;
  square += y * y;
  return square + z * z;
}

// The squares from a point to a vector of those in a block of three axes.
template <class Simd, class W>
auto squares_to(const Point<W>& point, const W* block) {
  return square_of(Simd::load(block) - point.x, Simd::load(block + kLeafPoints) - point.y,
                   Simd::load(block + 2 * kLeafPoints) - point.z);
}

// The square to a box's nearest point. It is rounded as those are, so none in the box is less.
template <class W>
W square_to(const Point<W>& point, const Box<W>& box) {
  const auto along = [&](auto axis) {
    return smaller(larger(point.*axis, box.low.*axis), box.high.*axis) - point.*axis;
  };
  return square_of(along(&Point<W>::x), along(&Point<W>::y), along(&Point<W>::z));
}

}  // namespace matchops::clouds
