// Windows that hold a whole image, for scattered points.
//
// Far points are bound by the bandwidth of L2, and take over twice as long as near ones. An image
// of up to 200 KB fits the shared memory of a multiprocessor, and then no point is far. That allows
// for 56x56 cells with 64 bytes of their channels at a time, or 78x78 with 32.
//
// The image leaves room for the points of few warps, and nothing overlaps its copy. So with small
// offsets this is a tenth to a half slower than ordinary windows. The host cannot know the offsets,
// and launches both kernels. This one comes first, and decides which of them does the work.
//
// Why one decision for the whole batch: a batch that is split between the kernels takes up to a
// third longer than with either, as a few images leave most multiprocessors idle.
#pragma once

#include "sampling/deform2d/window.cuh"

namespace matchops::deform2d {

// Whether the displacements of neighbouring points mostly differ by over `distance` pixels. What
// they have in common does not count, as a window follows it. All blocks try the same pairs of
// points, and so agree.
template <class T>
__device__ __forceinline__ bool is_scattered(const Problem& p, float distance) {
  constexpr int kPairs = 64;
  // Multiples of the golden ratio spread the pairs evenly over any batch.
  const int64_t query = __umul64hi(threadIdx.x * 0x9e3779b97f4a7c15, p.batch * p.queries - 1);
  const int group = threadIdx.x % p.groups, k = threadIdx.x / p.groups;
  float apart = 0;
  dispatch_same_or_wide<T>(p.in.offset_dtype, [&](auto type) {
    using P = decltype(type);
    if (threadIdx.x >= kPairs) return;
    const P* a = p.in.offsets<P>(query, group) + 2 * (k % p.points);
    const P* b = p.in.offsets<P>(query + 1, group) + 2 * ((k + p.points / 2) % p.points);
    apart = fmaxf(fabsf(widen(a[0]) - widen(b[0])), fabsf(widen(a[1]) - widen(b[1])));
  });
  return 2 * __syncthreads_count(apart * fabsf(p.float_scale) > distance) > kPairs;
}

// If the points are scattered, the grid's blocks share out the tiles, and a block's warps take a
// tile's pixels in turns of 32. Calls body(tile) for each turn, with its points loaded.
template <class T, int kCellBytes, class Params, class Body>
__device__ __forceinline__ void for_each_turn_if_scattered(const WindowedArgs<Params>& args,
                                                           Body&& body) {
  static_assert(Tile<T, kCellBytes>::kLanes == 1);
  const Tiling& t = args.tiling;
  const bool scattered = is_scattered<T>(args.p, t.scattered_from);
  if (blockIdx.x == 0 && threadIdx.x == 0) *args.scattered = scattered;
  if (!scattered) return;
  char* zeros = ptx::shared_memory() + t.window_bytes;
  if (threadIdx.x < kZeroBytes) zeros[threadIdx.x] = 0;
#pragma unroll 1
  for (int number = blockIdx.x; number < t.tiles; number += gridDim.x) {
    Tile<T, kCellBytes> tile(args.p, t, number);
    tile.top = tile.left = 0;
    start_window(tile);
    ptx::wait_copies<0>(0);
    __syncthreads();
#pragma unroll 1
    for (int first = 32 * ptx::warp_index(); first < t.rows * t.runs.value * kRun;
         first += blockDim.x) {
      tile.take_pixel(first + tile.lane);
      tile.load_points();
      __syncwarp();
      body(tile);
      __syncwarp();
    }
    __syncthreads();
  }
}

}  // namespace matchops::deform2d
