// Sorts points into bins by counting, scanning and filling. The order within a bin is left to
// chance.
//
// A block counts in shared memory for a patch of bins around where its points are expected, and so
// needs one global atomic for each bin. It also sorts their records there, as L2 takes whole
// sectors much faster than halves. Points that stray from the patch go to global memory one by one.
#pragma once

#include <cub/block/block_scan.cuh>

#include "common/scatter/points.cuh"
#include "common/vector.cuh"

namespace matchops::scatter::counting {

constexpr int kSlotsEach = 4, kSlots = kSlotsEach * kThreads;
constexpr int kPatchColumns = 19;  // odd, for the banks

using Slots = Vector<int, kSlotsEach>;
using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

template <class Points>
struct Args : Batches<Points> {
  Divisor columns;  // of a patch
  int rows;
  bool whole;  // whether a block has all the points and bins of a plane, and so needs no counts
};

// The bins that have slots in a block.
template <class Points>
struct Patch {
  const Args<Points>& args;
  int plane, top, left;

  __device__ __forceinline__ Patch(const Args<Points>& args, int plane, int first)
      : args(args), plane(plane) {
    const Cell centre = args.points.expected(min(first + kThreads / 2, args.job.batches - 1));
    const int column = Bins::column(max(centre.x, 0));
    top = max(-1, min(centre.y - args.rows / 2, args.job.height - args.rows));
    left = max(0, min(column - args.columns.value / 2, args.bins.per_row - args.columns.value));
  }

  __device__ __forceinline__ int* end_of(int slot) const {
    const int column = args.columns.peel(slot);
    return args.bins.ends + args.bins.row(plane, top + slot) + left + column;
  }

  // Calls near(i, slot) for each point that lands in the patch, and stray(i, place) for each other
  // one in the image, having taken that place in its bin. The whole warp must call this.
  template <class Batch, class Near, class Stray>
  __device__ __forceinline__ void sort_out(const Batch& points, Near&& near, Stray&& stray) const {
    unsigned strays = 0;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const auto at = points.landing(i).at;
      const int row = at.y.cell - top, column = Bins::column(at.x.cell) - left;
      if (i >= points.count || !at.touches(args.job.height, args.job.width)) continue;
      if (inside(row, args.rows) & inside(column, args.columns.value)) {
        near(i, row * args.columns.value + column);
      } else {
        strays |= 1 << i;
      }
    }
    if (!__any_sync(~0u, strays)) return;
    int bins[kBatch], places[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const auto at = points.landing(i).at;
      bins[i] = strays >> i & 1 ? args.bins.row(plane, at.y.cell) + Bins::column(at.x.cell) : -1;
    }
    take_places(places, args.bins.ends, bins);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (bins[i] >= 0) stray(i, places[i]);
    }
  }
};

template <class Points>
__global__ void __launch_bounds__(kThreads)
    count_kernel(const __grid_constant__ Args<Points> args) {
  __shared__ Slots counts[kThreads];
  counts[threadIdx.x] = {};
  const auto [sample, group, plane, first] = args.chunk();
  const Patch<Points> patch(args, plane, first);
  ptx::await_previous_kernel();
  const auto points = args.points.batch(sample, group, first + threadIdx.x);
  __syncthreads();
  int* count_of = reinterpret_cast<int*>(counts);
  patch.sort_out(points, [&](int, int slot) { atomicAdd(count_of + slot, 1); }, [](int, int) {});
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kSlotsEach; ++i) {
    const int slot = i * kThreads + threadIdx.x;
    if (count_of[slot]) atomicAdd(patch.end_of(slot), count_of[slot]);
  }
}

template <class W>
struct Staging {
  Record<W> records[kBatch * kThreads];
  Slots counts[kThreads];             // then where each slot's records begin here
  Slots shifts[kThreads];             // from there to their places in global memory
  uint16_t slots[kBatch * kThreads];  // of the records
  Scan::TempStorage scan;
};

template <class W, class Points>
__global__ void __launch_bounds__(kThreads, sizeof(W) == 4 ? 3 : 1)
    fill_kernel(const __grid_constant__ Args<Points> args) {
  auto& staging = *reinterpret_cast<Staging<W>*>(ptx::shared_memory());
  int* count_of = reinterpret_cast<int*>(staging.counts);
  auto* records = static_cast<Record<W>*>(args.bins.records);
  staging.counts[threadIdx.x] = {};
  const auto [sample, group, plane, first] = args.chunk();
  const Patch<Points> patch(args, plane, first);
  ptx::await_previous_kernel();
  const auto points = args.points.batch(sample, group, first + threadIdx.x);
  __syncthreads();

  int places[kBatch];  // rank * kSlots + slot, or -1
#pragma unroll
  for (int& place : places) place = -1;
  patch.sort_out(
      points, [&](int i, int slot) { places[i] = atomicAdd(count_of + slot, 1) * kSlots + slot; },
      [&](int i, int place) { records[place] = points.landing(i).record(); });
  __syncthreads();

  Slots counts = staging.counts[threadIdx.x], taken, begins;
#pragma unroll
  for (int i = 0; i < kSlotsEach; ++i) {
    const int count = counts.value[i];
    taken.value[i] =
        count && !args.whole ? atomicAdd(patch.end_of(threadIdx.x * kSlotsEach + i), count) : 0;
  }
  int total;
  Scan(staging.scan).ExclusiveSum(counts.value, begins.value, total);
  staging.counts[threadIdx.x] = begins;
  __syncthreads();

#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    if (places[i] < 0) continue;
    const int slot = unsigned(places[i]) % kSlots,
              at = count_of[slot] + unsigned(places[i]) / kSlots;
    staging.records[at] = points.landing(i).record();
    staging.slots[at] = slot;
  }
#pragma unroll
  for (int i = 0; i < kSlotsEach; ++i) {
    const int slot = threadIdx.x * kSlotsEach + i;
    taken.value[i] = args.whole ? plane * args.job.points : taken.value[i] - begins.value[i];
    if (args.whole && slot < args.bins.per_plane()) {
      *patch.end_of(slot) = taken.value[i] + begins.value[i] + counts.value[i];
    }
  }
  staging.shifts[threadIdx.x] = taken;
  __syncthreads();

  const int* shift_of = reinterpret_cast<const int*>(staging.shifts);
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    const int at = i * kThreads + threadIdx.x;
    if (at < total) records[at + shift_of[staging.slots[at]]] = staging.records[at];
  }
}

// Fills bins.ends and bins.records. After `ends` there must be room for a counter for each plane.
template <class W, class Points>
void sort(const Context& context, const Batches<Points>& batches) {
  const Bins& bins = batches.bins;
  const bool few_bins = bins.per_plane() <= kSlots;
  const int columns = few_bins ? bins.per_row : std::min(bins.per_row, kPatchColumns);
  const Args<Points> args{batches, Divisor(columns), kSlots / columns,
                          few_bins && batches.chunks.value == 1};
  if (!args.whole) {
    const int planes = args.slice.planes(), count = planes * bins.per_plane();
    cuda::zero(context, bins.ends, (int64_t{count} + planes) * sizeof(int));
    cuda::launch(context, "scatter.count", count_kernel<Points>, args.grid(), args);
    counts_to_beginnings(context,
                         {bins.ends, planes, bins.height + 1, bins.per_row, bins.ends + count},
                         args.job.points);
  }
  cuda::launch(context, args.whole ? "scatter.sort_planes" : "scatter.fill", fill_kernel<W, Points>,
               args.grid(sizeof(Staging<W>)), args);
}

}  // namespace matchops::scatter::counting
