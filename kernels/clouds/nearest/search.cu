// Nearest points on the GPU. A warp has a tile, starts with the other cloud's closest one, and then
// visits only those whose boxes are as near to one of its points as what that has found.
//
// Distances come from differences of coordinates, so it does not matter where the clouds lie.
//
//   this cloud    | tile | tile | tile | ...      A warp has a tile, and a lane one of its points.
//   other cloud   ... | 3 | 1 | 0 | 2 | 4 | ...   It tests the boxes in this order, 32 at a time,
//                               ^ the closest     and visits the tiles that pass.
#include "clouds/nearest/strategies.h"
#include "clouds/shared/block.cuh"
#include "common/launch.cuh"
#include "common/reduce.cuh"

namespace matchops::nearest {
namespace {

constexpr int kWarps = 4, kRun = 8;

template <class W>
struct SearchArgs : Tiles<W> {
  Divisor blocks;  // of a sample
};

// Ties go to the lowest index.
template <class W>
struct Found {
  W square = INFINITY;
  int index = INT_MAX;

  __device__ __forceinline__ void consider(W other_square, int other) {
    if (other_square < square || (other_square == square && other < index))
      square = other_square, index = other;
  }
};

// The warp's maximum of numbers that are not negative, whose bits order as integers do.
template <class W>
__device__ __forceinline__ W warp_max(W value) {
  using Bits = std::conditional_t<sizeof(W) == 4, int, int64_t>;
  return bit_cast<W>(-warp_min(-bit_cast<Bits>(value)));
}

template <class W>
__device__ __forceinline__ Found<W> search(const Point<W>& mine, const Box<W>& around,
                                           const IndexedPoint<W>* entries, const Box<W>* boxes,
                                           int tiles, IndexedPoint<W>* stage) {
  // A gap and a distance may be rounded differently.
  constexpr W kGapMargin = 1 - 0x1p-20;
  const int lane = threadIdx.x % 32;
  Found<W> found;
  // Most visits find nothing, so the indices are a second step.
  const auto visit = [&](const IndexedPoint<W>& loaded) {
    __syncwarp();
    stage[lane] = loaded;
    __syncwarp();
#pragma unroll
    for (int first = 0; first < kTile; first += kRun) {
      W squares[kRun], least[2] = {INFINITY, INFINITY};
      int indices[kRun], index[2] = {INT_MAX, INT_MAX};
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const IndexedPoint<W> other = stage[first + i];
        const Point<W> apart = mine - other.at;
        squares[i] = apart.dot(apart), indices[i] = other.index;
        least[i % 2] = fmin(least[i % 2], squares[i]);
      }
      const W square = fmin(least[0], least[1]);
      if (!__any_sync(~0u, square <= found.square)) continue;
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (squares[i] == square) index[i % 2] = min(index[i % 2], indices[i]);
      }
      found.consider(square, min(index[0], index[1]));
    }
  };

  const auto middle = [](const Box<W>& box) { return box.low - (box.low - box.high) * W(0.5); };
  Found<W> closest;
  for (int tile = lane; tile < tiles; tile += 32) {
    const Point<W> apart = middle(around) - middle(boxes[tile]);
    closest.consider(apart.dot(apart), tile);
  }
  const int start = warp_min(closest.square == warp_min(closest.square) ? closest.index : INT_MAX);

  // The start's neighbours along the curve come first, as they are likely to be close too.
  W farthest = INFINITY;
#pragma unroll 1
  for (int step = 0; step < tiles; step += 32) {
    const int k = step + lane, ahead = k % 2 ? tiles - (k + 1) / 2 : k / 2;
    const int tile = k >= tiles ? 0 : start + ahead - (start + ahead >= tiles) * tiles;
    const Box<W> box = boxes[tile];
    const W gap = k < tiles ? kGapMargin * box.gap(around) : NAN;
    unsigned left = __ballot_sync(~0u, gap <= farthest);
    // The next tile that a point may need is loaded while the one before it is visited.
    const auto fetch = [&](IndexedPoint<W>& to) {
#pragma unroll 1
      while (left) {
        const int owner = __ffs(left) - 1;
        const auto its = [&](auto number) { return __shfl_sync(~0u, number, owner); };
        const Box<W> other{{its(box.low.x), its(box.low.y), its(box.low.z)},
                           {its(box.high.x), its(box.high.y), its(box.high.z)}};
        left &= left - 1;
        if (!__any_sync(~0u, kGapMargin * other.gap(Box<W>::of(mine)) <= found.square)) continue;
        to = entries[its(tile) * kTile + lane];
        return true;
      }
      return false;
    };
    IndexedPoint<W> next;
#pragma unroll 1
    for (bool more = fetch(next); more;) {
      const IndexedPoint<W> loaded = next;
      more = fetch(next);
      visit(loaded);
      farthest = warp_max(found.square);
      left &= __ballot_sync(~0u, gap <= farthest);
    }
  }
  return found;
}

template <class W>
__global__ void __launch_bounds__(32 * kWarps)
    search_kernel(const __grid_constant__ SearchArgs<W> args) {
  __shared__ IndexedPoint<W> stage[kWarps][kTile];
  __shared__ double shared_scratch[kWarps];
  const ForwardParams& p = args.p;
  const int lane = threadIdx.x % 32, warp = ptx::warp_index();
  int sample = blockIdx.x;
  const int index = args.blocks.peel(sample) * kWarps + warp;
  const int way = index >= args.count[0], tile = index - way * args.count[0];
  ptx::await_previous_kernel();
  SampleStatus& progress = args.progress[sample];
  const State state = p.state(sample, progress.usable[0] && progress.usable[1]);
  const int length = state == State::valid ? p.side[way].length(sample) : 0;
  const int place = tile * kTile + lane;
  if (way < p.ways && place >= length && place < p.side[way].size)
    p.write_none<W>(sample, way, place, state);
  if (way < p.ways && tile * kTile < length) {
    const int64_t ours = args.first(sample, way), theirs = args.first(sample, !way);
    const IndexedPoint<W> mine = args.entries[ours * kTile + min(place, length - 1)];
    const Found<W> found =
        search(mine.at, args.boxes[ours + tile], args.entries + theirs * kTile, args.boxes + theirs,
               ceil_div(p.side[!way].length(sample), kTile), stage[warp]);
    if (place < length) p.write(sample, way, mine.index, found.square, found.index);
  }
  if (!p.cost) return;

  // A sample's last block sums its distances in the order of the points.
  __threadfence();
  __syncthreads();
  if (!__syncthreads_or(threadIdx.x == 0 && atomicAdd(&progress.done, 1) == args.blocks.value - 1))
    return;
  __threadfence();
  const W cost = p.chamfer<W>(sample, state, [&](int summed) {
    const W* distances = static_cast<W*>(p.distance) + p.place(sample, summed, 0);
    double sum = 0;
#pragma unroll 16
    for (int i = threadIdx.x; i < p.side[summed].size; i += 32 * kWarps)
      sum += __ldcg(distances + i);
    return block_sum(sum, shared_scratch);
  });
  if (threadIdx.x == 0) static_cast<W*>(p.cost)[sample] = cost;
}

}  // namespace

template <class W>
void search_tiles(const Context& context, const Tiles<W>& tiles) {
  const int searching = tiles.count[0] + (tiles.p.ways - 1) * tiles.count[1];
  const SearchArgs<W> args{tiles, Divisor(std::max(1, ceil_div(searching, kWarps)))};
  cuda::launch(context, "nearest.search", search_kernel<W>,
               {tiles.p.batch * args.blocks.value, 32 * kWarps}, args);
}

template void search_tiles(const Context&, const Tiles<float>&);
template void search_tiles(const Context&, const Tiles<double>&);

}  // namespace matchops::nearest
