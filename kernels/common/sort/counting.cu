#include <cub/block/block_scan.cuh>

#include "common/sort/counting.cuh"
#include "common/vector.cuh"

namespace matchops::sort {
namespace {

constexpr int kScanThreads = 256, kScanEach = 8, kScanStep = kScanThreads * kScanEach;

struct ScanArgs {
  Counts counts;
  Divisor parts;  // of a plane
  int length;     // of a part, which is whole rows
  int points;
};

// A block for each part. Parts may lie in any order, so none waits for the sum of those before it.
__global__ void __launch_bounds__(kScanThreads) scan_kernel(const __grid_constant__ ScanArgs args) {
  using Scan = cub::BlockScan<int, kScanThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  __shared__ Vector<int, kScanEach> stage[kScanThreads];
  __shared__ int base;
  int plane = blockIdx.x;
  const int first = args.parts.peel(plane) * args.length;
  const int per_plane = args.counts.rows * args.counts.per_row;
  int* counts = args.counts.data + plane * per_plane + first;
  ptx::await_previous_kernel();
  const int length = args.counts.in_use ? *args.counts.in_use : min(args.length, per_plane - first);

  // The last step stays in shared memory, as it is usually the only one. Global memory is read and
  // written through there, with neighbouring threads side by side.
  const bool alone = args.parts.value == 1;
  int total = alone ? plane * args.points : 0, step = 0;
  int* staged = reinterpret_cast<int*>(stage);
  const auto for_each_place = [&](auto&& body) {
#pragma unroll
    for (int i = 0; i < kScanEach; ++i) {
      const int at = i * kScanThreads + threadIdx.x;
      body(at, step + at < length);
    }
  };
  const auto write = [&](int before) {
    for_each_place([&](int at, bool valid) {
      if (valid) counts[step + at] = before + staged[at];
    });
  };
  for (;; step += kScanStep) {
    for_each_place([&](int at, bool valid) { staged[at] = valid ? counts[step + at] : 0; });
    __syncthreads();
    Vector<int, kScanEach> mine = stage[threadIdx.x];
    int sum;
    Scan(storage).ExclusiveSum(mine.value, mine.value, sum);
    for (int& begin : mine.value) begin += total;
    stage[threadIdx.x] = mine;
    total += sum;
    if (step + kScanStep >= length) break;
    __syncthreads();
    write(0);
  }
  if (threadIdx.x == 0) {
    base = alone ? 0 : plane * args.points + atomicAdd(args.counts.taken + plane, total);
  }
  __syncthreads();
  write(base);
  for (int at = threadIdx.x; at < step && !alone; at += kScanThreads) counts[at] += base;
}

}  // namespace

void counts_to_beginnings(const Context& context, const Counts& counts, int points) {
  const int rows = std::max(1, kScanStep / counts.per_row), parts = ceil_div(counts.rows, rows);
  cuda::launch(context, "sort.scan", scan_kernel, {counts.planes * parts, kScanThreads},
               ScanArgs{counts, Divisor(parts), rows * counts.per_row, points});
}

}  // namespace matchops::sort
