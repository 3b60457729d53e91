// The steps of a counting sort that do not depend on what the points or the bins are. They serve
// sort_by_bin.cuh, and ../scatter/counting_sort.cuh, which moves whole records as it sorts.
#pragma once

#include "common/launch.cuh"

namespace matchops::sort {

// [planes][rows][per_row] counters.
struct Counts {
  int* data;
  int planes, rows, per_row;
  int* taken;                   // a zero for each plane
  const int* in_use = nullptr;  // if only the device knows how many of a single row count
};

// Turns the count of each bin into its beginning. Plane p gets the places from p * points on. The
// bins of a row follow each other there, but the rows may come in any order.
void counts_to_beginnings(const Context& context, const Counts& counts, int points);

// places[i] = counts[bins[i]]++, where that is not -1. The lanes that agree with the first share
// one atomic, which is all that points that collide need. The whole warp must call this.
template <int kCount>
__device__ __forceinline__ void take_places(int (&places)[kCount], int* counts,
                                            const int (&bins)[kCount]) {
  const unsigned before = (1u << threadIdx.x % 32) - 1;
  unsigned followers[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int leader = __ffs(__ballot_sync(~0u, bins[i] >= 0)) - 1;
    const bool follows = bins[i] == __shfl_sync(~0u, bins[i], leader & 31);
    const unsigned all = __ballot_sync(~0u, follows);
    followers[i] = follows ? all : before + 1;
    places[i] = 0;
    if (bins[i] >= 0 && !(followers[i] & before))
      places[i] = atomicAdd(counts + bins[i], __popc(followers[i]));
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    places[i] =
        __shfl_sync(~0u, places[i], __ffs(followers[i]) - 1) + __popc(followers[i] & before);
  }
}

}  // namespace matchops::sort
