// Orders up to kBlockPoints points in shared memory as the leaves of a balanced k-d tree.
//
// The points stay where they are, and a permutation of them is split level by level. A warp takes a
// node: it finds the longest axis from a few of its points, the median along that by bisection, and
// then moves the permutation's entries with ballots, keeping their order.
//
//   level 0   |                 warp 0                  |
//   level 1   |       warp 0       |       warp 1       |      a barrier after each level
//   level 2   | warp 0  |  warp 1  |  warp 2 |  warp 3  |
//
// Why bisection: it is over the integers that order as the coordinates do, so it ends within as
// many steps as those have bits, however the points are spread. Usually it takes under ten.
#pragma once

#include "clouds/shared/index.h"
#include "common/reduce.cuh"
#include "common/vector.cuh"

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

 public:
  // Keys below `low` go left and those above `high` right. Of those between, the ones that were set
  // at `slot` or later go right.
  struct Cut {
    Key low, high;
    int axis, slot;
  };

  static constexpr int kBytesPerPoint = 4 * sizeof(Key) + sizeof(int) + 2 * sizeof(uint16_t);

  // `capacity` is a multiple of 32.
  __device__ __forceinline__ BlockTree(char* shared_memory, int capacity)
      : capacity_(capacity), keys_(reinterpret_cast<Key*>(shared_memory)) {
    indices_ = reinterpret_cast<int*>(keys_ + 4 * capacity);
    order_ = reinterpret_cast<uint16_t*>(indices_ + capacity);
    next_order_ = order_ + capacity;
  }

  __device__ __forceinline__ void set(int slot, const IndexedPoint<W>& point) const {
    along(0)[slot] = key_of(point.at.x);
    along(1)[slot] = key_of(point.at.y);
    along(2)[slot] = key_of(point.at.z);
    indices_[slot] = point.index;
    order_[slot] = slot;
  }

  __device__ __forceinline__ int index_in(int slot) const { return indices_[slot]; }

  // The point at a place of the order.
  __device__ __forceinline__ IndexedPoint<W> operator[](int place) const {
    const int slot = order_[place];
    return {{coordinate_of<W>(along(0)[slot]), coordinate_of<W>(along(1)[slot]),
             coordinate_of<W>(along(2)[slot])},
            indices_[slot]};
  }

  // Splits `count` points into leaves of `leaf`, a multiple of 4, between two barriers. Node n has
  // the children 2 n and 2 n + 1, and one lane calls on_cut(n, cut) for it. Unless kExact, the two
  // sides of a cut may overlap by a sixteenth of their points, which halves the steps.
  template <bool kExact, class OnCut>
  __device__ __forceinline__ void split(int count, int leaf, OnCut&& on_cut) {
    const int leaves = ceil_div(count, leaf), warp = ptx::warp_index();
    __syncthreads();
#pragma unroll 1
    for (int level = 0; (1 << level) < leaves; ++level) {
      const auto boundary = [&](int j) { return min((j * leaves >> (level + 1)) * leaf, count); };
#pragma unroll 1
      for (int j = warp; j < 1 << level; j += blockDim.x / 32) {
        const Range node{boundary(2 * j), boundary(2 * j + 2)};
        const int left = boundary(2 * j + 1) - node.begin;
        if (left == 0) {  // a single leaf
          for (int i = node.begin + lane(); i < node.end; i += 32) next_order_[i] = order_[i];
          continue;
        }
        Cut cut{kMaxBits<W>, -kMaxBits<W> - 1, longest_axis(node)};
        collect_keys(node, cut);
        const int below = narrow_to_median(node, left, kExact ? 0 : node.size() / 32, cut);
        partition<kExact>(node, left, left - below, cut);
        if (lane() == 0) on_cut((1 << level) + j, cut);
      }
      __syncthreads();
      uint16_t* previous = order_;
      order_ = next_order_, next_order_ = previous;
    }
  }

 private:
  static __device__ __forceinline__ int lane() { return threadIdx.x % 32; }

  // The keys of an axis by slot. "Axis" 3 has those of each node's chosen axis by place.
  __device__ __forceinline__ Key* along(int axis) const { return keys_ + axis * capacity_; }

  __device__ __forceinline__ int longest_axis(Range node) const {
    const int slots[2] = {order_[node.begin + (lane() * node.size() >> 6)],
                          order_[node.begin + ((lane() + 32) * node.size() >> 6)]};
    W sides[3];
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      const Key a = along(axis)[slots[0]], b = along(axis)[slots[1]];
      sides[axis] = coordinate_of<W>(warp_max(max(a, b))) - coordinate_of<W>(warp_min(min(a, b)));
    }
    return sides[0] >= fmax(sides[1], sides[2]) ? 0 : sides[1] >= sides[2] ? 1 : 2;
  }

  // Also widens the cut to all of them.
  __device__ __forceinline__ void collect_keys(Range node, Cut& cut) const {
    const Key* __restrict__ from = along(cut.axis);
    Key* __restrict__ to = along(3);
#pragma unroll 4
    for (int i = node.begin + lane(); i < node.end; i += 32) {
      const Key key = to[i] = from[order_[i]];
      cut.low = min(cut.low, key), cut.high = max(cut.high, key);
    }
    if (node.end + lane() < round_up(node.end, 4)) to[node.end + lane()] = kMaxBits<W>;
    cut.low = warp_min(cut.low), cut.high = warp_max(cut.high);
    __syncwarp();
  }

  // Narrows the cut around the first `left` keys, and returns how many lie below it.
  __device__ __forceinline__ int narrow_to_median(Range node, int left, int slack, Cut& cut) const {
    int below = 0, through = node.size();
#pragma unroll 1
    while (cut.low < cut.high && through - below > slack && through != left) {
      const Key middle = (cut.low >> 1) + (cut.high >> 1) + (cut.low & cut.high & 1);
      int counts[2] = {};
#pragma unroll 4
      for (int i = node.begin + 4 * lane(); i < node.end; i += 4 * 32) {
        const Vector<Key, 4> keys = load<4>(along(3) + i);
#pragma unroll
        for (int j = 0; j < 4; ++j) counts[j % 2] += keys.value[j] <= middle;
      }
      const int count = warp_sum(counts[0] + counts[1]);
      if (count >= left) {
        cut.high = middle, through = count;
      } else {
        cut.low = middle + 1, below = count;
      }
    }
    return below;
  }

  // The first `quota` of the keys within the cut go left.
  template <bool kFindSlot>
  __device__ __forceinline__ void partition(Range node, int left, int quota, Cut& cut) const {
    const unsigned before = (1u << lane()) - 1;
    const Key* __restrict__ keys = along(3);
    const uint16_t* __restrict__ from = order_;
    uint16_t* __restrict__ to = next_order_;
    int lefts = 0;
    cut.slot = INT_MAX;
#pragma unroll 4
    for (int first = node.begin; first < node.end; first += 32) {
      const int i = first + lane(), slot = from[min(i, node.end - 1)];
      const Key key = keys[min(i, node.end - 1)];
      const bool valid = i < node.end, within = valid && key >= cut.low && key <= cut.high;
      const unsigned all_within = __ballot_sync(~0u, within);
      const bool goes_left = within ? __popc(all_within & before) < quota : valid && key < cut.low;
      const unsigned all_left = __ballot_sync(~0u, goes_left);
      const int rank = lefts + __popc(all_left & before);
      if (valid) to[goes_left ? node.begin + rank : left + i - rank] = slot;
      if (kFindSlot && within && !goes_left) cut.slot = min(cut.slot, slot);
      quota -= __popc(all_within), lefts += __popc(all_left);
    }
    if (kFindSlot) cut.slot = warp_min(cut.slot);
  }

  int capacity_;
  Key* keys_;
  int* indices_;
  uint16_t *order_, *next_order_;
};

}  // namespace matchops::clouds
