// Batches of point clouds, for the CPU and the GPU. A `Point` is one of a cloud in up to three
// dimensions, and is zero along the axes that the cloud lacks.
#pragma once

#include <cmath>

#include "common/tensor.h"

namespace matchops::clouds {

template <class W>
struct Point {
  static constexpr double kLimit = sizeof(W) == 4 ? 1e18 : 1e150;  // of a usable coordinate

  W x, y, z;

  MATCHOPS_INLINE W along(int axis) const { return axis == 0 ? x : axis == 1 ? y : z; }

  MATCHOPS_INLINE W dot(const Point& other) const {
    return x * other.x + y * other.y + z * other.z;
  }

  MATCHOPS_INLINE Point operator-(const Point& other) const {
    return {x - other.x, y - other.y, z - other.z};
  }
  MATCHOPS_INLINE Point operator*(W factor) const { return {x * factor, y * factor, z * factor}; }

  // Whether it is finite, and squared distances between such points are too.
  MATCHOPS_INLINE bool usable() const {
    return std::abs(x) <= W(kLimit) && std::abs(y) <= W(kLimit) && std::abs(z) <= W(kLimit);
  }
};

// A point of a sorted cloud, with its index in the cloud as it was given.
template <class W>
struct alignas(16) IndexedPoint {
  Point<W> at;
  int index;
};

// The places from `begin` up to `end`.
struct alignas(8) Range {
  int begin, end;

  MATCHOPS_INLINE int size() const { return end - begin; }
};

// The maximum in one instruction on either processor. The result for a NaN is not defined.
template <class W>
MATCHOPS_INLINE W larger(W a, W b) {
#ifdef __CUDA_ARCH__
  return fmax(a, b);
#else
  return a > b ? a : b;
#endif
}

template <class W>
MATCHOPS_INLINE W smaller(W a, W b) {
  return -larger(-a, -b);
}

template <class W>
struct alignas(2 * sizeof(W)) Box {
  Point<W> low, high;

  static MATCHOPS_INLINE Box empty() {
    return {{INFINITY, INFINITY, INFINITY}, {-INFINITY, -INFINITY, -INFINITY}};
  }

  static MATCHOPS_INLINE Box of(const Point<W>& point) { return {point, point}; }

  MATCHOPS_INLINE void include(const Box& other) {
    low = {smaller(low.x, other.low.x), smaller(low.y, other.low.y), smaller(low.z, other.low.z)};
    high = {larger(high.x, other.high.x), larger(high.y, other.high.y),
            larger(high.z, other.high.z)};
  }

  MATCHOPS_INLINE int longest_axis() const {
    const Point<W> sides = high - low;
    return sides.x >= larger(sides.y, sides.z) ? 0 : sides.y >= sides.z ? 1 : 2;
  }

  // The least squared distance from a point of this box to one of the other.
  MATCHOPS_INLINE W gap(const Box& other) const {
    const Point<W> apart{larger(larger(low.x - other.high.x, other.low.x - high.x), W(0)),
                         larger(larger(low.y - other.high.y, other.low.y - high.y), W(0)),
                         larger(larger(low.z - other.high.z, other.low.z - high.z), W(0))};
    return apart.dot(apart);
  }
};

// The largest magnitude among the coordinates.
template <class W>
MATCHOPS_INLINE W reach(const Point<W>& point) {
  return larger(larger(std::abs(point.x), std::abs(point.y)), std::abs(point.z));
}

// [B, size, dims] with any strides.
struct Cloud {
  const void* data;
  DType dtype;
  int64_t stride[3];
  int size, dims;
  const int64_t* lengths;  // on the same device, and unchecked; null if all are `size`

  static Cloud of(const Tensor& t, const int64_t* lengths) {
    return {t.data,         t.dtype,        {t.stride[0], t.stride[1], t.stride[2]},
            int(t.size[1]), int(t.size[2]), lengths};
  }

  MATCHOPS_INLINE bool length_in_range(int64_t sample) const {
    return !lengths || (lengths[sample] >= 0 && lengths[sample] <= size);
  }

  // A sample's number of points. A length that is out of range counts as `size`.
  MATCHOPS_INLINE int length(int64_t sample) const {
    return lengths && length_in_range(sample) ? int(lengths[sample]) : size;
  }

  template <class W>
  MATCHOPS_INLINE Point<W> point(int64_t sample, int index) const {
    Point<W> point;
    dispatch_narrower<W>(dtype, [&](auto type) {
      const auto* at =
          static_cast<const decltype(type)*>(data) + sample * stride[0] + index * stride[1];
      point = {widen(at[0]), dims > 1 ? widen(at[stride[2]]) : 0,
               dims > 2 ? widen(at[2 * stride[2]]) : 0};
    });
    return point;
  }

  template <class W>
  MATCHOPS_INLINE W coordinate(int64_t sample, int index, int axis) const {
    return load_as<W>(data, dtype, sample * stride[0] + index * stride[1] + axis * stride[2]);
  }

  // Whether both are the same points in the same memory.
  bool same_as(const Cloud& other) const {
    return data == other.data && dtype == other.dtype && size == other.size &&
           lengths == other.lengths && !memcmp(stride, other.stride, sizeof(stride));
  }
};

// Whether a sample has results, has an empty cloud, or gives NaN.
enum class State { valid, empty, invalid };

// Two batches of clouds. Side 0 is x, and side 1 is y.
struct Clouds {
  int64_t batch;
  Cloud side[2];
  bool squared;  // whether the cost of a match is its squared distance

  // `usable` is whether all points within the lengths are.
  MATCHOPS_INLINE State state(int64_t sample, bool usable = true) const {
    if (!side[0].length_in_range(sample) || !side[1].length_in_range(sample)) return State::invalid;
    if (!side[0].length(sample) || !side[1].length(sample)) return State::empty;
    return usable ? State::valid : State::invalid;
  }

  // Calls `function` with a value of the type in which they are computed.
  template <class Function>
  void dispatch(Function&& function) const {
    side[0].dtype == DType::float64 ? function(double{}) : function(float{});
  }
};

}  // namespace matchops::clouds
