// Makes the tiles, with a block for each cloud.
//
// Points are counted into the cells of a coarse Hilbert curve. Their order within a cell is left to
// chance, as no result depends on it.
#include "clouds/nearest/strategies.h"
#include "clouds/shared/block.cuh"
#include "clouds/shared/curve.h"
#include "common/launch.cuh"
#include "common/reduce.cuh"

namespace matchops::nearest {
namespace {

constexpr int kMaxThreads = 1024, kAxisBits = 5;

template <class W>
constexpr int kScratchBytes = kMaxThreads / 32 * sizeof(Box<W>);

template <class W>
struct TileSortArgs : Tiles<W> {
  int bits;  // of a key; there is at least one for each thread
};

// A thread's run of counters starts in a bank of its own.
MATCHOPS_INLINE int padded(int key) { return key + key / 32; }

__device__ __forceinline__ void counts_to_beginnings(int* counts, int each, int* shared_scratch) {
  const int first = threadIdx.x * each, lane = threadIdx.x % 32;
  int mine = 0;
  for (int i = 0; i < each; ++i) mine += counts[padded(first + i)];
  const int through = warp_prefix(mine);
  if (lane == 31) shared_scratch[threadIdx.x / 32] = through;
  __syncthreads();
  int begin = through - mine + warp_sum(lane < threadIdx.x / 32 ? shared_scratch[lane] : 0);
  for (int i = 0; i < each; ++i) {
    const int count = counts[padded(first + i)];
    counts[padded(first + i)] = begin;
    begin += count;
  }
}

template <class W>
__global__ void __launch_bounds__(kMaxThreads)
    sort_kernel(const __grid_constant__ TileSortArgs<W> args) {
  char* shared_scratch = ptx::shared_memory();
  int* counts = reinterpret_cast<int*>(shared_scratch + kScratchBytes<W>);
  const int sample = blockIdx.x / 2, side = blockIdx.x % 2;
  const Cloud& cloud = args.p.side[side];
  for (int i = threadIdx.x; i < padded(1 << args.bits); i += blockDim.x) counts[i] = 0;
  ptx::await_previous_kernel();

  Box<W> bounds;
  const bool usable = find_bounds(cloud, sample, bounds, reinterpret_cast<Box<W>*>(shared_scratch));
  if (threadIdx.x == 0) {
    args.progress[sample].usable[side] = usable;
    if (side == 0) args.progress[sample].done = 0;
  }
  if (!usable) return;

  const int length = cloud.length(sample);
  const int64_t first = args.first(sample, side);
  int* keys = args.keys + first * kTile;
  IndexedPoint<W>* entries = args.entries + first * kTile;
#pragma unroll 2
  for (int i = threadIdx.x; i < length; i += blockDim.x) {
    const uint32_t place = clouds::curve_place<kAxisBits>(cloud.point<W>(sample, i), bounds);
    atomicAdd(counts + (keys[i] = padded(place >> (3 * kAxisBits - args.bits))), 1);
  }
  __syncthreads();
  counts_to_beginnings(counts, (1 << args.bits) / blockDim.x,
                       reinterpret_cast<int*>(shared_scratch));
  __syncthreads();
#pragma unroll 4
  for (int i = threadIdx.x; i < length; i += blockDim.x) {
    const IndexedPoint<W> entry{cloud.point<W>(sample, i), i};
    entries[atomicAdd(counts + keys[i], 1)] = entry;
  }
  __syncthreads();
#pragma unroll 2
  for (int i = threadIdx.x; i < round_up(length, kTile); i += blockDim.x) {
    const Box<W> box = warp_bounds(i < length ? Box<W>::of(entries[i].at) : Box<W>::empty());
    if (i >= length) entries[i] = {{INFINITY, INFINITY, INFINITY}, INT_MAX};
    if (i % kTile == 0) args.boxes[first + i / kTile] = box;
  }
}

}  // namespace

template <class W>
void sort_into_tiles(const Context& context, const Tiles<W>& tiles) {
  const int most = ceil_log2(std::max({tiles.p.side[0].size, tiles.p.side[1].size, 32}));
  TileSortArgs<W> args{tiles, std::min(most + 1, 3 * kAxisBits)};
  const auto bytes = [&] { return kScratchBytes<W> + padded(1 << args.bits) * int{sizeof(int)}; };
  while (bytes() > cuda::device_info(context.device).shared_memory) --args.bits;
  cuda::launch(context, "nearest.sort", sort_kernel<W>,
               {2 * tiles.p.batch, std::min(1 << most, kMaxThreads), bytes()}, args);
}

template void sort_into_tiles(const Context&, const Tiles<float>&);
template void sort_into_tiles(const Context&, const Tiles<double>&);

}  // namespace matchops::nearest
