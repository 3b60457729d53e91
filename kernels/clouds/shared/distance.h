// Distances that order points correctly at any scale, for the CPU and the GPU.
//
// They come from differences of coordinates, so it does not matter where a cloud lies. A search
// first multiplies a sample by the power of two that brings its largest coordinate to 2^50 (2^490
// in double). That changes no rounding, but no square can overflow, and only differences below
// 2^-113 (2^-1001) of the largest coordinate underflow.
#pragma once

#include <climits>
#include <limits>

#include "clouds/shared/cloud.h"

namespace matchops::clouds {

// The bits of a number. Those of numbers that are not negative order as the numbers do, with a NaN
// above infinity.
template <class W>
using Bits = std::conditional_t<sizeof(W) == 4, int, long long>;

template <class W>
constexpr Bits<W> kMaxBits = sizeof(W) == 4 ? INT_MAX : LLONG_MAX;

template <class W>
constexpr int kMantissaBits = std::numeric_limits<W>::digits - 1;

template <class W>
constexpr Bits<W> kInfinityBits = kMaxBits<W> >> kMantissaBits<W> << kMantissaBits<W>;

template <class W>
MATCHOPS_INLINE Bits<W> bits_of(W number) {
  return bit_cast<Bits<W>>(number);
}

template <class W>
MATCHOPS_INLINE Bits<W> magnitude_bits(W number) {
  return bits_of(number) & kMaxBits<W>;
}

template <class W>
MATCHOPS_INLINE Bits<W> magnitude_bits(const Point<W>& point) {
  const Bits<W> x = magnitude_bits(point.x), y = magnitude_bits(point.y);
  const Bits<W> z = magnitude_bits(point.z), most = x > y ? x : y;
  return most > z ? most : z;
}

template <class W>
struct Scale {
  W factor, inverse;
  bool finite;  // whether all coordinates are

  // `reach` is the largest magnitude_bits among a sample's coordinates.
  static MATCHOPS_INLINE Scale of(Bits<W> reach) {
    constexpr int kBias = sizeof(W) == 4 ? 127 : 1023, kTarget = sizeof(W) == 4 ? 50 : 490;
    const int wanted = kTarget - (int(reach >> kMantissaBits<W>) - kBias);
    const int exponent = wanted < kBias - 1 ? wanted : kBias - 1;
    return {bit_cast<W>(Bits<W>(kBias + exponent) << kMantissaBits<W>),
            bit_cast<W>(Bits<W>(kBias - exponent) << kMantissaBits<W>), reach < kInfinityBits<W>};
  }

  // From a scaled square to a result.
  MATCHOPS_INLINE W distance(W square, bool squared) const {
    return (squared ? square * inverse : std::sqrt(square)) * inverse;
  }
};

// A point of the other cloud, by its scaled distance. Ties go to the lowest index.
template <class W>
struct Neighbour {
  Bits<W> square;
  int index;

  static MATCHOPS_INLINE Neighbour none() { return {kInfinityBits<W>, INT_MAX}; }

  MATCHOPS_INLINE bool operator<(const Neighbour& other) const {
    if constexpr (sizeof(W) == 4) {
      return joined() < other.joined();
    } else {
      return square < other.square || (square == other.square && index < other.index);
    }
  }

  // 32 bits that order neighbours roughly.
  MATCHOPS_INLINE int rank() const { return int(square >> (8 * sizeof(W) - 32)); }

 private:
  MATCHOPS_INLINE uint64_t joined() const { return uint64_t(square) << 32 | uint32_t(index); }
};

#ifdef __CUDACC__

// A scaled point or box, against points and boxes that are not scaled yet: a fused multiply-add
// scales those for free. Every square below is rounded by the same steps, each of them monotonic,
// so no point comes out nearer than the box around it.

template <class W>
__device__ __forceinline__ W square_of(const Point<W>& apart) {
  return fma(apart.z, apart.z, fma(apart.y, apart.y, apart.x * apart.x));
}

template <class W>
__device__ __forceinline__ W square_between(const Point<W>& scaled, const Point<W>& point,
                                            W factor) {
  return square_of<W>({fma(point.x, factor, -scaled.x), fma(point.y, factor, -scaled.y),
                       fma(point.z, factor, -scaled.z)});
}

template <class W>
__device__ __forceinline__ W square_between(const Box<W>& scaled, const Box<W>& box, W factor) {
  const auto along = [&](auto axis) {
    return fmax(fmax(fma(box.low.*axis, factor, -(scaled.high.*axis)),
                     fma(box.high.*axis, -factor, scaled.low.*axis)),
                W(0));
  };
  return square_of<W>({along(&Point<W>::x), along(&Point<W>::y), along(&Point<W>::z)});
}

template <class W>
__device__ __forceinline__ W square_between(const Point<W>& scaled, const Box<W>& box, W factor) {
  return square_between(Box<W>::of(scaled), box, factor);
}

#endif

}  // namespace matchops::clouds
