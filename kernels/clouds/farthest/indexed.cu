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
    used += round_up(wanted * sizeof(T), 16);
  }

  // Code that knows an array to be in shared memory has shorter addresses and faster loads.
  template <bool kShared>
  __device__ __forceinline__ T* of(int64_t sample, char* shared_memory) const {
    return !kShared && scratch ? scratch + sample * count
                               : reinterpret_cast<T*>(shared_memory + offset);
  }
};

template <class W>
struct Shared {
  Round<W> round;
  int queued;
};

// A warp's groups lie together, and each holds all that a round reads of it.
template <class W>
struct Group {
  Nominee<W> nominee;
  clouds::Box<W> box;
  Range tiles;
  int padding[4];  // spreads the groups over the banks of shared memory
};

template <class W>
struct IndexedArgs {
  ForwardParams p;
  clouds::Index<W> index;
  Bits<W>* clearances;  // [B, tiles * kTile]
  int group_bits;       // log2 of a warp's groups
  BlockArray<Group<W>> groups;
  BlockArray<Nominee<W>> of_tiles;
  BlockArray<int> queue;
  BlockArray<clouds::Box<W>> boxes;  // of the tiles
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

template <class W, bool kShared>
class Sampler {
 public:
  __device__ __forceinline__ Sampler(const IndexedArgs<W>& args, char* shared_memory, W factor)
      : p_(args.p),
        tree_(args.index.tree(blockIdx.x)),
        shared_(*reinterpret_cast<Shared<W>*>(shared_memory)),
        clearances_(args.clearances + int64_t{blockIdx.x} * args.index.tiles * kTile),
        warp_(ptx::warp_index()),
        group_bits_(args.group_bits),
        groups_(args.groups.template of<kShared>(blockIdx.x, shared_memory) +
                (warp_ << group_bits_)),
        of_tiles_(args.of_tiles.template of<kShared>(blockIdx.x, shared_memory)),
        queue_(args.queue.template of<kShared>(blockIdx.x, shared_memory)),
        boxes_(args.boxes.template of<kShared>(blockIdx.x, shared_memory)),
        factor_(factor) {}

  __device__ __forceinline__ void run(int groups, int picks) const {
    start(groups);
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

  __device__ __forceinline__ void start(int groups) const {
    for (int i = 0; i < 1 << group_bits_; ++i) {
      const int group = warp_ + i * kWarps, node = tree_.tiles + min(group, groups - 1);
      const Range tiles = group < groups ? tree_.children(node) : Range{};
#pragma unroll 4
      for (int tile = tiles.begin; tile < tiles.end; ++tile) {
        const IndexedPoint<W> point = tree_.points[tile * kTile + lane()];
        set_tile(tile, point, p_.first_clearance<W>(blockIdx.x, point.index));
      }
      for (int tile = tiles.begin + lane(); tile < tiles.end; tile += 32) {
        boxes_[tile] = tree_.nodes[tile].box;
      }
      if (lane() == 0) groups_[i] = {{{}, kTaken, kTaken, kStale}, tree_.nodes[node].box, tiles};
    }
  }

  __device__ __forceinline__ void set_tile(int tile, const IndexedPoint<W>& point,
                                           Bits<W> clearance) const {
    const int place = tile * kTile + lane();
    clearances_[place] = clearance;
    elect<W>({{point.at * factor_, point.index}, clearance, kTaken, place}, of_tiles_[tile]);
  }

  // Each lane's farthest among a group's tiles.
  __device__ __forceinline__ Nominee<W> among(Range tiles) const {
    Nominee<W> best = Nominee<W>::none();
#pragma unroll 1
    for (int tile = tiles.begin + lane(); tile < tiles.end; tile += 32) {
      best = farther(best, of_tiles_[tile]);
    }
    return best;
  }

  __device__ __forceinline__ void nominate() const {
    Nominee<W> mine = Nominee<W>::none();
#pragma unroll 1
    for (int first = 0; first < 1 << group_bits_; first += 32) {
      const bool valid = first + lane() < 1 << group_bits_;
      const bool stale = valid && groups_[first + lane()].nominee.place == kStale;
      __syncwarp();
#pragma unroll 1
      for (unsigned left = __ballot_sync(~0u, stale); left; left &= left - 1) {
        Group<W>& group = groups_[first + __ffs(left) - 1];
        elect(among(group.tiles), group.nominee);
      }
      __syncwarp();
      if (valid) mine = farther(mine, groups_[first + lane()].nominee);
    }
    if (mine.clearance == kTaken) mine = Nominee<W>::none();
    Nominee<W>& nominee = shared_.round.nominees[warp_];
    if (group_bits_ > 0) return elect(mine, nominee);
    if (lane() == 0) nominee = mine;
  }

  // Whether a point that was taken may lower a clearance in a box.
  __device__ __forceinline__ bool reaches(int step, const clouds::Box<W> box,
                                          Bits<W> clearance) const {
    return bits_of(square_between(shared_.round.taken[step].at, box, factor_)) < clearance;
  }

  // A lane has a pair of a step and one of the warp's groups. `own` is the place of its nominee if
  // that was taken, whose tile changes even if no other clearance falls.
  __device__ __forceinline__ void find(int steps, int own) const {
    if (own >= 0 && lane() == 0) clearances_[own] = kTaken;
    const int pairs = steps << group_bits_, mask = (1 << group_bits_) - 1;
#pragma unroll 1
    for (int first = 0; first < pairs; first += 32) {
      const int pair = min(first + lane(), pairs - 1);
      const Group<W>& mine = groups_[pair & mask];
      const bool has_own =
          pair <= mask && inside(own - mine.tiles.begin * kTile, mine.tiles.size() * kTile);
      const bool reached = reaches(pair >> group_bits_, mine.box, mine.nominee.clearance) | has_own;
#pragma unroll 1
      for (unsigned left = __ballot_sync(~0u, reached && first + lane() < pairs); left;
           left &= left - 1) {
        const int chosen = first + __ffs(left) - 1;
        Group<W>& group = groups_[chosen & mask];
        const Range tiles = group.tiles;
        if (lane() == 0) group.nominee.place = kStale;
#pragma unroll 1
        for (int tile = tiles.begin + lane(); tile < tiles.end; tile += 32) {
          int& place = of_tiles_[tile].place;
          const bool changes =
              reaches(chosen >> group_bits_, boxes_[tile], of_tiles_[tile].clearance) |
              (place == own);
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
  int warp_, group_bits_;
  Group<W>* groups_;  // this warp's
  Nominee<W>* of_tiles_;
  int* queue_;
  clouds::Box<W>* boxes_;
  W factor_;
};

template <class W, bool kShared>
__global__ void __launch_bounds__(32 * kWarps)
    indexed_kernel(const __grid_constant__ IndexedArgs<W> args) {
  ptx::await_previous_kernel();
  const Scale<W> scale = Scale<W>::of(args.index.reach[blockIdx.x]);
  const int picks = args.p.picks(blockIdx.x, scale.finite);
  fill_unused(args.p, blockIdx.x, picks);
  if (picks > 0)
    Sampler<W, kShared>(args, ptx::shared_memory(), scale.factor)
        .run(2 * args.index.buckets, picks);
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
    args.group_bits = ceil_log2(ceil_div(2 * args.index.buckets, kWarps));
    args.groups.place(arena, p.batch, kWarps << args.group_bits, used, limit);
    args.of_tiles.place(arena, p.batch, args.index.tiles, used, limit);
    args.queue.place(arena, p.batch, args.index.tiles, used, limit);
    args.boxes.place(arena, p.batch, args.index.tiles, used, limit);
  });
  clouds::build<W>(context, {p.batch, 1, {args.index}});
  const bool spills =
      args.groups.scratch || args.of_tiles.scratch || args.queue.scratch || args.boxes.scratch;
  cuda::launch(context, "farthest.indexed",
               spills ? indexed_kernel<W, false> : indexed_kernel<W, true>,
               {p.batch, 32 * kWarps, used, true}, args);
}

}  // namespace

void sample_with_index(const Context& context, const ForwardParams& p) {
  p.dispatch([&](auto type) { run<decltype(type)>(context, p); });
}

}  // namespace matchops::farthest
