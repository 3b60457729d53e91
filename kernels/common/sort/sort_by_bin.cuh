// Sorts points into bins. The buffers that a caller passes choose how:
//   Buffers          by radix. Within a bin the points stay in the order of their numbers, so sums
//                    over a bin have the same bits on every run.
//   CountingBuffers  by counting, which is faster and leaves that order to chance.
#pragma once

#include "common/arena.h"
#include "common/launch.cuh"
#include "common/sort/counting.cuh"

namespace matchops::sort {

constexpr int kMarkSpacing = 64;

// The memory of a radix sort: two pairs of arrays with an entry for each point, which it alternates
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

struct CountingBuffers {
  // Each point's bin, and its rank in that. A small rank is kept in the label's low bits instead.
  int *labels, *ranks;
  int* points;
  int* counters;  // of the bins and of the planes, and then the marks, to be zeroed at once

  void take(Arena& arena, int64_t point_count, int64_t bin_count, int planes) {
    for (int** array : {&labels, &ranks, &points}) arena.take(*array, point_count);
    arena.take(counters, bin_count + planes + ceil_div(point_count, kMarkSpacing));
  }
};

// The bins of a counting sort. Each plane has an equal part of the points. Only the bins of a row
// follow each other in the result, so its last one must stay empty to say where the row ends.
struct BinGrid {
  int planes, rows, per_row;
};

// Bin b has the places from begins[b] to begins[b + 1]. Points without a bin are in none.
struct Sorted {
  const int* begins;
  const int* points;  // the number of the point at each place
  const int* labels;  // one more than the bin, so that zeroed memory names none
  int mark_pitch;     // a radix sort has a label for each place, and a counting sort for each mark

  // The bin at place mark * kMarkSpacing. If that is in none, it is -1 or the number of bins.
  __device__ __forceinline__ int bin_at_mark(int mark) const {
    return labels[mark * mark_pitch] - 1;
  }

  // The same at any place, after a radix sort.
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

constexpr int kCountThreads = 256, kCountEach = 2;

struct Ranking {
  CountingBuffers buffers;
  int* marks;
  int count;
  int spare_bits;  // of a label

  cuda::Grid grid() const { return {ceil_div(count, kCountEach * kCountThreads), kCountThreads}; }

  // A rank from this on is in buffers.ranks.
  __device__ __forceinline__ int large_rank() const { return (1 << spare_bits) - 1; }

  __device__ __forceinline__ int point(int i) const {
    return (blockIdx.x * kCountEach + i) * kCountThreads + threadIdx.x;
  }
};

template <class BinOf>
struct CountArgs : Ranking {
  BinOf bin_of;
};

template <class BinOf>
__global__ void __launch_bounds__(kCountThreads)
    count_kernel(const __grid_constant__ CountArgs<BinOf> args) {
  ptx::await_previous_kernel();
  int bins[kCountEach], ranks[kCountEach];
#pragma unroll
  for (int i = 0; i < kCountEach; ++i) {
    bins[i] = args.bin_of(min(args.point(i), args.count - 1));
    if (args.point(i) >= args.count) bins[i] = -1;
  }
  take_places(ranks, args.buffers.counters, bins);
#pragma unroll
  for (int i = 0; i < kCountEach; ++i) {
    if (args.point(i) >= args.count) break;
    args.buffers.labels[args.point(i)] =
        bins[i] * (1 << args.spare_bits) + min(ranks[i], args.large_rank());
    if (ranks[i] >= args.large_rank()) args.buffers.ranks[args.point(i)] = ranks[i];
  }
}

// The steps before and after that kernel.
Ranking start_counting(const Context& context, const CountingBuffers& buffers, int point_count,
                       const BinGrid& grid);
Sorted place_by_rank(const Context& context, const Ranking& ranking, const BinGrid& grid);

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

template <class BinOf>
Sorted sort_by_bin(const Context& context, const CountingBuffers& buffers, int point_count,
                   const BinGrid& grid, const BinOf& bin_of) {
  const detail::Ranking ranking = detail::start_counting(context, buffers, point_count, grid);
  cuda::launch(context, "sort.count", detail::count_kernel<BinOf>, ranking.grid(),
               detail::CountArgs<BinOf>{ranking, bin_of});
  return detail::place_by_rank(context, ranking, grid);
}

}  // namespace matchops::sort
