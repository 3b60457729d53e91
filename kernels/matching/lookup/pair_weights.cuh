// The weights between a tile of pixels and a tile of cells, summed over all lookups.
//
// A thread has one pixel and two rows of cells. Each weight is left in shared memory as the sum of
// two bfloat16s, in rows of 64 cells, from where either map's gradient can take it as an operand.
#pragma once

#include "common/bfloat16_split.cuh"
#include "matching/lookup/tile_pairs.h"

namespace matchops::lookup {

constexpr int kPairThreads = 256;

class PairWeights {
 public:
  static int bytes(int lookups) {
    return 2 * kPartBytes + lookups * kPairTile * int{sizeof(Window)};
  }

  __device__ __forceinline__ explicit PairWeights(char* memory)
      : memory_(memory), windows_(reinterpret_cast<Window*>(memory + 2 * kPartBytes)) {}

  // The whole block must call this. It waits for those who still read the pair before.
  template <class T>
  __device__ __forceinline__ void fill(const SumParams& p, int sample, const Corner& pixels,
                                       const Corner& cells) const {
    const int pixel = threadIdx.x % kPairTile, quarter = threadIdx.x / kPairTile;
    const int y = pixels.y + pixel / kPairSide, x = pixels.x + pixel % kPairSide;
    const bool valid = y < p.height && x < p.width;
#pragma unroll 1
    for (int first = quarter; first < p.lookups.count; first += 3 * 4) {
      float coords[3][2];
      p.read_coords(coords, first, 4, sample, min(y, p.height - 1), min(x, p.width - 1));
#pragma unroll
      for (int i = 0; i < 3; ++i) {
        if (first + 4 * i >= p.lookups.count) break;
        const Position<float> at = p.window_around(coords[i], cells.level);
        windows_[(first + 4 * i) * kPairTile + pixel] = {valid ? cells.y - at.y.cell : p.side(),
                                                         cells.x - at.x.cell, at.y.fraction,
                                                         at.x.fraction};
      }
    }
    __syncthreads();

    float sums[2][kPairSide] = {};
#pragma unroll 1
    for (int k = 0; k < p.lookups.count; ++k) {
      Window window = windows_[k * kPairTile + pixel];
      window.down += 2 * quarter;
      if (inside(window.down + 1, p.side() + 1) &
          inside(window.right + kPairSide - 1, p.side() + kPairSide - 1)) {
        const Map& grad = p.lookups.each[k].grad_out;
        add<T>(sums, p, window, grad.at<T>(sample, cells.level * p.taps(), y, x), grad.channel);
      }
    }

    const Level& level = p.level[cells.level];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int count = cells.y + 2 * quarter + row < level.height ? level.width - cells.x : 0;
      uint32_t high[4], low[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto pair = PackedPair<float>::rounded(2 * i < count ? sums[row][2 * i] : 0,
                                                     2 * i + 1 < count ? sums[row][2 * i + 1] : 0);
        high[i] = pair.high, low[i] = pair.low;
      }
      char* to = memory_ + pixel * kPitch + (2 * quarter + row) * 16;
      ptx::store_shared_words(to, high);
      ptx::store_shared_words(to + kPartBytes, low);
    }
    __syncthreads();
  }

  // The weights of 16 of the owner's pixels or cells from `own` on, for 16 of the other's.
  template <bool kCellsOwn>
  __device__ __forceinline__ SplitLeft<float> operand(int own, int other) const {
    const int lane = threadIdx.x % 32;
    own += lane / 8 % 2 * 8, other += lane / 16 * 8;
    const char* row =
        memory_ + ((kCellsOwn ? other : own) + lane % 8) * kPitch + 2 * (kCellsOwn ? own : other);
    uint32_t high[4], low[4];
    ptx::load_matrices<kCellsOwn>(high, row);
    ptx::load_matrices<kCellsOwn>(low, row + kPartBytes);
    return {{{high[0], low[0]}, {high[1], low[1]}, {high[2], low[2]}, {high[3], low[3]}}};
  }

 private:
  static constexpr int kPitch = 2 * kPairTile + 16, kPartBytes = kPairTile * kPitch;

  // A window, and how far down and right in it a tile or a thread's cells begin.
  struct alignas(16) Window {
    int down, right;
    float fraction_y, fraction_x;
  };

  // Spreads the 3 x 9 taps around this thread's cells over them.
  template <class T>
  static __device__ __forceinline__ void add(float (&sums)[2][kPairSide], const SumParams& p,
                                             const Window& window, const T* taps, int64_t pitch) {
    const int step_y = int(pitch) * (p.x_major ? 1 : p.across());
    const int step_x = int(pitch) * (p.x_major ? p.across() : 1);
    taps += (window.down - 1) * int64_t{step_y} + (window.right - 1) * int64_t{step_x};
    T values[3][kPairSide + 1] = {};
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      const T* row = stepped(taps, i, step_y);
      const int count = inside(window.down - 1 + i, p.across()) ? p.across() : 0;
#pragma unroll
      for (int j = 0; j <= kPairSide; ++j) {
        if (inside(window.right - 1 + j, count)) values[i][j] = *stepped(row, j, step_x);
      }
    }
#pragma unroll
    for (int i = 0; i < 3; ++i) {
#pragma unroll
      for (int j = 0; j < kPairSide; ++j) {
        const float across = window.fraction_x * widen(values[i][j]) +
                             (1 - window.fraction_x) * widen(values[i][j + 1]);
        if (i < 2) sums[i % 2][j] += window.fraction_y * across;
        if (i > 0) sums[(i + 1) % 2][j] += (1 - window.fraction_y) * across;
      }
    }
  }

  char* memory_;
  Window* windows_;
};

}  // namespace matchops::lookup
