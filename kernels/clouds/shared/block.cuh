// What a warp or a block does with the points of one cloud.
#pragma once

#include "clouds/shared/cloud.h"
#include "common/integer.h"

namespace matchops::clouds {

// The box around those of all lanes.
template <class W>
__device__ __forceinline__ Box<W> warp_bounds(Box<W> box) {
#pragma unroll
  for (int other = 16; other > 0; other /= 2) {
    const auto from = [&](const Point<W>& point) {
      return Point<W>{__shfl_xor_sync(~0u, point.x, other), __shfl_xor_sync(~0u, point.y, other),
                      __shfl_xor_sync(~0u, point.z, other)};
    };
    box.include({from(box.low), from(box.high)});
  }
  return box;
}

// The box around those of all threads. `shared_scratch` holds a box for each warp.
template <class W>
__device__ __forceinline__ Box<W> block_bounds(const Box<W>& box, Box<W>* shared_scratch) {
  const int lane = threadIdx.x % 32;
  const Box<W> of_warp = warp_bounds(box);
  if (lane == 0) shared_scratch[threadIdx.x / 32] = of_warp;
  __syncthreads();
  return warp_bounds(lane < blockDim.x / 32 ? shared_scratch[lane] : Box<W>::empty());
}

// The box around a cloud, and whether all its points are usable, for all threads of a block.
template <class W>
__device__ __forceinline__ bool find_bounds(const Cloud& cloud, int64_t sample, Box<W>& bounds,
                                            Box<W>* shared_scratch) {
  bool usable = true;
  bounds = Box<W>::empty();
#pragma unroll 4
  for (int i = threadIdx.x, length = cloud.length(sample); i < length; i += blockDim.x) {
    const Point<W> point = cloud.point<W>(sample, i);
    usable &= point.usable();
    bounds.include(Box<W>::of(point));
  }
  bounds = block_bounds(bounds, shared_scratch);
  return __syncthreads_and(usable);
}

// Sorts keys in shared or global memory with one block, between two barriers. CUB's sorts take a
// size that is known when compiling, or several launches. This is a bitonic network whose
// comparisons all point the same way, so those with keys past the end can be left out.
__device__ __forceinline__ void block_sort(uint64_t* keys, int count) {
  const int pairs = 1 << (31 - __clz(max(count - 1, 1)));
#pragma unroll 1
  for (int run = 1; run < count; run *= 2) {
#pragma unroll 1
    for (int gap = run, partner = 2 * run - 1; gap > 0; partner = gap /= 2) {
      // Up to a gap of 32 a warp keeps to its own keys.
      if (run == 1 || (run > 32 && gap >= 32)) {
        __syncthreads();
      } else {
        __syncwarp();
      }
#pragma unroll 1
      for (int pair = threadIdx.x; pair < pairs; pair += blockDim.x) {
        const int first = pair + (pair & -gap), second = first ^ partner;
        if (second >= count) continue;
        const uint64_t a = keys[first], b = keys[second];
        if (a > b) keys[first] = b, keys[second] = a;
      }
    }
  }
  __syncthreads();
}

}  // namespace matchops::clouds
