// The largest magnitude among the coordinates of each cloud, in any number of dimensions.
#include "clouds/shared/index.h"
#include "common/launch.cuh"
#include "common/reduce.cuh"

namespace matchops::clouds {
namespace {

constexpr int kThreads = 512, kBlockElements = 16 * kThreads, kMaxParts = 256;

template <class W>
struct ReachArgs {
  Clouds clouds;
  Bits<W>* reach;
  int parts;  // the blocks of a cloud
};

template <class W>
__global__ void __launch_bounds__(kThreads)
    reach_kernel(const __grid_constant__ ReachArgs<W> args) {
  __shared__ Bits<W> shared_scratch[kThreads / 32];
  int64_t side = blockIdx.x;
  const int64_t part = peel(side, args.parts), number = side;
  const int64_t sample = peel(side, args.clouds.batch);
  const Cloud& cloud = args.clouds.side[side];
  ptx::await_previous_kernel();
  const int length = cloud.length(sample);
  const bool axes_together = cloud.stride[2] < cloud.stride[1];
  Bits<W> reach = 0;
#pragma unroll 4
  for (int64_t i = part * kThreads + threadIdx.x; i < int64_t{length} * cloud.dims;
       i += args.parts * kThreads) {
    int64_t slow = i;
    const int64_t fast = peel(slow, axes_together ? cloud.dims : length);
    const int point = int(axes_together ? slow : fast), axis = int(axes_together ? fast : slow);
    reach = max(reach, magnitude_bits(cloud.coordinate<W>(sample, point, axis)));
  }
  reach = block_reduce(reach, shared_scratch, [](auto a, auto b) { return max(a, b); });
  if (threadIdx.x == 0 && args.parts > 1) atomicMax(args.reach + number, reach);
  if (threadIdx.x == 0 && args.parts == 1) args.reach[number] = reach;
}

}  // namespace

template <class W>
void measure_reach(const Context& context, const Clouds& clouds, int sides, Bits<W>* reach) {
  const int size = std::max(clouds.side[0].size, clouds.side[sides - 1].size);
  const int64_t wanted = ceil_div(int64_t{size} * clouds.side[0].dims, kBlockElements);
  const int parts = int(std::clamp<int64_t>(wanted, 1, kMaxParts));
  if (parts > 1) cuda::zero(context, reach, sides * clouds.batch * sizeof(*reach));
  cuda::launch(context, "index.reach", reach_kernel<W>, {sides * clouds.batch * parts, kThreads},
               ReachArgs<W>{clouds, reach, parts});
}

template void measure_reach<float>(const Context&, const Clouds&, int, Bits<float>*);
template void measure_reach<double>(const Context&, const Clouds&, int, Bits<double>*);

}  // namespace matchops::clouds
