// Sorts points into bins by counting, scanning and filling. The order within a bin is left to
// chance.
//
// A block counts in shared memory for a patch of bins around where its points are expected, and so
// needs one global atomic for each bin. It also sorts their records there, as L2 takes whole
// sectors much faster than halves. Points that stray from the patch go to global memory one by one.
#pragma once

#include <cub/block/block_scan.cuh>

#include "common/scatter/points.cuh"
#include "common/sort/counting.cuh"
#include "common/vector.cuh"

namespace matchops::scatter::counting {

constexpr int kSlots = kPatchBins, kSlotsEach = kSlots / kThreads;

using Slots = Vector<int, kSlotsEach>;
using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

template <class Points, class Layers>
struct CountingSortArgs : Batches<Points, Layers> {
  bool whole;  // whether a block has all the points and bins of a plane, and so needs no counts
};

// The bins that a block counts in shared memory, where each has a counter: its slot.
template <class CountingSortArgs>
struct LocalCounters {
  const CountingSortArgs& args;
  const typename CountingSortArgs::BlockWork chunk;
  int top, left;

  __device__ __forceinline__ explicit LocalCounters(const CountingSortArgs& args)
      : args(args), chunk(args.chunk()) {
    const Layer& layer = chunk.layer;
    const Cell centre =
        args.points.expected(chunk.plane, min(chunk.first + kThreads / 2, args.job.batches - 1));
    const int column = Layer::column(max(centre.x, 0)), columns = layer.patch_columns.value;
    top = max(-1, min(centre.y - layer.patch_rows / 2, layer.height - layer.patch_rows));
    left = max(0, min(column - columns / 2, layer.per_row - columns));
  }

  __device__ __forceinline__ auto batch() const {
    return args.points.batch(chunk.plane, chunk.first + threadIdx.x);
  }

  __device__ __forceinline__ int* end_of(int slot) const {
    const int column = chunk.layer.patch_columns.peel(slot);
    return args.bins.ends +
           (chunk.index * args.layers.per_plane + chunk.layer.row(top + slot) + left + column);
  }

  // Calls near(i, slot) for each point that lands in the patch, and stray(i, place) for each other
  // one in the image, having taken that place in its bin. The whole warp must call this.
  template <class Batch, class Near, class Stray>
  __device__ __forceinline__ void sort_out(const Batch& points, Near&& near, Stray&& stray) const {
    const Layer& layer = chunk.layer;
    unsigned strays = 0;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const auto at = points.landing(i).at;
      const int row = at.y.cell - top, column = Layer::column(at.x.cell) - left;
      if (i >= points.count || !at.touches(layer.height, layer.width)) continue;
      if (inside(row, layer.patch_rows) & inside(column, layer.patch_columns.value)) {
        near(i, row * layer.patch_columns.value + column);
      } else {
        strays |= 1 << i;
      }
    }
    if (!__any_sync(~0u, strays)) return;
    int bins[kBatch], places[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      bins[i] = strays >> i & 1 ? args.bin(chunk.index, chunk.layer, points.landing(i).at) : -1;
    }
    sort::take_places(places, args.bins.ends, bins);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (bins[i] >= 0) stray(i, places[i]);
    }
  }
};

template <class CountingSortArgs>
__global__ void __launch_bounds__(kThreads)
    count_kernel(const __grid_constant__ CountingSortArgs args) {
  __shared__ Slots counts[kThreads];
  counts[threadIdx.x] = {};
  const LocalCounters<CountingSortArgs> patch(args);
  ptx::await_previous_kernel();
  const auto points = patch.batch();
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

template <class W, class CountingSortArgs>
__global__ void __launch_bounds__(kThreads, sizeof(W) == 4 ? 3 : 1)
    fill_kernel(const __grid_constant__ CountingSortArgs args) {
  auto& staging = *reinterpret_cast<Staging<W>*>(ptx::shared_memory());
  int* count_of = reinterpret_cast<int*>(staging.counts);
  auto* records = static_cast<Record<W>*>(args.bins.records);
  staging.counts[threadIdx.x] = {};
  const LocalCounters<CountingSortArgs> patch(args);
  ptx::await_previous_kernel();
  const auto points = patch.batch();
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
    taken.value[i] =
        args.whole ? patch.chunk.index * args.job.points : taken.value[i] - begins.value[i];
    if (args.whole && slot < args.layers.per_plane) {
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

// For layers with so few points that a block has them all. It goes through the bins kSlots at a
// time.
template <class W, class CountingSortArgs>
__global__ void __launch_bounds__(kThreads, sizeof(W) == 4 ? 4 : 1)
    few_points_kernel(const __grid_constant__ CountingSortArgs args) {
  __shared__ Slots counts[kThreads];
  __shared__ Scan::TempStorage scan;
  int* count_of = reinterpret_cast<int*>(counts);
  const auto chunk = args.chunk();
  const auto points = args.points.batch(chunk.plane, threadIdx.x);
  const int first_bin = chunk.index * args.layers.per_plane + chunk.layer.first_bin;
  int taken =
      chunk.index * args.job.points + chunk.plane.layer * (args.job.points / args.layers.count());
  int bins[kBatch], ranks[kBatch];
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    const auto at = points.landing(i).at;
    bins[i] = i < points.count && at.touches(chunk.layer.height, chunk.layer.width)
                  ? args.bin(chunk.index, chunk.layer, at) - first_bin
                  : -1;
  }
#pragma unroll 1
  for (int first = 0; first < chunk.layer.bins(); first += kSlots) {
    counts[threadIdx.x] = {};
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (inside(bins[i] - first, kSlots)) ranks[i] = atomicAdd(count_of + bins[i] - first, 1);
    }
    __syncthreads();
    Slots ends = counts[threadIdx.x];
    int total;
    Scan(scan).InclusiveSum(ends.value, ends.value, total);
    counts[threadIdx.x] = ends;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (!inside(bins[i] - first, kSlots)) continue;
      static_cast<Record<W>*>(args.bins.records)[taken + count_of[bins[i] - first] - 1 - ranks[i]] =
          points.landing(i).record();
    }
    for (int slot = threadIdx.x; slot < min(kSlots, chunk.layer.bins() - first); slot += kThreads) {
      args.bins.ends[first_bin + first + slot] = taken + count_of[slot];
    }
    taken += total;
    __syncthreads();
  }
}

// Whether the device has the shared memory. Turing's 64 KB are too few for float64.
template <class W>
bool fits(const Context& context) {
  constexpr int kBytes = sizeof(Staging<W>);
  return kBytes <= cuda::kPlainSharedMemory ||
         kBytes <= cuda::device_info(context.device).shared_memory;
}

// Fills batches.bins, whose `ends` must have room for one more counter for each plane.
template <class W, class Points, class Layers>
PointBins sort_records(const Context& context, const Batches<Points, Layers>& batches) {
  using CountingSortArgs = counting::CountingSortArgs<Points, Layers>;
  const Layers& layers = batches.layers;
  const CountingSortArgs args{
      batches, !Layers::kInMemory && layers.per_plane <= kSlots && batches.chunks.value == 1};
  if constexpr (Layers::kInMemory) {
    if (args.chunks.value == 1) {
      cuda::launch(context, "scatter.few_points", few_points_kernel<W, CountingSortArgs>,
                   args.grid(), args);
      return args.bins;
    }
  }
  if (!args.whole) {
    const int planes = args.slice.planes(), count = planes * layers.per_plane;
    sort::Counts counts{args.bins.ends, planes, 1, layers.per_plane, args.bins.ends + count};
    if constexpr (Layers::kInMemory) {
      counts.in_use = &layers.table[layers.count()].first_bin;
    } else {
      counts.rows = layers.only.height + 1, counts.per_row = layers.only.per_row;
    }
    cuda::zero(context, counts.data, (int64_t{count} + planes) * sizeof(int));
    cuda::launch(context, "scatter.count", count_kernel<CountingSortArgs>, args.grid(), args);
    sort::counts_to_beginnings(context, counts, args.job.points);
  }
  cuda::launch(context, args.whole ? "scatter.sort_planes" : "scatter.fill",
               fill_kernel<W, CountingSortArgs>, args.grid(sizeof(Staging<W>)), args);
  return args.bins;
}

}  // namespace matchops::scatter::counting
