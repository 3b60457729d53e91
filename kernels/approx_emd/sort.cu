// Sets up the Work, with a block for each cloud. Even a large one takes little beside its sweeps.
#include "approx_emd/cuda.cuh"
#include "common/clouds/curve.h"

namespace matchops::approx_emd {
namespace {

constexpr int kMaxThreads = 1024;

template <class W>
constexpr int kBoxBytes = kMaxThreads / 32 * sizeof(Box<W>);

// Keys that do not fit shared memory borrow that of the sorted points.
template <class W, bool kShared>
__global__ void __launch_bounds__(kMaxThreads) sort_kernel(const __grid_constant__ Work<W> work) {
  char* memory = ptx::shared_memory();
  const Sample<W> sample{work, blockIdx.x / 2};
  const int side = blockIdx.x % 2;
  const Cloud& cloud = work.cloud(side);
  ptx::await_previous_kernel();

  const int length = sample.length(side);
  for (int i = threadIdx.x; i < cloud.size; i += blockDim.x) sample.clear(side, i);
  Box<W> bounds;
  const bool unusable = !survey(cloud, sample.index, bounds, reinterpret_cast<Box<W>*>(memory));
  if (threadIdx.x == 0) {
    sample.begin(side, unusable);
    if (side == 0) sample.progress().done = 0;
    if (blockIdx.x == 0) *work.next_item = 0;
  }
  if (unusable) return;

  auto* keys = kShared ? reinterpret_cast<uint64_t*>(memory + kBoxBytes<W>)
                       : reinterpret_cast<uint64_t*>(sample.points(side));
  for (int i = threadIdx.x; i < length; i += blockDim.x) {
    keys[i] = curve_key(cloud.point<W>(sample.index, i), bounds, i);
  }
  clouds::block_sort(keys, length);
  for (int i = threadIdx.x; i < length; i += blockDim.x) sample.indices(side)[i] = int(keys[i]);
  __syncthreads();
  for (int i = threadIdx.x; i < round_up(length, kTile); i += blockDim.x) {
    const Box<W> box =
        warp_bounds(i < length ? Box<W>::of(sample.place(side, i)) : Box<W>::empty());
    if (i % kTile == 0) sample.boxes(side)[i / kTile] = box;
  }
}

}  // namespace

template <class W>
void launch_sort(const Context& context, const Work<W>& work) {
  const int64_t size = std::max(work.problem.x.size, work.problem.y.size);
  const int64_t bytes = kBoxBytes<W> + size * sizeof(uint64_t), blocks = 2 * work.problem.batch;
  const int threads = int(std::clamp<int64_t>(round_up(ceil_div(size, 2), 32), 32, kMaxThreads));
  if (bytes <= cuda::device_info(context.device).shared_memory) {
    cuda::launch(context, "approx_emd.sort.shared", sort_kernel<W, true>,
                 {blocks, threads, int(bytes)}, work);
  } else {
    cuda::launch(context, "approx_emd.sort.global", sort_kernel<W, false>,
                 {blocks, threads, kBoxBytes<W>}, work);
  }
}

template void launch_sort(const Context&, const Work<float>&);
template void launch_sort(const Context&, const Work<double>&);

}  // namespace matchops::approx_emd
