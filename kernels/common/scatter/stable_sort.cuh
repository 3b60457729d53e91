// Sorts points into bins by radix, which keeps them in the order of their numbers.
#pragma once

#include "common/scatter/points.cuh"

namespace matchops::scatter::stable {

template <class Points, class Layers>
struct StableSortArgs : Batches<Points, Layers> {
  Divisor layer_points;
  SortBuffers unsorted;
  const int* sorted;
};

template <class StableSortArgs>
__global__ void __launch_bounds__(kThreads)
    label_kernel(const __grid_constant__ StableSortArgs args) {
  const auto chunk = args.chunk();
  const Plane& plane = chunk.plane;
  const int no_bin = args.slice.planes() * args.layers.per_plane;
  const int first = chunk.index * args.job.points + plane.layer * args.layer_points.value;
  ptx::await_previous_kernel();
  const auto points = args.points.batch(plane, chunk.first + threadIdx.x);
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    if (i >= points.count) break;
    const auto landing = points.landing(i);
    const int point = first + landing.point;
    args.unsorted.points[point] = point;
    args.unsorted.bins[point] =
        landing.at.touches(plane.height, plane.width) ? args.bin(chunk, landing.at) : no_bin;
  }
}

template <class W, class StableSortArgs>
__global__ void record_kernel(const __grid_constant__ StableSortArgs args) {
  cuda::for_each_item(args.slice.planes() * args.job.points, [&](int64_t place) {
    int sample = args.sorted[place];
    const int point = args.layer_points.peel(sample), layer = args.layers.peel(sample);
    const int group = args.slice.groups.peel(sample);
    static_cast<Record<W>*>(args.bins.records)[place] =
        args.points.single(args.plane(sample, group, layer), point).record();
  });
}

// Fills bins.ends, and returns where the records are. bins.records must have room for a record and
// an int for each point, in fours: the records overwrite all the sort's arrays but the one with its
// result, which is at one end or the other.
template <class W, class Points, class Layers>
void* sort(const Context& context, const Batches<Points, Layers>& batches) {
  using StableSortArgs = stable::StableSortArgs<Points, Layers>;
  const int planes = batches.slice.planes(), count = planes * batches.job.points;
  const int64_t length = round_up(count, 4);
  int* words = static_cast<int*>(batches.bins.records);
  StableSortArgs args{batches,
                      Divisor(batches.job.points / batches.layers.count()),
                      {words + length, words + 2 * length, words,
                       words + length * (sizeof(Record<W>) / sizeof(int))}};
  cuda::launch(context, "scatter.label", label_kernel<StableSortArgs>, args.grid(), args);
  args.sorted =
      sort_points(context, args.unsorted, count, args.bins.ends, planes * args.layers.per_plane);
  args.bins.records = args.sorted == words ? words + length : words;
  cuda::launch(context, "scatter.record", record_kernel<W, StableSortArgs>, cuda::grid_for(count),
               args);
  return args.bins.records;
}

}  // namespace matchops::scatter::stable
