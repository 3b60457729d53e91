// Sorts points into bins by radix. Within a bin they stay in the order of their numbers, so sums
// over a bin have the same bits on every run.
#pragma once

#include "common/arena.h"
#include "common/launch.cuh"

namespace matchops::sort {

// The memory of a sort: two pairs of arrays with an entry for each point, which it alternates
// between, and one with an entry for each bin and one more.
struct Buffers {
  int *labels[2], *points[2];
  int* begins;

  void take(Arena& arena, int64_t point_count, int64_t bin_count) {
    for (int i = 0; i < 2; ++i) {
      arena.take(labels[i], point_count);
      arena.take(points[i], point_count);
    }
    arena.take(begins, bin_count + 1);
  }
};

// Bin b has the places from begins[b] to begins[b + 1]. Points without a bin come last.
struct Sorted {
  const int* begins;
  const int* points;  // the number of the point at each place
  const int* labels;  // one more than the bin of each place, so that zeroed memory names no bin

  // It is the number of bins for a point that has none.
  __device__ __forceinline__ int bin_at(int place) const { return labels[place] - 1; }
};

namespace detail {

template <class BinOf>
struct LabelArgs {
  BinOf bin_of;
  int *labels, *points;
  int point_count, bin_count;
};

template <class BinOf>
__global__ void label_kernel(const __grid_constant__ LabelArgs<BinOf> args) {
  cuda::for_each_item(args.point_count, [&](int64_t point) {
    const int bin = args.bin_of(int(point));
    args.labels[point] = (bin < 0 ? args.bin_count : bin) + 1;
    args.points[point] = int(point);
  });
}

Sorted sort_labels(const Context& context, const Buffers& buffers, int point_count, int bin_count);

}  // namespace detail

// On the device, bin_of(point) gives the bin of each point, or -1 for none.
template <class BinOf>
Sorted sort_by_bin(const Context& context, const Buffers& buffers, int point_count, int bin_count,
                   const BinOf& bin_of) {
  cuda::launch(context, "sort.label", detail::label_kernel<BinOf>, cuda::grid_for(point_count),
               detail::LabelArgs<BinOf>{bin_of, buffers.labels[0], buffers.points[0], point_count,
                                        bin_count});
  return detail::sort_labels(context, buffers, point_count, bin_count);
}

}  // namespace matchops::sort
