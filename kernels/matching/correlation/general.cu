// The general kernels: every dtype, geometry and architecture, with no shared memory.
//
// Tiling: forward, a thread owns one cell and five displacements of one patch row, and eight lanes
// share its channels where those are adjacent in memory. Backward, a thread owns one pixel and
// eight channels. Why: each value of `first`, and each weight, then serves several products, and
// lanes run along whichever dimension is contiguous. Each output has one writer.
#include "common/launch.cuh"
#include "matching/correlation/direct.cuh"
#include "matching/correlation/strategies.h"

namespace matchops::correlation {
namespace {

constexpr int kDisplacements = 5, kChannelLanes = 8, kChannels = 8;

struct GeneralForwardArgs {
  ForwardParams p;
  int64_t groups, items;  // groups of displacements in a patch row
  int lanes;
};

template <class T>
__global__ void general_forward_kernel(const __grid_constant__ GeneralForwardArgs args) {
  const ForwardParams& p = args.p;
  cuda::for_each_item(args.items, [&](int64_t item) {
    const int lane = int(peel(item, args.lanes));
    const int64_t x = peel(item, p.x.cells), j = peel(item, args.groups) * kDisplacements;
    const int64_t i = peel(item, p.y.patch), y = peel(item, p.y.cells), b = item;
    Wide<T> sum[kDisplacements] = {};
    add_products<T>(sum, p, b, p.y.start + y * p.y.stride, p.x.start + x * p.x.stride, i, j, lane,
                    args.lanes);
#pragma unroll
    for (int n = 0; n < kDisplacements; ++n) {
      if (args.lanes > 1) {
        const unsigned team = ((1u << kChannelLanes) - 1) << (threadIdx.x % 32 - lane);
        for (int distance = kChannelLanes / 2; distance > 0; distance /= 2) {
          sum[n] += __shfl_xor_sync(team, sum[n], distance);
        }
      }
      if (lane > 0 || j + n >= p.x.patch) continue;
      dispatch_same_or_wide<T>(p.out.dtype, [&](auto type) {
        using Out = decltype(type);
        *p.out.at<Out>(b, i * p.x.patch + j + n, y, x) = narrow<Out>(sum[n] * Wide<T>(p.scale));
      });
    }
  });
}

struct GeneralBackwardArgs {
  BackwardParams p;
  Gather gather;
  int64_t groups, items;  // groups of channels
};

template <class T>
__global__ void general_backward_kernel(const __grid_constant__ GeneralBackwardArgs args) {
  const BackwardParams& p = args.p;
  const bool channels_last = args.gather.source.channels_last();
  cuda::for_each_item(args.items, [&](int64_t item) {
    int64_t c = channels_last ? peel(item, args.groups) : 0;
    const int64_t x = peel(item, p.x.size), y = peel(item, p.y.size);
    if (!channels_last) c = peel(item, args.groups);
    dispatch_same_or_wide<T>(p.grad_out.dtype, [&](auto type) {
      gather_pixel<T, decltype(type), kChannels>(p, args.gather, item, y, x, c, args.groups);
    });
  });
}

}  // namespace

void general_forward(const Context& context, const ForwardParams& p) {
  const int lanes = p.second.channels_last() && p.channels >= kChannelLanes ? kChannelLanes : 1;
  const int64_t groups = ceil_div(p.x.patch, kDisplacements);
  const int64_t items = p.batch * p.y.cells * p.y.patch * groups * p.x.cells * lanes;
  dispatch(p.second.dtype, [&](auto type) {
    cuda::launch(context, "correlation.general_forward", general_forward_kernel<decltype(type)>,
                 cuda::grid_for(items), GeneralForwardArgs{p, groups, items, lanes});
  });
}

void general_backward(const Context& context, const BackwardParams& p) {
  const int64_t groups = ceil_div(p.channels, kChannels);
  const int64_t items = p.batch * groups * p.y.size * p.x.size;
  for (const Gather& gather : Gathers(p)) {
    dispatch(gather.out.dtype, [&](auto type) {
      cuda::launch(context, "correlation.general_backward", general_backward_kernel<decltype(type)>,
                   cuda::grid_for(items), GeneralBackwardArgs{p, gather, groups, items});
    });
  }
}

}  // namespace matchops::correlation
