// Farthest points of a large cloud, on its spatial index.
//
// Every tile and every group of tiles keeps its nominee. A new point changes only those whose box
// is nearer than their nominee's clearance, which after the first few are two or three tiles.
//
//   groups   | 0 | 1 | 2 | ... | 31 | 32 | ...     Warp w owns the groups w, w + 32, and so on.
//
// A round has four phases between barriers, and is limited by their latency:
//   nominate  a warp whose nominee is outdated elects in its groups that changed, then among them
//   take      see round.cuh
//   find      a warp tests its groups, then the tiles of those that are reached, and queues them
//   update    all warps share the queue, with a lane for each point of a tile
#include "clouds/farthest/round.cuh"
#include "clouds/farthest/strategies.h"
#include "clouds/shared/index.h"
#include "common/launch.cuh"

namespace matchops::farthest {
namespace {

using clouds::kTile;
using clouds::Range;

constexpr int kWarps = 32;
// The `place` of a tile that is queued, and of a group that must elect again. Their clearances are
// then upper bounds.
constexpr int kStale = -2;

// A block's own arrays. Each is in shared memory if it fits, and otherwise in scratch memory.
template <class T>
struct BlockArray {
  T* scratch;  // [B, count], or null
  int count, offset;

  // `used` is the shared memory that is taken so far.
  void place(Arena& arena, int64_t batch, int wanted, int& used, int limit) {
    count = wanted, offset = used, scratch = nullptr;
    if (int64_t{wanted} * sizeof(T) + used > limit) return arena.take(scratch, batch * wanted);
    used += wanted * sizeof(T);
  }

  __device__ __forceinline__ T* of(int64_t sample, char* shared_memory) const {
    return scratch ? scratch + sample * count : reinterpret_cast<T*>(shared_memory + offset);
  }
};

template <class W>
struct Shared {
  Round<W> round;
  int queued;
};

template <class W>
struct IndexedArgs {
  ForwardParams p;
  clouds::Index<W> index;
  Bits<W>* clearances;  // [B, tiles * kTile]
  BlockArray<Nominee<W>> of_groups, of_tiles;
  BlockArray<int> queue;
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

template <class W>
class Sampler {
 public:
  __device__ __forceinline__ Sampler(const IndexedArgs<W>& args, char* shared_memory, W factor)
      : p_(args.p),
        tree_(args.index.tree(blockIdx.x)),
        shared_(*reinterpret_cast<Shared<W>*>(shared_memory)),
        clearances_(args.clearances + int64_t{blockIdx.x} * args.index.tiles * kTile),
        of_groups_(args.of_groups.of(blockIdx.x, shared_memory)),
        of_tiles_(args.of_tiles.of(blockIdx.x, shared_memory)),
        queue_(args.queue.of(blockIdx.x, shared_memory)),
        groups_(args.of_groups.count),
        warp_(ptx::warp_index()),
        factor_(factor) {}

  __device__ __forceinline__ void run(int picks) const {
    start();
    bool outdated = true;
#pragma unroll 1
    for (int done = 0;;) {
      __syncthreads();
      if (threadIdx.x == 0) shared_.queued = 0;
      if (outdated) nominate();
      int64_t* index = p_.index + int64_t{blockIdx.x} * p_.count + done;
      const auto outcome = shared_.round.take(warp_, picks - done, index);
      if ((done += outcome.steps) == picks) return;
      outdated = outcome.outdated;
      find(outcome.steps, outcome.took_own ? shared_.round.nominees[warp_].place : -1);
      __syncthreads();
      update(outcome.steps);
    }
  }

 private:
  static __device__ __forceinline__ int lane() { return threadIdx.x % 32; }

  __device__ __forceinline__ Range tiles_of(int group) const {
    return tree_.children(tree_.tiles + group);
  }

  __device__ __forceinline__ void start() const {
    for (int group = warp_; group < groups_; group += kWarps) {
      const Range tiles = tiles_of(group);
#pragma unroll 4
      for (int tile = tiles.begin; tile < tiles.end; ++tile) {
        const IndexedPoint<W> point = tree_.points[tile * kTile + lane()];
        set_tile(tile, point, p_.first_clearance<W>(blockIdx.x, point.index));
      }
      if (lane() == 0) of_groups_[group].place = kStale;
    }
  }

  __device__ __forceinline__ void set_tile(int tile, const IndexedPoint<W>& point,
                                           Bits<W> clearance) const {
    const int place = tile * kTile + lane();
    clearances_[place] = clearance;
    elect<W>({{point.at * factor_, point.index}, clearance, kTaken, place}, of_tiles_[tile]);
  }

  __device__ __forceinline__ void nominate() const {
    Nominee<W> mine = Nominee<W>::none();
#pragma unroll 1
    for (int row = warp_; row < groups_; row += 32 * kWarps) {
      const int group = row + lane() * kWarps;
      const bool stale = group < groups_ && of_groups_[group].place == kStale;
      __syncwarp();
#pragma unroll 1
      for (unsigned left = __ballot_sync(~0u, stale); left; left &= left - 1) {
        const int chosen = row + (__ffs(left) - 1) * kWarps;
        const Range tiles = tiles_of(chosen);
        Nominee<W> best = Nominee<W>::none();
#pragma unroll 1
        for (int tile = tiles.begin + lane(); tile < tiles.end; tile += 32) {
          best = farther(best, of_tiles_[tile]);
        }
        elect(best, of_groups_[chosen]);
      }
      __syncwarp();
      if (group < groups_) mine = farther(mine, of_groups_[group]);
    }
    if (mine.clearance == kTaken) mine = Nominee<W>::none();
    elect(mine, shared_.round.nominees[warp_]);
  }

  // Whether a point that was taken may lower a clearance in a node.
  __device__ __forceinline__ bool reaches(int step, int node, Bits<W> clearance) const {
    const Point<W> taken = shared_.round.taken[step].at;
    return bits_of(square_between(taken, tree_.nodes[node].box, factor_)) < clearance;
  }

  // A lane has a pair of one of the warp's groups and a step. `own` is the place of its nominee if
  // that was taken, whose tile changes even if no other clearance falls.
  __device__ __forceinline__ void find(int steps, int own) const {
    if (own >= 0 && lane() == 0) clearances_[own] = kTaken;
    const int bits = __ffs(max(groups_ / kWarps, 1)) - 1,
              pairs = warp_ < groups_ ? steps << bits : 0;
    const auto group_of = [&](int pair) { return warp_ + (pair & ((1 << bits) - 1)) * kWarps; };
#pragma unroll 1
    for (int first = 0; first < pairs; first += 32) {
      const int pair = min(first + lane(), pairs - 1), group = group_of(pair);
      const Range own_tiles = tiles_of(group);
      const bool has_own =
          pair >> bits == 0 && inside(own - own_tiles.begin * kTile, own_tiles.size() * kTile);
      const bool reached =
          reaches(pair >> bits, tree_.tiles + group, of_groups_[group].clearance) | has_own;
#pragma unroll 1
      for (unsigned left = __ballot_sync(~0u, reached && first + lane() < pairs); left;
           left &= left - 1) {
        const int from = __ffs(left) - 1, end = __shfl_sync(~0u, own_tiles.end, from);
        if (lane() == 0) of_groups_[group_of(first + from)].place = kStale;
#pragma unroll 1
        for (int tile = __shfl_sync(~0u, own_tiles.begin, from) + lane(); tile < end; tile += 32) {
          int& place = of_tiles_[tile].place;
          const bool changes =
              reaches((first + from) >> bits, tile, of_tiles_[tile].clearance) | (place == own);
          if (changes && place != kStale)
            queue_[atomicAdd(&shared_.queued, 1)] = tile, place = kStale;
        }
      }
    }
  }

  // The next tile is loaded while one is updated.
  __device__ __forceinline__ void update(int steps) const {
    struct Loaded {
      int tile;
      IndexedPoint<W> point;
      Bits<W> clearance;
    };
    const auto load = [&](int i) {
      const int tile = queue_[i];
      return Loaded{tile, tree_.points[tile * kTile + lane()], clearances_[tile * kTile + lane()]};
    };
    const int queued = shared_.queued;
    if (warp_ >= queued) return;
    Loaded next = load(warp_);
#pragma unroll 1
    for (int i = warp_; i < queued; i += kWarps) {
      auto [tile, point, clearance] = next;
      if (i + kWarps < queued) next = load(i + kWarps);
#pragma unroll 2
      for (int step = 0; step < steps; ++step) {
        const W square = square_between(shared_.round.taken[step].at, point.at, factor_);
        clearance = min(clearance, bits_of(square));
      }
      set_tile(tile, point, clearance);
    }
  }

  const ForwardParams& p_;
  clouds::Tree<W> tree_;
  Shared<W>& shared_;
  Bits<W>* clearances_;
  Nominee<W>*of_groups_, *of_tiles_;
  int* queue_;
  int groups_, warp_;
  W factor_;
};

template <class W>
__global__ void __launch_bounds__(32 * kWarps)
    indexed_kernel(const __grid_constant__ IndexedArgs<W> args) {
  ptx::await_previous_kernel();
  const Scale<W> scale = Scale<W>::of(args.index.reach[blockIdx.x]);
  const int picks = args.p.picks(blockIdx.x, scale.finite);
  fill_unused(args.p, blockIdx.x, picks);
  if (picks > 0) Sampler<W>(args, ptx::shared_memory(), scale.factor).run(picks);
}

template <class W>
void run(const Context& context, const ForwardParams& p) {
  const int limit = cuda::device_info(context.device).shared_memory;
  IndexedArgs<W> args{p};
  int used;
  Arena::allocate(context, [&](Arena& arena) {
    args.index.take(arena, p.batch, p.cloud);
    arena.take(args.clearances, p.batch * args.index.tiles * kTile);
    used = sizeof(Shared<W>);
    args.of_groups.place(arena, p.batch, 2 * args.index.buckets, used, limit);
    args.of_tiles.place(arena, p.batch, args.index.tiles, used, limit);
    args.queue.place(arena, p.batch, args.index.tiles, used, limit);
  });
  clouds::build<W>(context, {p.batch, 1, {args.index}});
  cuda::launch(context, "farthest.indexed", indexed_kernel<W>, {p.batch, 32 * kWarps, used, true},
               args);
}

}  // namespace

void sample_with_index(const Context& context, const ForwardParams& p) {
  p.dispatch([&](auto type) { run<decltype(type)>(context, p); });
}

}  // namespace matchops::farthest
