// What both directions of the planar strategy have. It takes an image as one long row, so its tiles
// are full whatever the width, and masks the products that would reach into the row above.
//
// A warp has a tile of 128 pixels, and each lane a run of 4. It takes 16 disparities at a time:
//
//   right  | . . . . | . . . . | . . . . | . . . . | . . . . |    five loads from shared memory
//   left                                           | a b c d |    for 64 products
//
// The features wait in shared memory as float32, so that each is converted once. The volume, which
// is most of the bytes, goes straight between registers and global memory.
#pragma once

#include "common/launch.cuh"
#include "common/vector.cuh"
#include "matching/disparity/strategies.h"

namespace matchops::disparity {

constexpr int kTile = 32 * kRun, kDisparities = 16;
constexpr int kWindow = kRun + kDisparities;

using Run = Vector<float, kRun>;

// Some channels of a map, or some disparities of a volume. With kVectors every run that begins at a
// multiple of 4 is an aligned vector.
template <class T, bool kVectors>
struct Planes {
  T* data;
  int64_t pitch, step;  // between planes, and between pixels
  int pixels;

  static __device__ __forceinline__ Planes of(const Problem& p, const Map& map, int64_t sample,
                                              int channel) {
    return {map.at<T>(sample, channel, 0, 0), map.channel, map.x, p.height * p.width};
  }

  static __device__ __forceinline__ Planes of(const Problem& p, const Volume& volume,
                                              int64_t sample, int group) {
    return {volume.row<T>(sample, group, 0), volume.disparity, volume.groups.x, p.height * p.width};
  }

  __device__ __forceinline__ Planes from(int plane) const {
    return {data + plane * pitch, pitch, step, pixels};
  }

  __device__ __forceinline__ T* at(unsigned pixel) const {
    return data + (kVectors ? pixel : pixel * step);
  }

  // The run of the first plane from pixel + shift on, for a pixel that is a multiple of 4 and a
  // constant shift below 4. Outside the plane it has other pixels' values, which the masks remove.
  __device__ __forceinline__ Run read(int pixel, int shift = 0) const {
    float two_runs[2 * kRun];
    if (!kVectors) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) read_part<1>(two_runs, pixel, shift + i);
    } else {
      if (shift < 2) read_part<4>(two_runs, pixel, 0);
      if (shift == 1) read_part<1>(two_runs, pixel, 4);
      if (shift == 2) read_part<2>(two_runs, pixel, 2);
      if (shift == 2) read_part<2>(two_runs, pixel, 4);
      if (shift == 3) read_part<1>(two_runs, pixel, 3);
      if (shift == 3) read_part<4>(two_runs, pixel, 4);
    }
    return {two_runs[shift], two_runs[shift + 1], two_runs[shift + 2], two_runs[shift + 3]};
  }

  // The pixel must be within the plane.
  __device__ __forceinline__ void write(int pixel, const float (&run)[kRun], float scale) const {
    const float scaled[kRun] = {scale * run[0], scale * run[1], scale * run[2], scale * run[3]};
    if constexpr (kVectors) {
      store_global(at(pixel), narrow<T>(scaled));
    } else {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        ptx::store_if(pixel + i < pixels, at(pixel + i), narrow<T>(scaled[i]));
      }
    }
  }

 private:
  template <int kCount>
  __device__ __forceinline__ void read_part(float (&to)[2 * kRun], int pixel, int first) const {
    constexpr int kUnit = kVectors ? kRun : 1;
    const unsigned unit = min(unsigned(pixel + first / kUnit * kUnit), unsigned(pixels - kUnit));
    const auto part = Packed<T, kCount>::load(at(unit) + first % kUnit);
#pragma unroll
    for (int i = 0; i < kCount; ++i) to[first + i] = part[i];
  }
};

// Fills kTiles tiles of shared memory for the channels first, first + step, ... below `count`.
// read(channel, tile) gives this lane's run. The loads of kTogether channels overlap.
template <int kTiles, int kTogether, class Read>
__device__ __forceinline__ void stage(Run* to, int first, int step, int count, Read&& read) {
#pragma unroll 1
  for (; first < count; first += kTogether * step) {
    Run runs[kTogether * kTiles];
#pragma unroll
    for (int i = 0; i < kTogether * kTiles; ++i) {
      const int c = first + i / kTiles * step;
      runs[i] = read(c < count ? c : first, i % kTiles);
    }
#pragma unroll
    for (int i = 0; i < kTogether * kTiles; ++i) {
      const int c = first + i / kTiles * step;
      if (c < count) to[(c * kTiles + i % kTiles) * 32 + threadIdx.x % 32] = runs[i];
    }
  }
}

__device__ __forceinline__ void read_window(float (&window)[kWindow], const Run* from) {
#pragma unroll
  for (int run = 0; run < kWindow / kRun; ++run) {
    const Run its = from[run];
#pragma unroll
    for (int i = 0; i < kRun; ++i) window[run * kRun + i] = its.value[i];
  }
}

// For each pixel of a run, how many disparities keep its match within its row. The match of a
// pixel of `left` lies to the left, and that of a pixel of `right` to the right.
struct Reach {
  int of[kRun];

  __device__ __forceinline__ Reach(const Problem& p, const Divisor& width, int pixel, bool left) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      int y = pixel + i;
      const int x = width.peel(y);
      of[i] = y < p.height ? min(p.disparities, left ? x + 1 : p.width - x) : 0;
    }
  }

  __device__ __forceinline__ int least() const { return min(min(of[0], of[1]), min(of[2], of[3])); }
  __device__ __forceinline__ int most() const { return max(max(of[0], of[1]), max(of[2], of[3])); }

  // Sets to zero what lies beyond, among the disparities from `first` on.
  __device__ __forceinline__ void mask(float (&volume)[kDisparities][kRun], int first) const {
    if (first + kDisparities <= least()) return;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
#pragma unroll
      for (int d = 0; d < kDisparities; ++d) volume[d][i] = d < of[i] - first ? volume[d][i] : 0;
    }
  }
};

// What one map's gradient reads and writes, from some channel of a group on.
template <class T, bool kVectors>
struct Gradient {
  using Mine = Planes<T, kVectors>;

  bool left;
  Mine grad, other, result;

  __device__ __forceinline__ Gradient(const BackwardParams& p, bool left, int sample, int group,
                                      int channel)
      : left(left),
        grad(Mine::of(p, p.grad_out, sample, group)),
        other(Mine::of(p, left ? p.right : p.left, sample, channel)),
        result(Mine::of(p, left ? p.grad_left : p.grad_right, sample, channel)) {}

  // Returns whether the sums are finite. A masked weight of zero carries a NaN or an infinity to
  // sums that do not depend on it, so if not, the caller must go on to write_directly.
  __device__ __forceinline__ bool write(const Problem& p, int c, int pixel,
                                        const float (&sums)[kRun]) const {
    result.from(c).write(pixel, sums, float(p.scale));
    return isfinite(sums[0] + sums[1] + sums[2] + sums[3]);
  }

  // A run of pixels, straight from the definition.
  __device__ __forceinline__ void write_directly(const Problem& p, const Divisor& width, int c,
                                                 int first) const {
#pragma unroll 1
    for (int pixel = first; pixel < min(first + kRun, grad.pixels); ++pixel) {
      const int reach = Reach(p, width, pixel, left).of[0];
      float sum = 0;
#pragma unroll 1
      for (int d = 0; d < reach && !isnan(sum); ++d) {
        sum += widen(*grad.from(d).at(left ? pixel : pixel + d)) *
               widen(*other.from(c).at(left ? pixel - d : pixel + d));
      }
      *result.from(c).at(pixel) = narrow<T>(float(p.scale) * sum);
    }
  }
};

// Calls `function` with a value of the element type, `vectors` as a constant, and the strategy's
// name.
template <class Function>
void dispatch_planar(const Problem& p, bool vectors, Function&& function) {
  dispatch_up_to_float32(p.left.dtype, [&](auto type) {
    if (vectors) return function(type, std::true_type{}, "disparity.planar");
    function(type, std::false_type{}, "disparity.planar_unaligned");
  });
}

}  // namespace matchops::disparity
