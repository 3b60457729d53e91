// Farthest points of a large cloud, on its spatial index.
//
// Every tile and every group of tiles keeps its nominee. A new point changes only those whose box
// is nearer than their nominee's clearance, which after the first few are two or three tiles.
//
//   groups   | 0 | 1 | 2 | ... | 31 | 32 | ...     Warp w owns the groups w, w + 32, and so on.
//   a round  each warp nominates -> warp 0 takes some nominees -> each warp updates its groups
//
// A warp tests its groups a lane each, then a group's tiles a lane each, and then updates a tile's
// points a lane each. It is limited by the latency of those three dependent loads.
#include "clouds/farthest/round.cuh"
#include "clouds/farthest/strategies.h"
#include "clouds/shared/index.h"
#include "common/launch.cuh"

namespace matchops::farthest {
namespace {

using clouds::kTile;
using clouds::Range;

constexpr int kWarps = 32;

template <class W>
struct IndexedArgs {
  ForwardParams p;
  clouds::Index<W> index;
  Bits<W>* clearances;   // [B, tiles * kTile]
  Nominee<W>* nominees;  // [B, tiles + groups], numbered as the nodes are
};

// The farther of two, with the other among its runners-up.
template <class W>
__device__ __forceinline__ Nominee<W> farther(const Nominee<W>& a, const Nominee<W>& b) {
  const bool first =
      a.clearance > b.clearance || (a.clearance == b.clearance && a.point.index < b.point.index);
  Nominee<W> winner = first ? a : b;
  winner.runner_up = max(max(a.runner_up, b.runner_up), min(a.clearance, b.clearance));
  return winner;
}

// Writes the farthest of all lanes' nominees.
template <class W>
__device__ __forceinline__ void elect(Nominee<W> mine, Nominee<W>& to) {
  const int lane = lowest_lane(mine.clearance == warp_max(mine.clearance), mine.point.index);
  const bool wins = lane == threadIdx.x % 32;
  mine.runner_up = warp_max(wins ? mine.runner_up : mine.clearance);
  if (wins) to = mine;
}

// What a warp does with its groups.
template <class W>
struct Groups {
  const ForwardParams& p;
  int sample;
  clouds::Tree<W> tree;
  int end;  // of the groups among the nodes
  Bits<W>* clearances;
  Nominee<W>* nominees;
  W factor;
  const Point<W>* taken;  // in the last round

  static __device__ __forceinline__ int lane() { return threadIdx.x % 32; }
  __device__ __forceinline__ int first() const { return tree.tiles + ptx::warp_index(); }

  __device__ __forceinline__ void start() const {
    for (int group = first(); group < end; group += kWarps) {
      const Range tiles = tree.children(group);
#pragma unroll 4
      for (int tile = tiles.begin; tile < tiles.end; ++tile) {
        const IndexedPoint<W> point = tree.points[tile * kTile + lane()];
        set_tile(tile, point, p.first_clearance<W>(sample, point.index));
      }
      elect_in_group(group, tiles);
    }
  }

  __device__ __forceinline__ void nominate(Nominee<W>& to) const {
    Nominee<W> mine = Nominee<W>::none();
    for (int group = first() + lane() * kWarps; group < end; group += 32 * kWarps) {
      mine = farther(mine, nominees[group]);
    }
    elect(mine, to);
  }

  // `steps` has a bit for each point taken. `own` is the place of this warp's, or -1.
  __device__ __forceinline__ void update(unsigned steps, int own) const {
#pragma unroll 1
    for (int row = first(); row < end; row += 32 * kWarps) {
      const int group = row + lane() * kWarps;
      const Range tiles = group < end ? tree.children(group) : Range{};
      const unsigned reaching = group < end ? steps_that_reach(group, steps, own) : 0;
#pragma unroll 1
      for (unsigned left = __ballot_sync(~0u, reaching); left; left &= left - 1) {
        const int from = __ffs(left) - 1;
        update_group(row + from * kWarps,
                     {__shfl_sync(~0u, tiles.begin, from), __shfl_sync(~0u, tiles.end, from)},
                     __shfl_sync(~0u, reaching, from), own);
      }
    }
  }

 private:
  // A node whose own nominee was taken must be updated even if no clearance falls.
  __device__ __forceinline__ unsigned steps_that_reach(int node, unsigned steps, int own) const {
    const clouds::Box<W> box = tree.nodes[node].box;
    const Bits<W> clearance = nominees[node].clearance;
    unsigned reaching = clearance != kTaken && nominees[node].place == own ? steps & -steps : 0;
#pragma unroll 2
    for (; steps; steps &= steps - 1) {
      const W square = square_between(taken[__ffs(steps) - 1], box, factor);
      if (bits_of(square) < clearance) reaching |= steps & -steps;
    }
    return reaching;
  }

  __device__ __forceinline__ void update_group(int group, Range tiles, unsigned steps,
                                               int own) const {
    constexpr int kTogether = 2;  // tiles, whose loads overlap
#pragma unroll 1
    for (int row = tiles.begin; row < tiles.end; row += 32) {
      const bool reached = row + lane() < tiles.end && steps_that_reach(row + lane(), steps, own);
#pragma unroll 1
      for (unsigned left = __ballot_sync(~0u, reached); left;) {
        int chosen[kTogether];
        IndexedPoint<W> points[kTogether];
        Bits<W> now[kTogether];
#pragma unroll
        for (int i = 0; i < kTogether; ++i) {
          chosen[i] = left ? row + __ffs(left) - 1 : chosen[0];
          left &= left - 1;
          const int place = chosen[i] * kTile + lane();
          points[i] = tree.points[place];
          now[i] = place == own ? kTaken : clearances[place];
        }
#pragma unroll 1
        for (unsigned rest = steps; rest; rest &= rest - 1) {
          const Point<W> point = taken[__ffs(rest) - 1];
#pragma unroll
          for (int i = 0; i < kTogether; ++i) {
            now[i] = min(now[i], bits_of(square_between(point, points[i].at, factor)));
          }
        }
#pragma unroll
        for (int i = 0; i < kTogether; ++i) set_tile(chosen[i], points[i], now[i]);
      }
    }
    elect_in_group(group, tiles);
  }

  __device__ __forceinline__ void set_tile(int tile, const IndexedPoint<W>& point,
                                           Bits<W> clearance) const {
    const int place = tile * kTile + lane();
    clearances[place] = clearance;
    elect<W>({{point.at * factor, point.index}, clearance, kTaken, place}, nominees[tile]);
  }

  __device__ __forceinline__ void elect_in_group(int group, Range tiles) const {
    __syncwarp();
    Nominee<W> mine = Nominee<W>::none();
    for (int tile = tiles.begin + lane(); tile < tiles.end; tile += 32) {
      mine = farther(mine, nominees[tile]);
    }
    elect(mine, nominees[group]);
    __syncwarp();
  }
};

template <class W>
__global__ void __launch_bounds__(32 * kWarps)
    indexed_kernel(const __grid_constant__ IndexedArgs<W> args) {
  __shared__ Nominee<W> of_warps[kWarps];
  __shared__ Point<W> taken[kWarps];
  __shared__ unsigned taken_from;  // a bit for each warp
  const ForwardParams& p = args.p;
  const int sample = blockIdx.x, lane = threadIdx.x % 32, warp = ptx::warp_index();
  ptx::await_previous_kernel();
  const Scale<W> scale = Scale<W>::of(args.index.reach[sample]);
  const int picks = p.picks(sample, scale.finite);
  fill_unused(p, sample, picks);
  if (picks == 0) return;

  const int tiles = args.index.tiles, nodes = tiles + 2 * args.index.buckets;
  const Groups<W> groups{p,
                         sample,
                         args.index.tree(sample),
                         nodes,
                         args.clearances + int64_t{sample} * tiles * kTile,
                         args.nominees + int64_t{sample} * nodes,
                         scale.factor,
                         taken};
  groups.start();
#pragma unroll 1
  for (int done = 0;;) {
    groups.nominate(of_warps[warp]);
    __syncthreads();
    const int nominated = of_warps[warp].place;
    if (warp == 0) {
      const Nominee<W> mine = of_warps[lane];
      int own_step = -1;
      take_nominees(mine, picks - done, [&](int step, const Point<W>& point, int from) {
        if (from == lane) own_step = step, taken[step] = point;
      });
      if (own_step >= 0) p.index[int64_t{sample} * p.count + done + own_step] = mine.point.index;
      const unsigned from = __ballot_sync(~0u, own_step >= 0);
      if (lane == 0) taken_from = from;
    }
    __syncthreads();
    const int steps = __popc(taken_from);
    if ((done += steps) == picks) return;
    groups.update(~0u >> (32 - steps), taken_from >> warp & 1 ? nominated : -1);
  }
}

template <class W>
void run(const Context& context, const ForwardParams& p) {
  IndexedArgs<W> args{p};
  Arena::allocate(context, [&](Arena& arena) {
    args.index.take(arena, p.batch, p.cloud);
    arena.take(args.clearances, p.batch * args.index.tiles * kTile);
    arena.take(args.nominees, p.batch * (args.index.tiles + 2 * args.index.buckets));
  });
  clouds::build<W>(context, {p.batch, 1, {args.index}});
  cuda::launch(context, "farthest.indexed", indexed_kernel<W>, {p.batch, 32 * kWarps, 0, true},
               args);
}

}  // namespace

void sample_with_index(const Context& context, const ForwardParams& p) {
  p.dispatch([&](auto type) { run<decltype(type)>(context, p); });
}

}  // namespace matchops::farthest
