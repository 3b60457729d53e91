// Bilinear samples of a run of channels, and their derivatives.
#pragma once

#include "common/bilinear.h"
#include "common/vector.cuh"

namespace matchops {

// kSize channels of each corner of a position.
template <class T, int kSize>
struct Corners {
  using W = Wide<T>;

  Packed<T, kSize> of[4];

  // Loads the corners of a position that touches the image. Corners outside it are zeros.
  static __device__ __forceinline__ Corners load(const Image<const T>& image,
                                                 const Position<W>& at) {
    const int pitch = image.pitch * int{sizeof(T)};
    const char* upper = reinterpret_cast<const char*>(image.data) +
                        int64_t{at.y.cell * image.width + at.x.cell} * pitch;
    const char* lower = upper + int64_t{image.width} * pitch;
    const char* cells[4] = {upper, upper + pitch, lower, lower + pitch};
    Corners corners{};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (image.has(at, i)) corners.of[i] = Packed<T, kSize>::load(cells[i]);
    }
    return corners;
  }

  __device__ __forceinline__ void add_to(W (&sums)[kSize], const W (&shares)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int c = 0; c < kSize; ++c) sums[c] += shares[i] * of[i][c];
    }
  }

  // Adds each corner's dot product with `other`.
  template <class Other>
  __device__ __forceinline__ void add_dots(W (&dots)[4], const Other& other) const {
#pragma unroll
    for (int c = 0; c < kSize; ++c) {
#pragma unroll
      for (int i = 0; i < 4; ++i) dots[i] += of[i][c] * other[c];
    }
  }
};

// The sum over each aligned group of `lanes` lanes, a power of two. The whole warp must call this.
template <class W>
__device__ __forceinline__ Slopes<W> sum_over_lanes(Slopes<W> slopes, int lanes) {
  for (int other = 1; other < lanes; other *= 2) {
    slopes.value += __shfl_xor_sync(~0u, slopes.value, other);
    slopes.by_y += __shfl_xor_sync(~0u, slopes.by_y, other);
    slopes.by_x += __shfl_xor_sync(~0u, slopes.by_x, other);
  }
  return slopes;
}

}  // namespace matchops
