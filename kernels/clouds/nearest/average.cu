// The Chamfer distance of large clouds. Blocks sum fixed parts of a sample, and the last to finish
// adds their sums in order.
#include "clouds/nearest/average.cuh"
#include "common/launch.cuh"

namespace matchops::nearest {
namespace {

constexpr int kThreads = 512;

template <class W>
struct AverageArgs : SearchArgs<W> {
  Divisor parts;  // of a sample
};

template <class W>
__global__ void __launch_bounds__(kThreads)
    average_kernel(const __grid_constant__ AverageArgs<W> args) {
  int sample = blockIdx.x;
  const int part = args.parts.peel(sample), parts = args.parts.value, lane = threadIdx.x % 32;
  ptx::await_previous_kernel();
  double sums[2];
  sum_distances<kThreads, W>(sums, args.p, sample, part, parts);
  if (threadIdx.x >= 32) return;

  double* of_parts = args.sums + int64_t{sample} * kMaxParts * 2;
  if (lane == 0) of_parts[2 * part] = sums[0], of_parts[2 * part + 1] = sums[1];
  if (!ptx::uniform(lane == 0 && finishes_last(args, sample, parts))) return;
  __syncwarp();
#pragma unroll
  for (int way = 0; way < 2; ++way) {
    double sum = 0;
    for (int i = lane; i < parts; i += 32) sum += __ldcg(of_parts + 2 * i + way);
    sums[way] = warp_sum(sum);
  }
  if (lane == 0) write_cost(args, sample, sums);
}

}  // namespace

template <class W>
void average_distances(const Context& context, const SearchArgs<W>& args) {
  const int parts = std::min(ceil_div(args.p.larger_size(), kAveragedTogether), kMaxParts);
  const AverageArgs<W> with_grid{args, Divisor(parts)};
  cuda::launch(context, "nearest.average", average_kernel<W>,
               {args.p.batch * with_grid.parts.value, kThreads}, with_grid);
}

template void average_distances(const Context&, const SearchArgs<float>&);
template void average_distances(const Context&, const SearchArgs<double>&);

}  // namespace matchops::nearest
