#include <cub/device/device_radix_sort.cuh>

#include "common/sort/sort_by_bin.cuh"

namespace matchops::sort::detail {
namespace {

struct BeginsArgs {
  const int* labels;  // sorted
  int* begins;
  int point_count, bin_count;
};

// A thread for each bin searches for the first label that is larger than the bin.
__global__ void begins_kernel(const __grid_constant__ BeginsArgs args) {
  cuda::for_each_item(args.bin_count + 1, [&](int64_t bin) {
    int low = 0, high = args.point_count;
    while (low < high) {
      const int middle = low + (high - low) / 2;
      if (args.labels[middle] <= bin) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    args.begins[bin] = low;
  });
}

__global__ void __launch_bounds__(kCountThreads) fill_kernel(const __grid_constant__ Ranking args) {
  ptx::await_previous_kernel();
  int bins[kCountEach], places[kCountEach];
#pragma unroll
  for (int i = 0; i < kCountEach; ++i)
    bins[i] = args.buffers.labels[min(args.point(i), args.count - 1)];
#pragma unroll
  for (int i = 0; i < kCountEach; ++i) {
    int rank = bins[i] & args.large_rank();
    if (rank == args.large_rank()) rank = args.buffers.ranks[min(args.point(i), args.count - 1)];
    bins[i] >>= args.spare_bits;
    places[i] = args.buffers.counters[max(bins[i], 0)] + rank;
  }
#pragma unroll
  for (int i = 0; i < kCountEach; ++i) {
    if (bins[i] < 0 || args.point(i) >= args.count) continue;
    args.buffers.points[places[i]] = args.point(i);
    if (unsigned(places[i]) % kMarkSpacing == 0)
      args.marks[unsigned(places[i]) / kMarkSpacing] = bins[i] + 1;
  }
}

}  // namespace

Sorted sort_labels(const Context& context, const Buffers& buffers, int point_count, int bin_count) {
  cub::DoubleBuffer keys(reinterpret_cast<unsigned*>(buffers.labels[0]),
                         reinterpret_cast<unsigned*>(buffers.labels[1]));
  cub::DoubleBuffer points(buffers.points[0], buffers.points[1]);
  size_t bytes = 0;
  const auto sort = [&](void* scratch) {
    cuda::check(cub::DeviceRadixSort::SortPairs(scratch, bytes, keys, points, point_count, 0,
                                                ceil_log2(bin_count + 2),
                                                static_cast<cudaStream_t>(context.stream)));
  };
  if (!limits().dry_run) {
    sort(nullptr);  // only sets `bytes`
    sort(context.scratch(bytes));
  }
  const int* labels = reinterpret_cast<int*>(keys.Current());
  cuda::launch(context, "sort.begins", begins_kernel, cuda::grid_for(bin_count + 1),
               BeginsArgs{labels, buffers.begins, point_count, bin_count});
  return {buffers.begins, points.Current(), labels, kMarkSpacing};
}

Ranking start_counting(const Context& context, const CountingBuffers& buffers, int point_count,
                       const BinGrid& grid) {
  const int bins = grid.planes * grid.rows * grid.per_row;
  int* marks = buffers.counters + bins + grid.planes;
  const int* end = marks + ceil_div(point_count, kMarkSpacing);
  cuda::zero(context, buffers.counters, (end - buffers.counters) * sizeof(int));
  return {buffers, marks, point_count, std::min(31 - ceil_log2(bins), 8)};
}

Sorted place_by_rank(const Context& context, const Ranking& ranking, const BinGrid& grid) {
  const CountingBuffers& buffers = ranking.buffers;
  const Counts counts{buffers.counters, grid.planes, grid.rows, grid.per_row,
                      ranking.marks - grid.planes};
  counts_to_beginnings(context, counts, ranking.count / grid.planes);
  cuda::launch(context, "sort.fill", fill_kernel, ranking.grid(), ranking);
  return {buffers.counters, buffers.points, ranking.marks, 1};
}

}  // namespace matchops::sort::detail
