// A block's points, sorted in shared memory by where they land in a patch of an image.
//
// A bin holds the points whose upper left corners are in 7 cells of a row, and which so touch only
// 2 x 8 cells. A step is up to 8 points of one bin, which is a tensor-core product. The bins below
// each other follow each other. Points that miss the patch are strays, and are kept one by one.
//
//   left      +7        +14
//   +---------+---------+-- ...  16 spans
//   | bin 0   | bin 64  |        A warp takes a run of bins, so it walks down a span,
//   | bin 1   | bin 65  |        and then down the next.
//   | ...     | ...     |
//   +---------+---------+-- ...  64 rows
#pragma once

#include "common/reduce.cuh"
#include "common/scatter/bins.cuh"
#include "common/vector.cuh"

namespace matchops::scatter {

struct Patch {
  // The last row of bins stays empty. It marks where the row above ends, and separates the spans.
  static constexpr int kRows = 64, kSpans = 16, kColumns = kSpan - 1, kBins = kRows * kSpans;

  int height, width;  // of the image
  int top, left;      // from -1 on

  static __device__ __forceinline__ Patch around(int y, int x, int height, int width) {
    const auto begin = [](int middle, int length, int all) {
      return max(min(middle - length / 2, all - length), -1);
    };
    return {height, width, begin(y, kRows - 1, height), begin(x, kSpans * kColumns, width)};
  }

  // How far to move a tile's patch, given the offset of a point in its middle. Only a long one, as
  // along a flow, says more about the other points than that they lie around their pixels.
  static __device__ __forceinline__ int shift_for(float offset) {
    return fabsf(offset) > 16 && fabsf(offset) < 1 << 20 ? int(offset) : 0;
  }

  // The first cell that a bin touches.
  __device__ __forceinline__ int y(unsigned bin) const { return top + bin % kRows; }
  __device__ __forceinline__ int x(unsigned bin) const { return left + bin / kRows * kColumns; }
};

// One axis of a map of pixels whose points lie around them.
struct PatchAxis {
  int pixels, stride;
  double extent;  // in cells, of a pixel's points without their offsets

  // The most pixels whose points stay within so many cells.
  int fitting(int cells) const {
    return int(std::clamp((cells - extent) / stride, 0.0, 1.0 * cells));
  }
};

// How such a map is cut into tiles, each of which a block sorts into a patch.
struct PatchTiles {
  int rows, columns;  // of a tile
  int down, across;   // the tiles; none if even the least would not fit a patch
};

// The tiles of up to so many pixels, with a multiple of `step` columns, that cost the least.
inline PatchTiles choose_tiles(const PatchAxis& y, const PatchAxis& x, int pixels, int step = 1) {
  constexpr int kMargin = 12;  // cells of the patch on each side that are left for the offsets
  const int max_rows = y.fitting(Patch::kRows - 2 * kMargin);
  const int max_columns =
      std::min(pixels, x.fitting(Patch::kSpans * Patch::kColumns - 2 * kMargin));
  PatchTiles best{};
  double least = INFINITY;
  for (int most = step; max_rows > 0 && most <= max_columns; most += step) {
    const int across = ceil_div(x.pixels, most),
              down = ceil_div(y.pixels, std::min(pixels / most, max_rows));
    const PatchTiles tiles{ceil_div(y.pixels, down), round_up(ceil_div(x.pixels, across), step),
                           down, across};
    // A tile costs the cells that it reaches, and its sort, which takes as long if it is not full.
    const double cost = ((tiles.rows + 8.0) * (tiles.columns + 8) + 4 * pixels) * down * across;
    if (cost < least) best = tiles, least = cost;
  }
  return best;
}

// In shared memory, for a block of kThreads that each have kEach points at a time.
//
// The low half of a record's source is the caller's. The high half is the column in its bin, or of
// a stray a bit for each corner that is in the image.
template <int kThreads, int kEach>
class SortedPoints {
 public:
  static constexpr int kPoints = kThreads * kEach, kWarps = kThreads / 32, kOutside = -1;

  struct Unsorted {
    Position<float> at;
    float weight;
    int source;
    bool single;  // whether to make it a stray wherever it lands
  };

  // A warp's records, which begin with a step, and how many strays the block has.
  struct WarpRecords {
    int begin, end, strays;
  };

  Record<float> records[kPoints + 1];  // strays count down from kPoints; the last has no weight
  // Of a step's first record, its bin << 16 | where that ends. Of a stray, its upper left cell.
  int tags[kPoints + 1];

  // Call this before the first sort. A barrier must follow.
  __device__ __forceinline__ void prepare() {
    clear();
    if (threadIdx.x == 0) records[kPoints] = {0, 0, 0, 16 << 16};  // in no column, with no corner
  }

  // Finds the places of the points' records, or kOutside. Those in bins have their weights
  // multiplied by `factor`. The block must call this, and a barrier must come before the next call.
  __device__ __forceinline__ WarpRecords sort(const Patch& patch, const Unsorted (&points)[kEach],
                                              float factor, int (&places)[kEach]) {
    int* counts = reinterpret_cast<int*>(counts_);
    int bins[kEach], columns[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const Position<float>& at = points[i].at;
      const unsigned row = at.y.cell - patch.top, x = at.x.cell - patch.left;
      const bool near = (row < Patch::kRows - 1) & (x < Patch::kSpans * Patch::kColumns);
      const int span = x * ceil_div(1 << 16, Patch::kColumns) >> 16;
      columns[i] = x - span * Patch::kColumns;
      bins[i] = near & !points[i].single ? span * Patch::kRows + row : Patch::kBins;
      places[i] = at.touches(patch.height, patch.width) ? atomicAdd(counts + bins[i], 1) : kOutside;
    }
    __syncthreads();
    if (threadIdx.x < kScanners) scan();
    if (threadIdx.x <= kWarps) starts_[threadIdx.x] = kPoints;
    __syncthreads();
    const int binned = taken_ & 0xffff, strays = counts[Patch::kBins];
    // Each warp gets steps that cost about the same, and none is passed over.
    const float warps_per_cost =
        __fdividef(1, fmaxf((taken_ >> 16) * (1.001f / kWarps), kBinCost + 2));
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (places[i] == kOutside) continue;
      const Position<float>& at = points[i].at;
      const auto record = [&](float x, float weight, int high) {
        return Record<float>{x, weight * (1 - at.y.fraction), weight * at.y.fraction,
                             points[i].source | high << 16};
      };
      if (bins[i] < Patch::kBins) {
        const unsigned before = counts[bins[i]], rank = places[i];
        places[i] += before & 0xffff;
        records[places[i]] =
            record(columns[i] + at.x.fraction, points[i].weight * factor, columns[i]);
        if (rank % 8 > 0) continue;
        tags[places[i]] = bins[i] << 16 | counts[bins[i] + 1] & 0xffff;
        const int cost = (before >> 16) + kBinCost + rank / 8,
                  previous = cost - 1 - (rank ? 0 : kBinCost);
        const int warp = __float2int_rd(cost * warps_per_cost);
        if (warp > __float2int_rd(previous * warps_per_cost)) starts_[warp] = places[i];
      } else {
        const Image<void> image{nullptr, patch.height, patch.width};
        int corners = 0;
#pragma unroll
        for (int corner = 0; corner < 4; ++corner) corners |= image.has(at, corner) << corner;
        places[i] = kPoints - 1 - places[i];
        records[places[i]] = record(at.x.fraction, points[i].weight, corners);
        tags[places[i]] = at.y.cell * patch.width + at.x.cell;
      }
    }
    __syncthreads();
    clear();
    const int* mine = starts_ + threadIdx.x / 32;
    return {ptx::uniform(mine[0]), ptx::uniform(min(mine[1], binned)), ptx::uniform(strays)};
  }

 private:
  static constexpr int kBinCost = 1;  // in steps
  static constexpr int kScanners = Patch::kBins / 4;
  static_assert(kPoints < 1 << 12 && kThreads > kScanners);

  __device__ __forceinline__ void clear() {
    if (threadIdx.x <= kScanners) counts_[threadIdx.x] = {};
    if (threadIdx.x == 0) taken_ = 0;
  }

  // Turns each count into the cost << 16 | the records before its bin. A warp scans whole spans, so
  // the warps may reserve their ranges of records in any order.
  __device__ __forceinline__ void scan() {
    Vector<int, 4> bins = counts_[threadIdx.x];
    int mine = 0;
#pragma unroll
    for (int& bin : bins.value) {
      const unsigned count = bin;
      bin = mine;
      mine += count ? count | (ceil_div(count, 8) + kBinCost) << 16 : 0;
    }
    const int end = warp_prefix(mine);
    const int taken = threadIdx.x % 32 == 31 ? atomicAdd(&taken_, end) : 0;
    const int before = __shfl_sync(~0u, taken, 31) + end - mine;
#pragma unroll
    for (int& bin : bins.value) bin += before;
    counts_[threadIdx.x] = bins;
  }

  Vector<int, 4> counts_[kScanners + 1];  // the bins', and then that of the strays
  int taken_;
  int starts_[kWarps + 1];
};

}  // namespace matchops::scatter
