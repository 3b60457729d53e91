// Several exact steps of farthest point sampling at once.
//
// Each warp nominates its farthest point, and says how far its runner-up is. Clearances only fall,
// so the nominees, from the farthest down, are the next points to take, until one of them lies
// within its clearance of an earlier one, or is no farther than an earlier one's runner-up.
//
// Why: a step is a chain of dependent reductions and a barrier, and this shares one such chain
// among several steps. Their number grows as the root of the number of warps.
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

  static __device__ __forceinline__ Nominee none() {
    return {{{}, int(threadIdx.x)}, kTaken, kTaken, -1};
  }
};

// The lane with the lowest index among those that are `chosen`, of which there must be one.
__device__ __forceinline__ int lowest_lane(bool chosen, int index) {
  const int key = int(uint32_t(index) << 5 ^ 0x80000000u | threadIdx.x % 32);
  return warp_min(chosen ? key : INT_MAX) & 31;
}

// In shared memory. The warps write their nominees, and then the whole block calls `take`. Even
// nominees that stand for no point must have different indices. A runner-up may be an upper bound.
template <class W>
struct Round {
  struct Outcome {
    int steps;      // how many points were taken: the first of `taken`
    bool took_own;  // whether this warp's nominee is among them
    bool outdated;  // whether it was, or may have lost clearance; otherwise it can stand again
  };

  // Takes at least one point and at most `wanted`, and writes their indices.
  __device__ __forceinline__ Outcome take(int warp, int wanted, int64_t* index) {
    const int lane = threadIdx.x % 32, warps = blockDim.x / 32;
    __syncthreads();
    const Nominee<W> own = nominees[warp], other = nominees[lane < warps ? lane : warp];
    const bool earlier =
        lane < warps && (other.clearance > own.clearance ||
                         (other.clearance == own.clearance && other.point.index < own.point.index));
    const bool near = bits_of(clouds::square_of(own.point.at - other.point.at)) < own.clearance;
    const unsigned before = __ballot_sync(~0u, earlier),
                   too_near = before & __ballot_sync(~0u, near);
    const bool blocked = too_near | (before & __ballot_sync(~0u, other.runner_up >= own.clearance));
    const int step = __popc(before);
    if (lane == 0) taken[step] = {own.point.at, blocked};
    __syncthreads();
    const unsigned open = __ballot_sync(~0u, lane < min(warps, wanted) && !taken[lane].blocked);
    const int steps = ~open ? __ffs(~open) - 1 : 32;
    if (lane == 0 && step < steps) index[step] = own.point.index;
    return {steps, step < steps, step < steps || too_near};
  }

  Nominee<W> nominees[32];
  struct alignas(16) {
    Point<W> at;
    int blocked;
  } taken[32];
};

// The whole block must call this.
__device__ __forceinline__ void fill_unused(const ForwardParams& p, int64_t sample, int picks) {
  for (int i = picks + threadIdx.x; i < p.count; i += blockDim.x)
    p.index[sample * p.count + i] = -1;
}

}  // namespace matchops::farthest
