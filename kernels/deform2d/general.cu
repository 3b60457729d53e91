// Deformable sampling straight from global memory, for any problem on any device.
//
// A thread takes 16 bytes of one group's channels for one output pixel, or a single channel if
// they are not aligned. For the points' gradients up to 32 lanes share a group, and add up their
// dot products with shuffles.
#include "common/launch.cuh"
#include "common/sampling.cuh"
#include "deform2d/params.h"

namespace matchops::deform2d {
namespace {

struct Args {
  Problem problem;
  int64_t sites;
  int lanes;  // threads for each
};

// Takes the group and the pixel off `index`, which leaves the sample.
template <class P>
__device__ __forceinline__ Site<P> site_of(const Problem& p, int64_t& index) {
  const int group = peel(index, p.groups), x = peel(index, p.x.cells), y = peel(index, p.y.cells);
  return Site<P>(p, index, y, x, group);
}

template <class T, class P, int kRun>
__global__ void forward_kernel(const __grid_constant__ Args args) {
  using W = Wide<T>;
  const Problem& p = args.problem;
  cuda::for_each_item(args.sites * args.lanes, [&](int64_t index) {
    const int channel = peel(index, args.lanes) * kRun;
    const Site<P> site = site_of<P>(p, index);
    const Image<const T> image = p.image<T>(index, site.group, channel);
    W sums[kRun] = {};
    for (int k = 0; k < p.points; ++k) {
      const Position<W> at = site.position(k);
      if (!p.touches(at)) continue;
      W shares[4];
      at.share(site.weight(k), shares);
      Corners<T, kRun>::load(image, at).add_to(sums, shares);
    }
    store_global(p.out_at<T>(site.pixel, site.group) + channel, narrow<T>(sums));
  });
}

template <class T, class P, int kRun>
__global__ void point_gradients_kernel(const __grid_constant__ Args args) {
  using W = Wide<T>;
  const Problem& p = args.problem;
  cuda::for_each_item(round_up(args.sites * args.lanes, 32), [&](int64_t index) {
    const int lane = peel(index, args.lanes);
    const bool writer = lane == 0 && index < args.sites;
    index = min(index, args.sites - 1);
    const Site<P> site = site_of<P>(p, index);
    const T* grad = p.out_at<T>(site.pixel, site.group);
    site.write_gradients(writer, [&](const Position<W>& at) {
      W dots[4] = {};
      for (int c = lane * kRun; c < p.channels && p.touches(at); c += args.lanes * kRun) {
        Corners<T, kRun>::load(p.image<T>(index, site.group, c), at)
            .add_dots(dots, Packed<T, kRun>::load(grad + c));
      }
      return sum_over_lanes(at.interpolate(dots), args.lanes);
    });
  });
}

template <bool kForward, class T, class P, int kRun>
void launch(const Context& context, const char* name, const Problem& p) {
  const int runs = p.channels / kRun;
  const Args args{p, p.batch * p.pixels() * p.groups,
                  kForward ? runs : std::min(32, 1 << ceil_log2(ceil_div(runs, 2)))};
  const auto kernel = kForward ? forward_kernel<T, P, kRun> : point_gradients_kernel<T, P, kRun>;
  cuda::launch(context, name, kernel, cuda::grid_for(args.sites * args.lanes), args);
}

template <bool kForward>
void run(const Context& context, const Problem& p, const char* in_vectors, const char* singly) {
  p.dispatch_types([&](auto type, auto point) {
    using T = decltype(type);
    using P = decltype(point);
    if (p.in_vectors()) return launch<kForward, T, P, 16 / sizeof(T)>(context, in_vectors, p);
    launch<kForward, T, P, 1>(context, singly, p);
  });
}

}  // namespace

void general_forward(const Context& context, const Problem& p) {
  run<true>(context, p, "deform2d.general_forward.vectors", "deform2d.general_forward.scalars");
}

void general_point_gradients(const Context& context, const Problem& p) {
  run<false>(context, p, "deform2d.general_backward.vectors", "deform2d.general_backward.scalars");
}

}  // namespace matchops::deform2d
