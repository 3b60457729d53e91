// One block's sweep of one tile of rows, or of a half or a quarter of it.
//
// The warps share out the tiles of columns. A warp tests their boxes, then the points of those that
// pass, and queues in shared memory the columns that count. From there a lane takes four columns at
// a time against its two rows, so that the loop is bound by arithmetic and not by those reads.
//
//                   tiles of 32 columns (points of the other cloud)
//                  +--------+--------+--------+--------+
//   a tile of rows | warp 0 | warp 1 | warp 0 | warp 1 | ...   The block adds the warps' sums.
//                  +--------+--------+--------+--------+
#pragma once

#include "clouds/approx_emd/strategies.h"
#include "clouds/shared/block.cuh"
#include "common/launch.cuh"
#include "common/vector.cuh"

namespace matchops::approx_emd {

// A warp's shared memory.
template <class W>
union alignas(4 * sizeof(W)) WarpMemory {
  static constexpr int kQueue = 2 * kTile;

  struct {
    W x[kQueue], y[kQueue], z[kQueue], weight[kQueue], mass[kQueue];
  } queue;
  Sums<W> sums[kTile];
};

template <class W>
struct Column {
  Weighted<W> point;
  W mass;
};

template <class K, class W>
class WarpSweep {
  static constexpr int kCloud = K::kOverX, kQueue = WarpMemory<W>::kQueue;

 public:
  // Lane l has row l of the tile. This takes part `part` of 2^split.
  __device__ __forceinline__ WarpSweep(WarpMemory<W>& memory, const Point<W>& row, int split,
                                       int part)
      : memory_(memory), lane_(threadIdx.x % 32), split_(split), width_(16 >> split) {
    first_row_ = 2 * width_ * part + (lane_ & (width_ - 1));
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int from = first_row_ + r * width_;
      rows_[r] = {__shfl_sync(~0u, row.x, from), __shfl_sync(~0u, row.y, from),
                  __shfl_sync(~0u, row.z, from)};
    }
  }

  // Adds this warp's share of the columns to the sums.
  __device__ __forceinline__ void run(const SampleWork<W>& sample, int columns, const Box<W>& box,
                                      const Pass<W>& pass) {
    const int warps = blockDim.x / 32, tiles = ceil_div(columns, kTile), batch = 8 << split_;
    const Box<W>* boxes = sample.boxes(kCloud);
    const Weighted<W>* points = sample.points(kCloud);
    const W* masses = sample.masses(kCloud);
    int base = threadIdx.x / 32 - 32 * warps, head = 0, queued = 0;
    unsigned near = 0;
    bool more;
    // The next tile that is near, or columns that count for nothing.
    const auto fetch = [&] {
      while (!near && (base += 32 * warps) < tiles) {
        const int tile = base + lane_ * warps;
        near = __ballot_sync(~0u, tile < tiles && pass.reaches(box.gap(boxes[tile]), 1, K::kOverX));
      }
      const int i = (base + (__ffs(near) - 1) * warps) * kTile + lane_;
      more = near;
      near &= near - 1;
      Column<W> column{};
      if (more && i < columns) column = {points[i], K::kOverX ? masses[i] : 0};
      return column;
    };
    Column<W> next = fetch();
#pragma unroll 1
    while (more || queued) {
      const Column<W> column = next;
      bool keep = lane_ < batch - queued;  // at the end, to fill the last batch
      if (more) {
        keep = pass.reaches(box.gap(Box<W>::of(column.point.at)), column.point.weight, column.mass);
        next = fetch();
      }
      const unsigned kept = __ballot_sync(~0u, keep);
      if (keep) push((head + queued + __popc(kept & ((1u << lane_) - 1))) % kQueue, column);
      __syncwarp();
#pragma unroll 1
      for (queued += __popc(kept); queued >= batch;
           queued -= batch, head = (head + batch) % kQueue) {
        add_four(head + 4 * (lane_ >> (4 - split_)), pass);
      }
      __syncwarp();
    }
  }

  // Leaves the sums of this part's rows in the warp's memory.
  __device__ __forceinline__ void publish() {
#pragma unroll 1
    for (int other = 16; other >= width_; other /= 2) {
#pragma unroll
      for (Sums<W>& of_row : sums_) {
        of_row.template zip<K>(of_row, [&](W& sum, W) { sum += __shfl_xor_sync(~0u, sum, other); });
      }
    }
    if (lane_ >= width_) return;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      memory_.sums[first_row_ + r * width_].template zip<K>(sums_[r],
                                                            [](W& to, W sum) { to = sum; });
    }
  }

 private:
  __device__ __forceinline__ void push(unsigned at, const Column<W>& column) {
    auto& queue = memory_.queue;
    queue.x[at] = column.point.at.x;
    queue.y[at] = column.point.at.y;
    queue.z[at] = column.point.at.z;
    queue.weight[at] = column.point.weight;
    if (K::kOverX) queue.mass[at] = column.mass;
  }

  __device__ __forceinline__ void add_four(int at, const Pass<W>& pass) {
    const auto& queue = memory_.queue;
    const auto x = load<4>(queue.x + at), y = load<4>(queue.y + at), z = load<4>(queue.z + at);
    const auto weight = load<4>(queue.weight + at), mass = load<4>(queue.mass + at);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int c = i / 2;
      sums_[i % 2].template add<K>(rows_[i % 2], Point<W>{x.value[c], y.value[c], z.value[c]},
                                   weight.value[c], mass.value[c], pass);
    }
  }

  WarpMemory<W>& memory_;
  int lane_, split_, width_;  // the last is how many lanes have different rows
  int first_row_;
  Point<W> rows_[2];
  Sums<W> sums_[2] = {};
};

// `memory` has an entry for each warp. It is free again after a barrier.
template <class K, class W>
__device__ __forceinline__ void sweep_tile(const SampleWork<W>& sample, WarpMemory<W>* memory,
                                           int step, int rows, int index, int split) {
  const int lane = threadIdx.x % 32, tile = index >> split, part = index - (tile << split);
  const int i = tile * kTile + lane, columns = sample.columns(K::kOverX, step);
  // Over x the other parts' blocks may be writing their rows' weights, which this one does not use.
  const Weighted<W> row = (K::kOverX ? sample.points(0) : sample.open())[min(i, rows - 1)];
  const Box<W> box = K::kOverX ? sample.boxes(0)[tile] : warp_bounds(Box<W>::of(row.at));
  if (!K::kOverX && part == 0 && threadIdx.x == 0) sample.boxes(1)[tile] = box;

  WarpSweep<K, W> warp(memory[threadIdx.x / 32], row.at, split, part);
  warp.run(sample, columns, box, sample.pass(K::kOverX, step));
  warp.publish();
  __syncthreads();

  if (threadIdx.x >= kTile || i >= rows || lane >> (5 - split) != part) return;
  Sums<W> total{};
#pragma unroll 1
  for (int other = 0; other < blockDim.x / 32; ++other) {
    total.template zip<K>(memory[other].sums[lane], [](W& sum, W term) { sum += term; });
  }
  sample.template update<K>(step, i, row, total);
}

}  // namespace matchops::approx_emd
