// Orders up to kBlockPoints points in shared memory as the leaves of a balanced k-d tree.
//
// On each level every thread takes four points into registers. The warps of a node find its longest
// axis from a few of its points and the median along that by bisection, and then write the points
// back on their side of it, keeping their order.
//
//   level 0   | warp 0   warp 1   warp 2   warp 3 |      a barrier for each step of the bisection
//   level 1   | warp 0   warp 1 | warp 2   warp 3 |
//   level 2   | warp 0 | warp 1 | warp 2 | warp 3 |      from here on, one for each level
//
// The bisection may stop when a 32nd of the points are left, and deals those as they come. The two
// sides then overlap by that much, which costs searches little and halves the steps.
#pragma once

#include "clouds/shared/index.h"
#include "common/ptx.cuh"
#include "common/reduce.cuh"

namespace matchops::clouds {

// An integer that orders as the coordinate does.
template <class W>
__device__ __forceinline__ Bits<W> key_of(W coordinate) {
  const Bits<W> bits = bits_of(coordinate);
  return bits < 0 ? bits ^ kMaxBits<W> : bits;
}

template <class W>
__device__ __forceinline__ W coordinate_of(Bits<W> key) {
  return bit_cast<W>(key < 0 ? key ^ kMaxBits<W> : key);
}

// The node around the boxes of all lanes.
template <class W>
__device__ __forceinline__ Node<W> warp_node(const Box<W>& box, int lowest_index, int count = 0) {
  const auto least = [](W mine) { return coordinate_of<W>(warp_min(key_of(mine))); };
  const auto most = [](W mine) { return coordinate_of<W>(warp_max(key_of(mine))); };
  return {{{least(box.low.x), least(box.low.y), least(box.low.z)},
           {most(box.high.x), most(box.high.y), most(box.high.z)}},
          warp_min(lowest_index),
          count};
}

// The node around some others, for all lanes.
template <class W>
__device__ __forceinline__ Node<W> node_around(const Node<W>* nodes, Range range) {
  Node<W> all = Node<W>::empty();
  for (int i = range.begin + threadIdx.x % 32; i < range.end; i += 32) {
    const Node<W> node = nodes[i];
    all.box.include(node.box);
    all.lowest_index = min(all.lowest_index, node.lowest_index);
  }
  return warp_node(all.box, all.lowest_index);
}

template <class W>
class BlockTree {
  using Key = Bits<W>;
  static constexpr int kEach = 4;

 public:
  static constexpr int kMaxThreads = kBlockPoints<W> / kEach;

  static MATCHOPS_INLINE int threads_for(int capacity) {
    return 32 << ceil_log2(ceil_div(capacity, 32 * kEach));
  }
  static int bytes_for(int capacity) { return sizeof(Exchange) + capacity * sizeof(*points); }

  // `warps` are those of the block that take part. Any others must have exited.
  __device__ __forceinline__ BlockTree(char* shared_memory, int warps)
      : points(reinterpret_cast<IndexedPoint<W>*>(shared_memory + sizeof(Exchange))),
        exchange_(*reinterpret_cast<Exchange*>(shared_memory)),
        warps_(warps) {}

  // Splits `count` points into leaves of `leaf`, between two barriers. Node n has the children 2 n
  // and 2 n + 1. One thread calls on_cut(n, axis, key, index) for it: the left side is about the
  // points up to that key, and among equal keys up to the one with that index.
  template <class OnCut>
  __device__ __forceinline__ void split(int count, int leaf, OnCut&& on_cut) const {
    const int leaves = ceil_div(count, leaf), warp = ptx::warp_index();
    __syncthreads();
#pragma unroll 1
    for (int level = 0; (1 << level) < leaves; ++level) {
      const auto boundary = [&](int j) { return min((j * leaves >> (level + 1)) * leaf, count); };
      const int team_bits = max(__ffs(warps_) - 1 - level, 0);
      const Team team{warp >> team_bits << team_bits, 1 << team_bits, warp};
#pragma unroll 1
      for (int j = warp >> team_bits; j < 1 << level; j += warps_) {
        split_node({boundary(2 * j), boundary(2 * j + 2)}, boundary(2 * j + 1), team,
                   [&](auto... cut) { on_cut((1 << level) + j, cut...); });
      }
      __syncthreads();
    }
  }

  IndexedPoint<W>* const points;

 private:
  // What each warp tells the others of its team.
  struct alignas(16) Exchange {
    Key low[kMaxThreads / 32], high[kMaxThreads / 32];
    int counts[2][kMaxThreads / 32];  // of even and odd steps
  };

  // The warps of a node. If they are several, all teams of the block go in step.
  struct Team {
    int first, size, warp;
  };

  // How many of a node's points have some property, and how many of those are in earlier warps.
  struct Count {
    int all, earlier;
  };

  static __device__ __forceinline__ int lane() { return threadIdx.x % 32; }

  __device__ __forceinline__ int longest_axis(Range node) const {
    const Point<W> a = points[node.begin + (lane() * node.size() >> 6)].at;
    const Point<W> b = points[node.begin + ((lane() + 32) * node.size() >> 6)].at;
    Box<W> box = Box<W>::of(a);
    box.include(Box<W>::of(b));
    return warp_node(box, 0).box.longest_axis();
  }

  // A key from `low` up to but without `high`. Halving the coordinates is quicker on most clouds,
  // and halving the keys ends within as many steps as they have bits.
  static __device__ __forceinline__ Key between(Key low, Key high, int step) {
    if (step >= 8) return (low >> 1) + (high >> 1) + (low & high & 1);
    const W middle = W(0.5) * coordinate_of<W>(low) + W(0.5) * coordinate_of<W>(high);
    return max(min(key_of(middle), high - 1), low);
  }

  template <class OnCut>
  __device__ __forceinline__ void split_node(Range node, int middle, const Team& team,
                                             OnCut&& on_cut) const {
    const int left = middle - node.begin, axis = longest_axis(node);
    const int earlier = (team.warp - team.first) * 32 * kEach;
    const auto place = [&](int i) { return node.begin + earlier + 32 * i + lane(); };
    IndexedPoint<W> mine[kEach];
    Key keys[kEach], low = kMaxBits<W>, high = -kMaxBits<W>;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      mine[i] = points[min(place(i), node.end - 1)];
      keys[i] = key_of(mine[i].at.along(axis));
      low = min(low, keys[i]), high = max(high, keys[i]);
      if (place(i) >= node.end) keys[i] = kMaxBits<W>;
    }
    low = warp_min(low), high = warp_max(high);
    const int mate = team.first + (lane() & (team.size - 1));
    if (team.size > 1) {
      if (lane() == 0) exchange_.low[team.warp] = low, exchange_.high[team.warp] = high;
      __syncthreads();
      low = warp_min(exchange_.low[mate]), high = warp_max(exchange_.high[mate]);
    }

    // The keys from `low` through `high` are undecided.
    Count below{0, 0}, through{node.size(), earlier};
#pragma unroll 1
    for (int step = 0;; ++step) {
      const bool open =
          low < high && through.all - below.all > node.size() / 32 && through.all != left;
      if (team.size == 1 && !open) break;
      const Key pivot = between(low, high, step);
      Count count{0, 0};
#pragma unroll
      for (const Key key : keys) count.all += key <= pivot;
      count.all = warp_sum(count.all);
      if (team.size > 1) {
        if (lane() == 0) exchange_.counts[step % 2][team.warp] = count.all;
        if (!__syncthreads_or(open)) break;
        const int theirs = lane() < team.size ? exchange_.counts[step % 2][mate] : 0;
        count = {warp_sum(theirs), warp_sum(mate < team.warp ? theirs : 0)};
      }
      if (open && count.all >= left) high = pivot, through = count;
      if (open && count.all < left) low = pivot + 1, below = count;
    }

    // The first `quota` undecided points go left.
    const int quota = left - below.all;
    const unsigned before = (1u << lane()) - 1;
    int belows = below.earlier, undecideds = through.earlier - below.earlier;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const bool valid = place(i) < node.end, is_below = keys[i] < low;
      const bool is_undecided = valid && !is_below && keys[i] <= high;
      const unsigned all_below = __ballot_sync(~0u, is_below);
      const unsigned all_undecided = __ballot_sync(~0u, is_undecided);
      const int rank = undecideds + __popc(all_undecided & before);
      const int lefts = belows + __popc(all_below & before) + min(rank, quota);
      const bool goes_left = is_below || (is_undecided && rank < quota);
      if (valid) points[goes_left ? node.begin + lefts : left + place(i) - lefts] = mine[i];
      if (is_undecided && rank == quota - 1) {
        const bool clean = through.all == left;
        on_cut(axis, clean ? high : keys[i], clean ? INT_MAX : mine[i].index);
      }
      belows += __popc(all_below), undecideds += __popc(all_undecided);
    }
  }

  Exchange& exchange_;
  int warps_;
};

}  // namespace matchops::clouds
