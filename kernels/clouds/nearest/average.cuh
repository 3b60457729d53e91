// The Chamfer distance from each point's distance. Sums are in double and in a fixed order, so the
// result has the same bits on every run.
#pragma once

#include <cuda/atomic>

#include "clouds/nearest/strategies.h"
#include "common/reduce.cuh"

namespace matchops::nearest {

// For a whole block: each way's sum over one of so many parts of a sample. Only the first warp gets
// them. The distances may come from other blocks of this launch.
template <int kThreads, class W>
__device__ __forceinline__ void sum_distances(double (&sums)[2], const ForwardParams& p, int sample,
                                              int part, int parts) {
  __shared__ double of_warps[2][kThreads / 32];
  const int lane = threadIdx.x % 32;
  constexpr int kEach = kAveragedTogether / kThreads;
  sums[0] = sums[1] = 0;
#pragma unroll 1
  for (int first = part * kAveragedTogether + threadIdx.x; first < p.larger_size();
       first += parts * kAveragedTogether) {
    W some[2][kEach] = {};
#pragma unroll
    for (int i = 0; i < 2 * kEach; ++i) {
      const int way = i / kEach, point = first + i % kEach * kThreads;
      const W* distance = static_cast<const W*>(p.distance) + p.place(sample, way, point);
      if (point < p.side[way].size) some[way][i % kEach] = __ldcg(distance);
    }
#pragma unroll
    for (int i = 0; i < 2 * kEach; ++i) sums[i / kEach] += some[i / kEach][i % kEach];
  }
#pragma unroll
  for (int way = 0; way < 2; ++way) {
    const double sum = warp_sum(sums[way]);
    if (lane == 0) of_warps[way][threadIdx.x / 32] = sum;
  }
  __syncthreads();
  if (threadIdx.x >= 32) return;
#pragma unroll
  for (int way = 0; way < 2; ++way) {
    sums[way] = warp_sum(lane < kThreads / 32 ? of_warps[way][lane] : 0);
  }
}

// For one thread of each of a sample's blocks, once that has written its results: whether it is the
// last, which then sees those of all.
template <class W>
__device__ __forceinline__ bool finishes_last(const SearchArgs<W>& args, int sample, int blocks) {
  // A fence before it would also empty the L1 cache that other blocks are searching from.
  ::cuda::atomic_ref<int, ::cuda::thread_scope_device> finished(args.indices.counters[sample]);
  if (finished.fetch_add(1, ::cuda::memory_order_release) + 1 < blocks) return false;
  __threadfence();
  return true;
}

template <class W>
__device__ __forceinline__ void write_cost(const SearchArgs<W>& args, int sample,
                                           const double (&sums)[2]) {
  const ForwardParams& p = args.p;
  const State state = p.state(sample, args.scale(sample).finite);
  static_cast<W*>(p.cost)[sample] = p.chamfer<W>(sample, state, [&](int way) { return sums[way]; });
}

}  // namespace matchops::nearest
