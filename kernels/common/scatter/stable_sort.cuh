// Sorts the points' records by radix, which keeps them in the order of their numbers.
#pragma once

#include "common/scatter/points.cuh"
#include "common/sort/sort_by_bin.cuh"

namespace matchops::scatter::stable {

// A slice's points, numbered through its samples, groups and layers.
template <class Points, class Layers>
struct NumberedPoints : Batches<Points, Layers> {
  Divisor layer_points;
  const int* sorted;

  struct PointAddress {
    Plane plane;
    int plane_index;  // in the slice
    int index;        // in the layer
  };

  __device__ __forceinline__ PointAddress find(int number) const {
    const int index = layer_points.peel(number), layer = this->layers.peel(number);
    int sample = number;
    const int group = this->slice.groups.peel(sample);
    return {this->plane(sample, group, layer), number, index};
  }

  // The bin of a point, for sort_by_bin.
  __device__ __forceinline__ int operator()(int number) const {
    const auto [plane, plane_index, index] = find(number);
    const auto at = this->points.single(plane, index).at;
    if (!at.touches(plane.height, plane.width)) return -1;
    return this->bin(plane_index, this->layers[plane.layer], at);
  }
};

template <class W, class Numbered>
__global__ void record_kernel(const __grid_constant__ Numbered args) {
  cuda::for_each_item(args.slice.planes() * args.job.points, [&](int64_t place) {
    const auto point = args.find(args.sorted[place]);
    static_cast<Record<W>*>(args.bins.records)[place] =
        args.points.single(point.plane, point.index).record();
  });
}

// batches.bins.ends must have room for one more bin, and batches.bins.records for a record and an
// int for each point, in fours. The records overwrite all the sort's arrays but the one with its
// result, which is at one end or the other.
template <class W, class Points, class Layers>
PointBins sort_records(const Context& context, const Batches<Points, Layers>& batches) {
  using Numbered = NumberedPoints<Points, Layers>;
  constexpr int kRecordWords = sizeof(Record<W>) / sizeof(int);
  const int planes = batches.slice.planes(), count = planes * batches.job.points;
  const int64_t length = round_up(count, 4);
  int* words = static_cast<int*>(batches.bins.records);
  const sort::Buffers buffers{{words + length, words + 2 * length},
                              {words, words + kRecordWords * length},
                              batches.bins.ends};
  Numbered args{batches, Divisor(batches.job.points / batches.layers.count())};
  args.sorted =
      sort::sort_by_bin(context, buffers, count, planes * batches.layers.per_plane, args).points;
  args.bins = {buffers.begins + 1, args.sorted == words ? words + length : words};
  cuda::launch(context, "scatter.record", record_kernel<W, Numbered>, cuda::grid_for(count), args);
  return args.bins;
}

}  // namespace matchops::scatter::stable
