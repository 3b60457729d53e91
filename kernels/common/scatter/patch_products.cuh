// What a block makes of patch.cuh's points, for 8, 16 or 32 channels whose sources are in shared
// memory.
//
// It takes two products of a step's 8 points with the 2 x 8 cells of its bin: the scatter of the
// sources into the cells, and the dot products of the sources with the cells. Each warp walks down
// its share of the bins, and adds a row of cells to global memory once it has passed it.
#pragma once

#include "common/scatter/patch.cuh"
#include "common/scatter/row_sums.cuh"

namespace matchops::scatter {

// On the tensor cores a share of zero would spread such a number to cells that it does not touch,
// so its points must be strays. Numbers just under the largest float count too, as they may round
// up to infinity.
__device__ __forceinline__ bool is_non_finite(float number) { return !(fabsf(number) < 1e38f); }

// Rows of channels. Each has its vectors in another order, so that rows meet in fewer banks.
template <class T, int kRows, int kRowChannels>
struct alignas(128) StagedSources {
  static constexpr int kChannels = kRowChannels, kRowBytes = kChannels * sizeof(T);
  static_assert(kRows * kRowBytes <= 1 << 16);

  char bytes[kRows * kRowBytes];

  // The value of Record::source that stands for a row.
  static __device__ __forceinline__ int source(unsigned row) {
    return row * kRowBytes | row * kRowBytes / 8 & (kRowBytes - 16);
  }

  template <int kSize>
  __device__ __forceinline__ Packed<T, kSize>& at(int source, int byte) {
    return *reinterpret_cast<Packed<T, kSize>*>(bytes + (source & 0xffff ^ byte));
  }
};

template <class T, class Sorted, class Staged>
class PatchProducts {
 public:
  // Both images have the patch's size, and `channels` of the staged ones. The sources' shares are
  // added to `sums`, for which the weights in bins must have kRounding. Unless `values` is null,
  // each record is replaced by its source's products with its corners there; that needs rows of 32
  // bytes.
  static __device__ __forceinline__ void run(Sorted& sorted, Staged& staged, const Patch& patch,
                                             const typename Sorted::WarpRecords& share, float* sums,
                                             const T* values, int pitch, int channels) {
    PatchProducts products(sorted, staged, patch, sums, values, pitch, channels);
    values ? products.walk_bins<Staged::kChannels == 32>(share.begin, share.end)
           : products.walk_bins<false>(share.begin, share.end);
    products.walk_strays(share.strays);
  }

  // A point's products with its four corners, valid after `run` and a barrier. Corners outside the
  // image give zero.
  static __device__ __forceinline__ Vector<float, 4> dots_of(const Sorted& sorted, int place) {
    const Record<float> dots = sorted.records[place];
    return {dots.x, dots.bottom, dots.top, bit_cast<float>(dots.source)};
  }

 private:
  static constexpr int kRun = Staged::kChannels / 8;  // a source is eight runs of channels
  static constexpr int kVector = 16 / sizeof(T), kVectors = 8 / kVector;  // of a lane

  // Lane l has vector l % 4, and for float the one 4 later, of column l / 4 in both rows.
  struct CellOperands {
    uint32_t words[kVectors][2][4];
    bool valid[kVectors][2];

    // Selecting also puts the words side by side. The assembler would move them at every step.
    __device__ __forceinline__ mma::Left<T> part(int vector, int half) const {
      const auto word = [&](int row, int i) {
        return valid[vector][row] ? words[vector][row][2 * half + i] : 0;
      };
      return mma::Left<T>({word(0, 0), word(1, 0), word(0, 1), word(1, 1)});
    }
  };

  __device__ __forceinline__ PatchProducts(Sorted& sorted, Staged& staged, const Patch& patch,
                                           float* sums, const T* values, int pitch, int channels)
      : sorted_(sorted),
        staged_(staged),
        patch_(patch),
        sums_(sums),
        values_(values),
        pitch_(pitch),
        channels_(channels),
        column_(ptx::pinned(threadIdx.x % 32 / 4)),
        part_(ptx::pinned(threadIdx.x % 4)) {}

  template <bool kDots>
  __device__ __forceinline__ void walk_bins(int first, int end) {
    if (first >= end) return;
    float* const sums = ptx::pinned(sums_ + min(2 * kRun, 4) * part_);
    const T* values[kVectors];
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const int channel = part_ * kVector + 16 * v;
      values[v] = ptx::pinned(values_ + (channel < channels_ ? channel : 0));
    }
    int tag = ptx::uniform(sorted_.tags[first]);
#pragma unroll 1
    while (first < end) {
      const int bin = tag >> 16, last = min(tag & 0xffff, end);
      tag = ptx::uniform(last < end ? sorted_.tags[last] : -1);
      const int y = patch_.y(bin), x = patch_.x(bin) + column_, cell = y * patch_.width + x;
      const bool valid[2] = {inside(y, patch_.height) && inside(x, patch_.width),
                             inside(y + 1, patch_.height) && inside(x, patch_.width)};
      // These loads complete while the points are being scattered.
      CellOperands cells;
#pragma unroll
      for (int i = 0; i < 2 * kVectors; ++i) {
        const int row = i % 2, v = i / 2;
        const bool has = part_ * kVector + 16 * v < channels_;
        cells.valid[v][row] = valid[row] && has;
        if constexpr (kDots) {
          ptx::load_words(cells.words[v][row],
                          stepped(values[v], valid[row] ? cell + row * patch_.width : 0, pitch_));
        }
      }
      add_steps(first, last);
      finish_row(valid[0], stepped(sums, cell, pitch_));
      if (tag >> 16 != bin + 1) finish_row(valid[1], stepped(sums, cell + patch_.width, pitch_));
      if constexpr (kDots) multiply_steps(first, last, cells);
      first = last;
    }
  }

  // Past `last` it is the record without a weight. Both count in bytes.
  __device__ __forceinline__ const Record<float>& record(int at, int last) const {
    const char* all = reinterpret_cast<const char*>(sorted_.records);
    return *reinterpret_cast<const Record<float>*>(all + (at < last ? at : 16 * Sorted::kPoints));
  }

  __device__ __forceinline__ void add_steps(int first, int last) {
    const int run = ptx::opaque(run_of_column<kRun, true>(column_) * kRun * sizeof(T));
    const float column = column_;
    int at = 16 * (first + part_);
#pragma unroll 1
    do {
      const Record<float> points[2] = {record(at, 16 * last), record(at + 16 * 4, 16 * last)};
      const Packed<T, kRun> one = staged_.template at<kRun>(points[0].source, run),
                            other = staged_.template at<kRun>(points[1].source, run);
      add_eight_points(rows_, points, one, other, column);
      at += 16 * 8;
    } while ((first += 8) < last);
  }

  // Adds the upper row to global memory, and moves the lower one up.
  __device__ __forceinline__ void finish_row(bool valid, float* cell) {
    constexpr int kCount = kRun > 1 ? 4 : 2;  // the channels of one atomic
#pragma unroll
    for (int first = 0; first < 2 * kRun; first += kCount) {
      float sums[kCount];
      uint32_t any = 0;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        float* upper = rows_[(first + i) % kRun] + (first + i) / kRun;
        any |= bit_cast<uint32_t>(sums[i] = upper[0]);
        upper[0] = upper[2], upper[2] = 0;
      }
      const bool wanted = valid && any && kCount * part_ + 4 * first < channels_;
      if constexpr (kCount == 4) {
        ptx::add_if(wanted, cell + 4 * first, sums[0], sums[1], sums[2], sums[3]);
      } else {
        ptx::add_if(wanted, cell, sums[0], sums[1]);
      }
    }
  }

  __device__ __forceinline__ void multiply_steps(int first, int last,
                                                 const CellOperands& cells) const {
    const mma::Left<T> parts[4] = {cells.part(0, 0), cells.part(0, 1), cells.part(kVectors - 1, 0),
                                   cells.part(kVectors - 1, 1)};
    const int vector = ptx::opaque(16 * part_), holder = ptx::opaque(8 * part_);
    int at = 16 * (first + column_), to = 16 * (first + 2 * part_);
#pragma unroll 1
    do {
      const int source = record(at, 16 * last).source;
      float dots[4] = {};
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        const auto words =
            bit_cast<Vector<uint32_t, 4>>(staged_.template at<kVector>(source, vector + 64 * v));
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          parts[2 * v + i].multiply(dots, words.value[2 * i], words.value[2 * i + 1]);
          parts[2 * v + i].correct(dots, words.value[2 * i], words.value[2 * i + 1]);
        }
      }
      __syncwarp();
      // This lane has its column's products with two of the points.
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const unsigned right = column_ - (__shfl_sync(~0u, source, holder + 4 * i) >> 16);
        char* pair = reinterpret_cast<char*>(sorted_.records) + to + 16 * i + 8 * right;
        if (right < 2)
          store(reinterpret_cast<float*>(pair), Vector<float, 2>{dots[i], dots[2 + i]});
      }
      at += 16 * 8, to += 16 * 8;
    } while ((first += 8) < last);
  }

  // A stray has a lane for each four channels, and does not use the tensor cores.
  __device__ __forceinline__ void walk_strays(int count) const {
    constexpr int kLanes = Staged::kChannels / 4;
    const int lane = threadIdx.x % 32, channel = lane % kLanes * 4;
#pragma unroll 1
    for (int index = threadIdx.x / kLanes; index - lane / kLanes < count;
         index += 32 / kLanes * Sorted::kWarps) {
      const int place = Sorted::kPoints - (index < count ? 1 + index : 0);
      const Record<float> point = sorted_.records[place];
      const Packed<T, 4> run = staged_.template at<4>(point.source, channel * sizeof(T));
      const int first = sorted_.tags[place], corners = channel < channels_ ? point.source >> 16 : 0;
      float dots[4] = {};
      Packed<T, 4> values[4] = {};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int cell = first + i / 2 * patch_.width + i % 2;
        const float share = (i / 2 ? point.bottom : point.top) * (i % 2 ? point.x : 1 - point.x);
        if (!(corners >> i & 1)) continue;
        if (values_) values[i] = values[i].load(stepped(values_ + channel, cell, pitch_));
        ptx::add_if(true, stepped(sums_ + channel, cell, pitch_), share * run[0], share * run[1],
                    share * run[2], share * run[3]);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
#pragma unroll
        for (int c = 0; c < 4; ++c) dots[i] += values[i][c] * run[c];
        dots[i] = lanes_sum<kLanes>(corners >> i & 1 ? dots[i] : 0);
      }
      __syncwarp();
      if (index < count && channel == 0) {
        sorted_.records[place] = {dots[0], dots[2], dots[1], bit_cast<int>(dots[3])};
      }
    }
  }

  Sorted& sorted_;
  Staged& staged_;
  const Patch patch_;
  float* const sums_;
  const T* const values_;
  const int pitch_, channels_;
  const unsigned column_, part_;  // of this lane: l / 4 and l % 4
  float rows_[kRun][4] = {};      // as add_eight_points has them
};

}  // namespace matchops::scatter
