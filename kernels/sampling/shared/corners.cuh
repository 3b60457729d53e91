// Bilinear samples of a run of channels, and their derivatives.
#pragma once

#include "common/bilinear.h"
#include "common/vector.cuh"

namespace matchops {

// A point's weight and its shares of its corners, for the kernels that need sm_80.
//
// A half type's corners are interpolated in that type, two channels at a time, which halves the
// instructions. So a sample is about as exact as the features are; its weight and the sum over the
// points are float32.
template <class T>
struct alignas(16) Blend {
  // Rounded shares may add up to over 1, which must not take the largest float16 to infinity.
  static constexpr float kScale = std::is_same_v<T, Half> ? 0.5f : 1;

  uint32_t rows[2];  // the left and the right corner's share, times kScale
  float weight;      // divided by kScale

  Blend() = default;

  // `has` says which corners count.
  __device__ __forceinline__ Blend(const Position<float>& at, float weight,
                                   const bool (&has)[4] = {true, true, true, true})
      : weight(weight / kScale) {
    float shares[4];
    at.share(kScale, shares);
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      rows[i / 2] = ptx::pack<T>(has[i] ? shares[i] : 0, has[i + 1] ? shares[i + 1] : 0);
    }
  }
};

template <>
struct alignas(16) Blend<float> {
  float shares[4];  // times the weight

  Blend() = default;

  __device__ __forceinline__ Blend(const Position<float>& at, float weight,
                                   const bool (&has)[4] = {true, true, true, true}) {
    at.share(weight, shares);
#pragma unroll
    for (int i = 0; i < 4; ++i) shares[i] = has[i] ? shares[i] : 0;
  }
};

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

  __device__ __forceinline__ void add_to(W (&sums)[kSize], const Blend<T>& blend) const {
    if constexpr (sizeof(T) == 4) {
      add_to(sums, blend.shares);
    } else {
      Packed<T, kSize> sample{};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
#pragma unroll
        for (int c = 0; c < kSize / 2; ++c) {
          uint32_t& pair = sample.words.value[c];
          pair = ptx::add_product<T>(pair, blend.rows[i / 2], i % 2, of[i].words.value[c]);
        }
      }
#pragma unroll
      for (int c = 0; c < kSize; ++c) sums[c] += blend.weight * sample[c];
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
