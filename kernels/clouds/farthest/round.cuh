// Several exact steps of farthest point sampling for one barrier.
//
// Each warp nominates its farthest point, and says how far its next one is. Clearances only fall,
// so as long as the best nominee is farther than all those runners-up, it is the next point to
// take, whatever was taken in between. A warp, with a lane for each nominee, therefore samples
// among the nominees alone until that no longer holds. Only then must the cloud be heard again.
//
// Why: a step is a chain of dependent reductions, and this takes the block's barrier and the search
// through the cloud out of most of them.
#pragma once

#include "clouds/farthest/params.h"
#include "common/ptx.cuh"
#include "common/reduce.cuh"

namespace matchops::farthest {

// The farthest of some points.
template <class W>
struct Nominee {
  IndexedPoint<W> point;  // scaled
  Bits<W> clearance, runner_up;
  int place;  // where its clearance is kept

  static __device__ __forceinline__ Nominee none() { return {{{}, 0}, kTaken, kTaken, 0}; }
};

// The lane with the lowest index among those that are `chosen`, of which there must be one.
__device__ __forceinline__ int lowest_lane(bool chosen, int index) {
  const int key = int(uint32_t(index) << 5 ^ 0x80000000u | threadIdx.x % 32);
  return warp_min(chosen ? key : INT_MAX) & 31;
}

// Takes at least one and at most `wanted` of the lanes' nominees, calls take(step, point, lane) in
// all lanes for each, and returns how many it took.
template <class W, class Take>
__device__ __forceinline__ int take_nominees(Nominee<W> mine, int wanted, Take&& take) {
  const Bits<W> runner_up = warp_max(mine.runner_up);
  Bits<W> best = warp_max(mine.clearance);
  int step = 0;
#pragma unroll 1
  do {
    const int lane = lowest_lane(mine.clearance == best, mine.point.index);
    const auto& [x, y, z] = mine.point.at;
    const Point<W> taken{__shfl_sync(~0u, x, lane), __shfl_sync(~0u, y, lane),
                         __shfl_sync(~0u, z, lane)};
    const Bits<W> square = bits_of(clouds::square_of(mine.point.at - taken));
    mine.clearance = min(mine.clearance, lane == threadIdx.x % 32 ? Bits<W>{kTaken} : square);
    best = warp_max(mine.clearance);
    take(step, taken, lane);
  } while (++step < wanted && best > runner_up);
  return step;
}

// The whole block must call this.
__device__ __forceinline__ void fill_unused(const ForwardParams& p, int64_t sample, int picks) {
  for (int i = picks + threadIdx.x; i < p.count; i += blockDim.x)
    p.index[sample * p.count + i] = -1;
}

}  // namespace matchops::farthest
