// The k least entries that a warp has been offered for one query, in order, 32 to a row.
//
//            lane 0   1   2  ...  31
//   row 0        0    1   2  ...  31      Up to 64 are in registers. More are kept in the query's
//   row 1       32   33  34  ...  63      own results, where each lane touches only its column.
//
// Each offer is a candidate from every lane. If few of them beat the k-th entry they are inserted
// one by one. Otherwise a bitonic network sorts them, and merges them into the rows.
#pragma once

#include "clouds/neighbours/params.h"
#include "common/ptx.cuh"

namespace matchops::neighbours {

template <class W, class Shuffle>
__device__ __forceinline__ Neighbour<W> shuffled(const Neighbour<W>& entry, Shuffle&& shuffle) {
  return {shuffle(entry.square), shuffle(entry.index)};
}

template <class Shuffle>
__device__ __forceinline__ Hit shuffled(const Hit& entry, Shuffle&& shuffle) {
  return {shuffle(entry.index)};
}

template <class Entry>
__device__ __forceinline__ Entry from_lane(const Entry& entry, int lane) {
  return shuffled(entry, [&](auto word) { return __shfl_sync(~0u, word, lane); });
}

// One step of a bitonic network. Of the lanes that differ by `mask`, the one with `bit` set keeps
// the larger entry.
template <class Entry>
__device__ __forceinline__ void exchange(Entry& entry, int mask, int bit) {
  const Entry other = shuffled(entry, [&](auto word) { return __shfl_xor_sync(~0u, word, mask); });
  if ((other < entry) != bool(threadIdx.x & bit)) entry = other;
}

// Sorts each run of 2 kGap lanes, which must be bitonic.
template <int kGap = 16, class Entry>
__device__ __forceinline__ void sort_bitonic(Entry& entry) {
#pragma unroll
  for (int gap = kGap; gap > 0; gap /= 2) exchange(entry, gap, gap);
}

template <int kRun = 32, class Entry>
__device__ __forceinline__ void sort_lanes(Entry& entry) {
  if constexpr (kRun > 2) sort_lanes<kRun / 2>(entry);
  exchange(entry, kRun - 1, kRun / 2);
  sort_bitonic<kRun / 4>(entry);
}

// kRows is 0 for the list in memory.
template <class Goal, int kRows>
class List {
 public:
  using Entry = typename Goal::Entry;

  // `place` is that of the query's results.
  __device__ __forceinline__ void start(int64_t place) {
    place_ = place, filled_ = 0, worst = Entry::none();
#pragma unroll
    for (Entry& row : rows_) row = Entry::none();
  }

  __device__ __forceinline__ void offer(const Goal& goal, Entry candidate) {
    unsigned better = __ballot_sync(~0u, candidate < worst);
    if (!better) return;
    if constexpr (kRows == 0) {
      merge_in_memory(goal, candidate < worst ? candidate : Entry::none());
    } else {
      if (__popc(better) > kMaxInserted) {
        merge_in_registers(candidate);
      } else {
#pragma unroll 1
        do {
          const int lane = 31 - __clz(better);
          insert(from_lane(candidate, lane));
          better ^= 1u << lane;
        } while (better);
      }
      filled_ = kRows;
      worst = from_lane(rows_[kRows - 1], (goal.p.k - 1) % 32);
    }
  }

  __device__ __forceinline__ void write(const Goal& goal) const {
    if constexpr (kRows == 0) {
      for (int slot = lane(); slot < goal.p.k; slot += 32) {
        goal.write(place_ + slot, slot < 32 * filled_ ? goal.kept(place_ + slot) : Entry::none());
      }
    } else {
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        if (32 * row + lane() < goal.p.k) goal.write(place_ + 32 * row + lane(), rows_[row]);
      }
    }
  }

  Entry worst;  // the k-th, in all lanes

 private:
  static constexpr int kMaxInserted = sizeof(Entry) > 4 ? 8 : 6;

  static __device__ __forceinline__ int lane() { return threadIdx.x % 32; }

  // Leaves the lower half of two sorted rows in `row`, and if `keeps_rest` the upper in `rest`.
  static __device__ __forceinline__ void merge(Entry& row, Entry& rest, bool keeps_rest) {
    const Entry mirrored = from_lane(rest, 31 - lane());
    const bool swaps = mirrored < row;
    rest = swaps ? row : mirrored;
    row = swaps ? mirrored : row;
    sort_bitonic(row);
    if (keeps_rest) sort_bitonic(rest);
  }

  // The entries after the new one move up a lane.
  __device__ __forceinline__ void insert(const Entry& entry) {
    Entry carried = entry;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const Entry rotated = from_lane(rows_[row], lane() + 31);
      const Entry before = lane() ? rotated : carried;
      if (entry < rows_[row]) rows_[row] = entry < before ? before : entry;
      carried = rotated;
    }
  }

  __device__ __forceinline__ void merge_in_registers(Entry rest) {
    sort_lanes(rest);
    if (!filled_) {
      rows_[0] = rest;
      return;
    }
#pragma unroll
    for (int row = 0; row < kRows; ++row) merge(rows_[row], rest, row + 1 < kRows);
  }

  __device__ __forceinline__ void merge_in_memory(const Goal& goal, Entry rest) {
    sort_lanes(rest);
    const int k = goal.p.k, rows = ceil_div(k, 32);
    Entry least = from_lane(rest, 0);
#pragma unroll 1
    for (int row = 0; row < rows && least < Entry::none(); ++row) {
      const int slot = 32 * row + lane();
      Entry entry = row < filled_ && slot < k ? goal.kept(place_ + slot) : Entry::none();
      if (!__any_sync(~0u, least < entry)) continue;
      merge(entry, rest, true);
      if (slot < k) goal.keep(place_ + slot, entry);
      if (row + 1 == rows) worst = from_lane(entry, (k - 1) % 32);
      filled_ = max(filled_, row + 1);
      least = from_lane(rest, 0);
    }
  }

  int64_t place_;
  int filled_;  // the rows that may hold an entry
  Entry rows_[kRows ? kRows : 1];
};

// Calls `function` with the kRows for lists of k, as an integral_constant.
template <class Function>
void dispatch_rows(int k, Function&& function) {
  if (k <= 32) return function(std::integral_constant<int, 1>{});
  if (k <= 64) return function(std::integral_constant<int, 2>{});
  function(std::integral_constant<int, 0>{});
}

}  // namespace matchops::neighbours
