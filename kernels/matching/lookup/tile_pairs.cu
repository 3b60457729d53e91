// Sets the bits of tile_pairs.h. A block collects the row of one tile of pixels in shared memory,
// and then sets that tile's bit in the row of each tile of cells that it found.
#include "common/launch.cuh"
#include "matching/lookup/tile_pairs.h"

namespace matchops::lookup {
namespace {

constexpr int kThreads = 256;

struct MarkArgs {
  SumParams p;
  TilePairs pairs;
};

__global__ void __launch_bounds__(kThreads) mark_kernel(const __grid_constant__ MarkArgs args) {
  const SumParams& p = args.p;
  const TilePairs& pairs = args.pairs;
  uint32_t* const found = reinterpret_cast<uint32_t*>(ptx::shared_memory());
  const int sample = blockIdx.x / pairs.pixel_tiles, number = blockIdx.x % pairs.pixel_tiles;
  const int tile = pairs.cell_tiles + number, words = pairs.words(tile);
  const Corner corner = pairs.corner(p, tile);
  const int y = corner.y + threadIdx.x % kPairTile / kPairSide;
  const int x = corner.x + threadIdx.x % kPairSide;
  for (int word = threadIdx.x; word < words; word += kThreads) found[word] = 0;
  __syncthreads();
  ptx::await_previous_kernel();

  const int count = y < p.height && x < p.width ? p.lookups.count : 0;
#pragma unroll 1
  for (int k = threadIdx.x / kPairTile; k < count; k += kThreads / kPairTile) {
    float coords[1][2];
    p.read_coords(coords, k, 0, sample, y, x);
#pragma unroll 1
    for (int l = 0; l < p.levels; ++l) {
      const Position<float> at = p.window_around(coords[0], l);
      if (!p.touches(at, l)) continue;
      const Box box = Box::around(at.y.cell, at.x.cell, at.y.cell, at.x.cell, p.side(), p.level[l]);
      for (int row = box.top / kPairSide; row * kPairSide < box.bottom; ++row) {
        for (int column = box.left / kPairSide; column * kPairSide < box.right; ++column) {
          const int other = pairs.first_tile[l] + row * pairs.tiles_in(p.level[l].width) + column;
          atomicOr(found + other / 32, 1u << other % 32);
        }
      }
    }
  }
  __syncthreads();

  for (int word = threadIdx.x; word < words; word += kThreads) {
    pairs.row(sample, tile)[word] = found[word];
    for (uint32_t left = found[word]; left; left &= left - 1) {
      atomicOr(pairs.row(sample, 32 * word + __ffs(left) - 1) + number / 32, 1u << number % 32);
    }
  }
}

}  // namespace

void mark_pairs(const Context& context, const SumParams& p, const TilePairs& pairs) {
  const int bytes = pairs.words(pairs.cell_tiles) * int{sizeof(uint32_t)};
  cuda::launch(context, "lookup.mark_pairs", mark_kernel,
               {p.batch * pairs.pixel_tiles, kThreads, bytes}, MarkArgs{p, pairs});
}

}  // namespace matchops::lookup
