// The plan, from every level's u and v. A thread keeps a column's, and walks down a tile of rows.
#include "clouds/approx_emd/strategies.h"
#include "common/launch.cuh"

namespace matchops::approx_emd {
namespace {

constexpr int kMaxThreads = 256;

template <class W>
__global__ void __launch_bounds__(kMaxThreads) plan_kernel(const __grid_constant__ Work<W> work) {
  __shared__ struct alignas(16) {
    W u[kLevels];
    Point<W> at;
  } rows[kTile];
  const ForwardParams& p = work.p;
  const int across = ceil_div(p.y.size, int(blockDim.x)), down = ceil_div(p.x.size, kTile);
  ptx::await_previous_kernel();
  for (int64_t block = blockIdx.x; block < p.batch * down * across; block += gridDim.x) {
    int64_t index = block;
    const int j = int(peel(index, across)) * blockDim.x + threadIdx.x;
    const int first = int(peel(index, down)) * kTile;
    const SampleWork<W> sample{work, index};
    const int count = min(kTile, sample.length(0) - first);
    __syncthreads();
    if (const int i = threadIdx.x; i < count) {
      rows[i].at = sample.scaled_point(0, first + i);
      for (int level = 0; level < kLevels; ++level)
        rows[i].u[level] = sample.history(0, level)[first + i];
    }
    __syncthreads();
    if (j >= p.y.size) continue;
    const Point<W> at = sample.scaled_point(1, j);
    W v[kLevels];
    for (int level = 0; level < kLevels; ++level) v[level] = sample.history(1, level)[j];
    const int valid = j < sample.length(1) ? count : 0;
    const bool bad = sample.bad();
    W* to = static_cast<W*>(p.plan) + (index * p.x.size + first) * p.y.size + j;
    for (int i = 0; i < min(kTile, p.x.size - first); ++i, to += p.y.size) {
      *to = i >= valid ? 0 : bad ? NAN : plan_entry(at, v, rows[i].at, rows[i].u);
    }
  }
}

}  // namespace

template <class W>
void launch_plan(const Context& context, const Work<W>& work) {
  const ForwardParams& p = work.p;
  const int threads = std::min(round_up(p.y.size, 32), kMaxThreads);
  const int64_t blocks = p.batch * ceil_div(p.x.size, kTile) * ceil_div(p.y.size, threads);
  cuda::launch(context, "approx_emd.plan", plan_kernel<W>,
               cuda::grid_for(blocks * threads, threads), work);
}

template void launch_plan(const Context&, const Work<float>&);
template void launch_plan(const Context&, const Work<double>&);

}  // namespace matchops::approx_emd
