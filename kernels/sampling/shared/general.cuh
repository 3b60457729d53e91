// Deformable sampling straight from global memory, for any problem on any device.
//
// A thread takes 16 bytes of one group's channels for one query, or a single channel if
// they are not aligned. For the points' gradients up to 32 lanes share a group, and add up their
// dot products with shuffles.
#pragma once

#include "common/launch.cuh"
#include "sampling/shared/corners.cuh"
#include "sampling/shared/params.h"

namespace matchops::sampling {
namespace general {

// A kernel's arguments. A site is one group of one query.
template <class Params>
struct QueryLanes {
  Params p;
  int64_t sites;
  int lanes;  // threads for each

  template <class T>
  __device__ __forceinline__ QueryPoints<Params, T> site(int64_t index) const {
    const int group = peel(index, p.groups), query = peel(index, p.queries);
    return QueryPoints<Params, T>(p, index, query, group);
  }
};

// Writes kRun channels of a site's output.
template <int kRun, class Params, class T>
__device__ __forceinline__ void sum(const Params& p, const QueryPoints<Params, T>& site,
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

template <class Params, class T, int kRun>
__global__ void forward_kernel(const __grid_constant__ QueryLanes<Params> args) {
  cuda::for_each_item(args.sites * args.lanes, [&](int64_t index) {
    const int channel = peel(index, args.lanes) * kRun;
    sum<kRun>(args.p, args.template site<T>(index), channel);
  });
}

template <class Params, class T, int kRun>
__global__ void point_gradients_kernel(const __grid_constant__ QueryLanes<Params> args) {
  using W = Wide<T>;
  const int channels = args.p.channels;
  cuda::for_each_item(round_up(args.sites * args.lanes, 32), [&](int64_t index) {
    const int lane = peel(index, args.lanes);
    const auto site = args.template site<T>(min(index, args.sites - 1));
    const T* grad = site.grad_out();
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
void launch(const Context& context, const char* name, const Forward<Operator>& p) {
  const QueryLanes<Forward<Operator>> args{p, p.batch * p.queries * p.groups, p.channels / kRun};
  cuda::launch(context, name, forward_kernel<Forward<Operator>, T, kRun>,
               cuda::grid_for(args.sites * args.lanes), args);
}

template <class T, int kRun, class Operator>
void launch(const Context& context, const char* name, const Backward<Operator>& p) {
  const int lanes = std::min(32, 1 << ceil_log2(ceil_div(p.channels / kRun, 2)));
  const QueryLanes<Backward<Operator>> args{p, p.batch * p.queries * p.groups, lanes};
  cuda::launch(context, name, point_gradients_kernel<Backward<Operator>, T, kRun>,
               cuda::grid_for(args.sites * lanes), args);
}

}  // namespace general

// Computes the output of a Forward, or the points' gradients of a Backward.
template <class Params>
void run_general(const Context& context, const Params& p, const char* in_vectors,
                 const char* singly) {
  dispatch(p.dtype, [&](auto type) {
    using T = decltype(type);
    if (p.in_vectors()) return general::launch<T, 16 / sizeof(T)>(context, in_vectors, p);
    general::launch<T, 1>(context, singly, p);
  });
}

}  // namespace matchops::sampling
