// Sorts points into bins by radix, which keeps them in the order of their numbers.
#pragma once

#include "common/scatter/points.cuh"

namespace matchops::scatter::stable {

template <class Points>
struct Args : Batches<Points> {
  Divisor plane_points;
  SortBuffers unsorted;
  const int* sorted;
};

template <class Points>
__global__ void __launch_bounds__(kThreads)
    label_kernel(const __grid_constant__ Args<Points> args) {
  const auto [sample, group, plane, first] = args.chunk();
  const int no_bin = args.slice.planes() * args.bins.per_plane();
  ptx::await_previous_kernel();
  const auto points = args.points.batch(sample, group, first + threadIdx.x);
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    if (i >= points.count) break;
    const auto landing = points.landing(i);
    const int point = plane * args.job.points + landing.point;
    args.unsorted.points[point] = point;
    args.unsorted.bins[point] =
        landing.at.touches(args.job.height, args.job.width)
            ? args.bins.row(plane, landing.at.y.cell) + Bins::column(landing.at.x.cell)
            : no_bin;
  }
}

template <class W, class Points>
__global__ void record_kernel(const __grid_constant__ Args<Points> args) {
  const Slice& slice = args.slice;
  cuda::for_each_item(slice.planes() * args.job.points, [&](int64_t place) {
    int sample = args.sorted[place];
    const int point = args.plane_points.peel(sample), group = slice.groups.peel(sample);
    static_cast<Record<W>*>(args.bins.records)[place] =
        args.points.single(slice.first_sample + sample, slice.first_group + group, point).record();
  });
}

// Fills bins.ends, and returns where the records are. bins.records must have room for a record and
// an int for each point, in fours: the records overwrite all the sort's arrays but the one with its
// result, which is at one end or the other.
template <class W, class Points>
void* sort(const Context& context, const Batches<Points>& batches) {
  const int planes = batches.slice.planes(), count = planes * batches.job.points;
  const int64_t length = round_up(count, 4);
  int* words = static_cast<int*>(batches.bins.records);
  Args<Points> args{batches,
                    Divisor(batches.job.points),
                    {words + length, words + 2 * length, words,
                     words + length * (sizeof(Record<W>) / sizeof(int))}};
  cuda::launch(context, "scatter.label", label_kernel<Points>, args.grid(), args);
  args.sorted =
      sort_points(context, args.unsorted, count, args.bins.ends, planes * args.bins.per_plane());
  args.bins.records = args.sorted == words ? words + length : words;
  cuda::launch(context, "scatter.record", record_kernel<W, Points>, cuda::grid_for(count), args);
  return args.bins.records;
}

}  // namespace matchops::scatter::stable
