// Deformable sampling straight from global memory, for any problem on any device.
//
// A thread takes 16 bytes of one group's channels for one query, or a single channel if
// they are not aligned. For the points' gradients up to 32 lanes share a group, and add up their
// dot products with shuffles.
#pragma once

#include "common/launch.cuh"
#include "sampling/shared/corners.cuh"
#include "sampling/shared/problem.h"

namespace matchops::sampling {
namespace general {

template <class Operator>
struct GeneralArgs {
  Operator problem;
  int64_t sites;
  int lanes;  // threads for each

  template <class T>
  __device__ __forceinline__ QueryPoints<Operator, T> site(int64_t index) const {
    const int group = peel(index, problem.groups), query = peel(index, problem.queries);
    return QueryPoints<Operator, T>(problem, index, query, group);
  }
};

// Writes kRun channels of a site's output.
template <int kRun, class Operator, class T>
__device__ __forceinline__ void sum(const Operator& p, const QueryPoints<Operator, T>& site,
                                    int channel) {
  using W = Wide<T>;
  W sums[kRun] = {};
  for (int k = 0; k < p.points; ++k) {
    const Sample<W> point = site.point(k);
    if (!point.touches()) continue;
    W shares[4];
    point.at.share(site.weight(k), shares);
    Corners<T, kRun>::load(site.image(point, channel), point.at).add_to(sums, shares);
  }
  store_global(site.out() + channel, narrow<T>(sums));
}

template <class Operator, class T, int kRun>
__global__ void forward_kernel(const __grid_constant__ GeneralArgs<Operator> args) {
  cuda::for_each_item(args.sites * args.lanes, [&](int64_t index) {
    const int channel = peel(index, args.lanes) * kRun;
    sum<kRun>(args.problem, args.template site<T>(index), channel);
  });
}

template <class Operator, class T, int kRun>
__global__ void point_gradients_kernel(const __grid_constant__ GeneralArgs<Operator> args) {
  using W = Wide<T>;
  const int channels = args.problem.channels;
  cuda::for_each_item(round_up(args.sites * args.lanes, 32), [&](int64_t index) {
    const int lane = peel(index, args.lanes);
    const auto site = args.template site<T>(min(index, args.sites - 1));
    const T* grad = site.out();
    site.write_gradients(lane == 0 && index < args.sites, [&](const Sample<W>& point) {
      W dots[4] = {};
      for (int c = lane * kRun; c < channels && point.touches(); c += args.lanes * kRun) {
        Corners<T, kRun>::load(site.image(point, c), point.at)
            .add_dots(dots, Packed<T, kRun>::load(grad + c));
      }
      return sum_over_lanes(point.at.interpolate(dots), args.lanes);
    });
  });
}

template <class T, int kRun, class Operator>
void launch(const Context& context, const char* name, const Operator& p) {
  const int runs = p.channels / kRun;
  const GeneralArgs<Operator> args{
      p, p.batch * p.queries * p.groups,
      p.backward() ? std::min(32, 1 << ceil_log2(ceil_div(runs, 2))) : runs};
  const auto kernel =
      p.backward() ? point_gradients_kernel<Operator, T, kRun> : forward_kernel<Operator, T, kRun>;
  cuda::launch(context, name, kernel, cuda::grid_for(args.sites * args.lanes), args);
}

}  // namespace general

// Computes the points' gradients in backward, and otherwise the output.
template <class Operator>
void run_general(const Context& context, const Operator& p, const char* in_vectors,
                 const char* singly) {
  dispatch(p.dtype, [&](auto type) {
    using T = decltype(type);
    if (p.in_vectors()) return general::launch<T, 16 / sizeof(T)>(context, in_vectors, p);
    general::launch<T, 1>(context, singly, p);
  });
}

}  // namespace matchops::sampling
