// The Chamfer distance from each point's distance. Blocks sum fixed parts of a sample in double,
// and the last to finish adds their sums in order, so the result has the same bits on every run.
#include "clouds/nearest/strategies.h"
#include "common/launch.cuh"
#include "common/reduce.cuh"

namespace matchops::nearest {
namespace {

constexpr int kThreads = 512, kBlockPoints = 8 * kThreads;

template <class W>
struct AverageArgs : SearchArgs<W> {
  Divisor parts;  // of a sample
};

template <class W>
__global__ void __launch_bounds__(kThreads)
    average_kernel(const __grid_constant__ AverageArgs<W> args) {
  __shared__ double of_warps[2][kThreads / 32];
  const ForwardParams& p = args.p;
  int sample = blockIdx.x;
  const int part = args.parts.peel(sample), parts = args.parts.value, lane = threadIdx.x % 32;
  ptx::await_previous_kernel();
  const State state = p.state(sample, args.scale(sample).finite);
  double sums[2] = {};
#pragma unroll
  for (int way = 0; way < 2; ++way) {
    const W* distances = static_cast<const W*>(p.distance) + p.place(sample, way, 0);
#pragma unroll 4
    for (int i = part * kThreads + threadIdx.x; i < p.side[way].size; i += parts * kThreads) {
      sums[way] += distances[i];
    }
  }
#pragma unroll
  for (int way = 0; way < 2; ++way) {
    const double sum = warp_sum(sums[way]);
    if (lane == 0) of_warps[way][threadIdx.x / 32] = sum;
  }
  __syncthreads();
  if (threadIdx.x >= 32) return;
#pragma unroll
  for (int way = 0; way < 2; ++way) {
    sums[way] = warp_sum(lane < kThreads / 32 ? of_warps[way][lane] : 0);
  }

  if (parts > 1) {
    double* of_parts = args.sums + int64_t{sample} * kMaxParts * 2;
    int finished = 0;
    if (lane == 0) {
      of_parts[2 * part] = sums[0], of_parts[2 * part + 1] = sums[1];
      __threadfence();
      finished = atomicAdd(args.done + sample, 1) + 1;
    }
    if (ptx::uniform(finished) < parts) return;
    __threadfence();
#pragma unroll
    for (int way = 0; way < 2; ++way) {
      double sum = 0;
      for (int i = lane; i < parts; i += 32) sum += __ldcg(of_parts + 2 * i + way);
      sums[way] = warp_sum(sum);
    }
  }
  const W cost = p.chamfer<W>(sample, state, [&](int way) { return sums[way]; });
  if (lane == 0) static_cast<W*>(p.cost)[sample] = cost;
}

}  // namespace

template <class W>
void average_distances(const Context& context, const SearchArgs<W>& args) {
  const int size = std::max({args.p.side[0].size, args.p.side[1].size, 1});
  const AverageArgs<W> with_grid{args, Divisor(std::min(ceil_div(size, kBlockPoints), kMaxParts))};
  cuda::launch(context, "nearest.average", average_kernel<W>,
               {args.p.batch * with_grid.parts.value, kThreads}, with_grid);
}

template void average_distances(const Context&, const SearchArgs<float>&);
template void average_distances(const Context&, const SearchArgs<double>&);

}  // namespace matchops::nearest
