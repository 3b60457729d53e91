// What a warp makes of one span of a row of bins.
//
// Those points touch 2 x 8 cells, so eight of them at a time are a tensor-core product of their
// shares of these cells with their sources' channels.
#pragma once

#include "common/mma.cuh"
#include "common/scatter/bins.cuh"
#include "common/vector.cuh"

namespace matchops::scatter {

// Records [begin, end), of which those from `next_span` on count x from the span to the right.
struct Range {
  int begin, next_span, end;
};

// The run of a source that a column of the tensor cores' result holds. A lane gets columns 2 i and
// 2 i + 1. With `kApart` and long runs those are runs i and i + 4, so that four lanes write whole
// sectors with each instruction.
template <int kRun, bool kApart>
__device__ __forceinline__ int run_of_column(int column) {
  return kApart && kRun >= 4 ? column / 2 + column % 2 * 4 : column;
}

// The records, and eight runs of kRun channels of the sources that they name.
template <class T, int kRun>
struct Sources {
  const Record<Wide<T>>* records;
  const T* data;
  int pitch;
  int channels;  // that exist from `data` on

  // The first channel of a column's run.
  static __device__ __forceinline__ int channel(int column) {
    return run_of_column<kRun, kRun * sizeof(T) == 16>(column) * kRun;
  }

  // A run that is past the last channel reads the first again, and is never written.
  __device__ __forceinline__ const T* run(int column) const {
    return data + (channel(column) < channels ? channel(column) : 0);
  }

  // One of the first 32 records for each lane. Past the end it has no weight.
  __device__ __forceinline__ Record<Wide<T>> fetch(const Range& range) const {
    const int at = range.begin + threadIdx.x % 32;
    Record<Wide<T>> record{};
    if (at < range.end) record = records[at];
    return record;
  }
};

// TF32 holds half values exactly, and shares well enough if their weights have this factor, which
// makes its truncation round.
template <class T>
constexpr float kRounding = std::is_same_v<T, float> ? 1 : 1 + 0x1.7p-12f;

// Lane l brings points l % 4 and l % 4 + 4, with run l / 4 of their sources. Its sums are those of
// `column` l / 4 in runs 2 * (l % 4) and the next, as [channel of a run][2 * row + run].
template <class T, int kRun>
__device__ __forceinline__ void add_eight_points(float (&sums)[kRun][4],
                                                 const Record<float> (&points)[2],
                                                 const Packed<T, kRun>& first,
                                                 const Packed<T, kRun>& second, float column) {
  uint32_t words[4];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float share = __saturatef(1 - fabsf(points[i].x - column));
    words[2 * i] = bit_cast<uint32_t>(share * points[i].top);
    words[2 * i + 1] = bit_cast<uint32_t>(share * points[i].bottom);
  }
  const mma::Left<float> shares(words);
#pragma unroll
  for (int c = 0; c < kRun; ++c) {
    const auto b0 = bit_cast<uint32_t>(first[c]), b1 = bit_cast<uint32_t>(second[c]);
    shares.multiply(sums[c], b0, b1);
    if constexpr (std::is_same_v<T, float>) shares.correct(sums[c], b0, b1);
  }
}

// Lane l has column l / 4 of both rows, and runs 2 * (l % 4) and the next.
template <class T, int kRun>
class RowSums {
  using W = Wide<T>;
  using Run = Packed<T, kRun>;

 public:
  // `ahead` comes as sources.fetch(range), and is left as sources.fetch(next).
  template <bool kTensorCores>
  static __device__ __forceinline__ RowSums over(const Sources<T, kRun>& sources,
                                                 const Range& range, const Range& next,
                                                 Record<W>& ahead) {
    RowSums sums;
    if constexpr (kTensorCores) {
      sums.add_on_tensor_cores(sources, range, next, ahead);
      // On the tensor cores a share of zero spreads a NaN or an infinity to the whole span.
      float finite_check = 0;  // sums 0 * x, which is NaN if any x is not finite
#pragma unroll
      for (int i = 0; i < 4 * kRun; ++i) finite_check += 0 * sums.of_[i / 4][i % 4];
      if (__all_sync(~0u, finite_check == 0)) return sums;
      sums = {};
    }
    sums.add_singly(sources, range);
    return sums;
  }

  __device__ __forceinline__ W top(int channel) const {
    return of_[channel % kRun][channel / kRun];
  }
  __device__ __forceinline__ W bottom(int channel) const {
    return of_[channel % kRun][2 + channel / kRun];
  }

 private:
  __device__ __forceinline__ void add_singly(const Sources<T, kRun>& sources, const Range& range) {
    const int lane = threadIdx.x % 32;
#pragma unroll 1
    for (int at = range.begin; at < range.end; ++at) {
      const Record<W> record = sources.records[at];
      const W distance = record.x + W((at >= range.next_span) * kSpan - lane / 4);
      if (!(distance >= -1 && distance < 1)) continue;
      const W share = 1 - fabs(distance);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const Run run =
            Run::load(stepped(sources.run(2 * (lane % 4) + i), record.source, sources.pitch));
#pragma unroll
        for (int c = 0; c < kRun; ++c) {
          of_[c][i] += share * record.top * run[c];
          of_[c][2 + i] += share * record.bottom * run[c];
        }
      }
    }
  }

  __device__ __forceinline__ void add_on_tensor_cores(const Sources<T, kRun>& sources, Range range,
                                                      const Range& next, Record<W>& ahead) {
    const int lane = threadIdx.x % 32;
    const T* from = sources.run(lane / 4);
#pragma unroll 1
    for (int left = 33; left > 32;) {
      const Record<W> mine{range.begin + lane < range.next_span ? ahead.x : ahead.x + kSpan,
                           ahead.top * kRounding<T>, ahead.bottom * kRounding<T>, ahead.source};
      left = range.end - range.begin;
      range.begin += 32;
      ahead = sources.fetch(left > 32 ? range : next);
      if (left > 24) {
        multiply<4>(mine, from, sources.pitch);
      } else if (left > 16) {
        multiply<3>(mine, from, sources.pitch);
      } else if (left > 8) {
        multiply<2>(mine, from, sources.pitch);
      } else if (left > 0) {
        multiply<1>(mine, from, sources.pitch);
      }
    }
  }

  // Adds the records of the first 8 * kSteps lanes. With no branch between them, all the loads
  // start before the first product.
  template <int kSteps>
  __device__ __forceinline__ void multiply(const Record<W>& mine, const T* from, int pitch) {
    const int lane = threadIdx.x % 32;
    Run runs[2 * kSteps];
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      runs[i] = Run::load(stepped(from, __shfl_sync(~0u, mine.source, 4 * i + lane % 4), pitch));
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      Record<W> points[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int owner = 8 * step + 4 * i + lane % 4;
        points[i] = {__shfl_sync(~0u, mine.x, owner), __shfl_sync(~0u, mine.top, owner),
                     __shfl_sync(~0u, mine.bottom, owner)};
      }
      add_eight_points(of_, points, runs[2 * step], runs[2 * step + 1], float(lane / 4));
    }
  }

  W of_[kRun][4] = {};  // as add_eight_points has them
};

}  // namespace matchops::scatter
