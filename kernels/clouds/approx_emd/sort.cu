// Sets up the Work, with a block for each cloud. Even a large one takes little beside its sweeps.
#include "clouds/approx_emd/strategies.h"
#include "clouds/shared/block.cuh"
#include "clouds/shared/curve.h"
#include "common/launch.cuh"
#include "common/reduce.cuh"

namespace matchops::approx_emd {
namespace {

constexpr int kMaxThreads = 1024;

// The start of shared memory: each warp's part of two reductions, and the sample's scale.
template <class W>
struct Partials {
  Moments moments[kMaxThreads / 32];
  Box<W> boxes[kMaxThreads / 32];
  W scale;
};

__device__ __forceinline__ Moments sum_over_warp(const Moments& mine) {
  return {warp_sum(mine.x), warp_sum(mine.y), warp_sum(mine.z), warp_sum(mine.squares)};
}

// Keys that do not fit shared memory borrow that of the sorted points.
template <class W, bool kShared>
__global__ void __launch_bounds__(kMaxThreads) sort_kernel(const __grid_constant__ Work<W> work) {
  char* memory = ptx::shared_memory();
  auto& partials = *reinterpret_cast<Partials<W>*>(memory);
  const SampleWork<W> sample{work, blockIdx.x / 2};
  const int side = blockIdx.x % 2;
  const Cloud& cloud = work.cloud(side);
  ptx::await_previous_kernel();

  const int length = sample.length(side);
  for (int i = threadIdx.x; i < cloud.size; i += blockDim.x) sample.clear(side, i);
  // Both blocks of a sample take these sums in the same order, and so agree on its scale.
  if (sample.may_scale()) {
    const Moments of_warp =
        sum_over_warp(Moments::of<W>(work.p, sample.index, threadIdx.x, blockDim.x));
    if (threadIdx.x % 32 == 0) partials.moments[threadIdx.x / 32] = of_warp;
  }
  Box<W> bounds;
  const bool unusable = !find_bounds(cloud, sample.index, bounds, partials.boxes);
  if (threadIdx.x < 32) {
    W scale = 1;
    if (sample.may_scale()) {
      const Moments mine =
          threadIdx.x < blockDim.x / 32 ? partials.moments[threadIdx.x] : Moments{};
      scale = sum_over_warp(mine).scale<W>(length + sample.length(!side));
    }
    if (threadIdx.x == 0) {
      partials.scale = scale;  // which the other warps read after the sort's barriers
      sample.begin(side, unusable, scale);
      if (side == 0) sample.progress().done = 0;
      if (blockIdx.x == 0) *work.next_item = 0;
    }
  }
  if (unusable) return;

  auto* keys = kShared ? reinterpret_cast<uint64_t*>(&partials + 1)
                       : reinterpret_cast<uint64_t*>(sample.points(side));
  for (int i = threadIdx.x; i < length; i += blockDim.x) {
    keys[i] = curve_key(cloud.point<W>(sample.index, i), bounds, i);
  }
  clouds::block_sort(keys, length);
  for (int i = threadIdx.x; i < length; i += blockDim.x) sample.indices(side)[i] = int(keys[i]);
  __syncthreads();
  for (int i = threadIdx.x; i < round_up(length, kTile); i += blockDim.x) {
    const Box<W> box = warp_bounds(i < length ? Box<W>::of(sample.place(side, i, partials.scale))
                                              : Box<W>::empty());
    if (i % kTile == 0) sample.boxes(side)[i / kTile] = box;
  }
}

}  // namespace

template <class W>
void launch_sort(const Context& context, const Work<W>& work) {
  const int64_t size = std::max(work.p.x.size, work.p.y.size);
  const int64_t bytes = sizeof(Partials<W>) + size * sizeof(uint64_t), blocks = 2 * work.p.batch;
  const int threads = int(std::clamp<int64_t>(round_up(ceil_div(size, 2), 32), 32, kMaxThreads));
  if (bytes <= cuda::device_info(context.device).shared_memory) {
    cuda::launch(context, "approx_emd.sort.shared", sort_kernel<W, true>,
                 {blocks, threads, int(bytes)}, work);
  } else {
    cuda::launch(context, "approx_emd.sort.global", sort_kernel<W, false>,
                 {blocks, threads, sizeof(Partials<W>)}, work);
  }
}

template void launch_sort(const Context&, const Work<float>&);
template void launch_sort(const Context&, const Work<double>&);

}  // namespace matchops::approx_emd
