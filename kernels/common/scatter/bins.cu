// The steps of sorting that do not depend on where the points come from.
#include <cub/block/block_scan.cuh>
#include <cub/device/device_radix_sort.cuh>

#include "common/scatter/bins.cuh"

namespace matchops::scatter {
namespace {

constexpr int kScanThreads = 256, kScanEach = 4, kScanStep = kScanThreads * kScanEach;

struct ScanArgs {
  Bins bins;
  Divisor parts;  // of a plane
  int length;     // of a part, which is whole rows
  int points;
  int* taken;
};

// A block for each part. Parts may lie in any order, so none waits for the sum of those before it.
__global__ void __launch_bounds__(kScanThreads) scan_kernel(const __grid_constant__ ScanArgs args) {
  using Scan = cub::BlockScan<int, kScanThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  __shared__ int base;
  int plane = blockIdx.x;
  const int first = args.parts.peel(plane) * args.length;
  const int length = min(args.length, args.bins.per_plane() - first);
  int* counts = args.bins.ends + plane * args.bins.per_plane() + first;
  ptx::await_previous_kernel();

  int total = 0;
  for (int step = 0; step < length; step += kScanStep) {
    const int at = step + threadIdx.x * kScanEach;
    int mine[kScanEach], sum;
#pragma unroll
    for (int i = 0; i < kScanEach; ++i) mine[i] = at + i < length ? counts[at + i] : 0;
    Scan(storage).ExclusiveSum(mine, mine, sum);
#pragma unroll
    for (int i = 0; i < kScanEach; ++i) {
      if (at + i < length) counts[at + i] = total + mine[i];
    }
    total += sum;
    __syncthreads();
  }
  if (threadIdx.x == 0) {
    base = plane * args.points + (args.parts.value > 1 ? atomicAdd(args.taken + plane, total) : 0);
  }
  __syncthreads();
  for (int at = threadIdx.x; at < length; at += kScanThreads) counts[at] += base;
}

struct SearchArgs {
  const int* sorted;
  int count;
  int* ends;
  int bin_count;
};

__global__ void search_kernel(const __grid_constant__ SearchArgs args) {
  cuda::for_each_item(args.bin_count, [&](int64_t bin) {
    int low = 0, high = args.count;
    while (low < high) {
      const int middle = low + (high - low) / 2;
      if (args.sorted[middle] <= bin) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    args.ends[bin] = low;
  });
}

}  // namespace

void counts_to_beginnings(const Context& context, const Bins& bins, int planes, int points,
                          int* taken) {
  const int rows = std::max(1, kScanStep / bins.per_row), parts = ceil_div(bins.height + 1, rows);
  cuda::launch(context, "scatter.scan", scan_kernel, {planes * parts, kScanThreads},
               ScanArgs{bins, Divisor(parts), rows * bins.per_row, points, taken});
}

const int* sort_points(const Context& context, const SortBuffers& buffers, int count, int* ends,
                       int bin_count) {
  cub::DoubleBuffer keys(reinterpret_cast<unsigned*>(buffers.bins),
                         reinterpret_cast<unsigned*>(buffers.spare_bins));
  cub::DoubleBuffer points(buffers.points, buffers.spare_points);
  size_t bytes = 0;
  const auto sort = [&](void* scratch) {
    cuda::check(cub::DeviceRadixSort::SortPairs(scratch, bytes, keys, points, count, 0,
                                                ceil_log2(bin_count + 1),
                                                static_cast<cudaStream_t>(context.stream)));
  };
  sort(nullptr);  // only sets `bytes`
  sort(context.scratch(bytes));
  cuda::launch(context, "scatter.search", search_kernel, cuda::grid_for(bin_count),
               SearchArgs{reinterpret_cast<int*>(keys.Current()), count, ends, bin_count});
  return points.Current();
}

}  // namespace matchops::scatter
