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
  return {buffers.begins, points.Current(), labels};
}

}  // namespace matchops::sort::detail
