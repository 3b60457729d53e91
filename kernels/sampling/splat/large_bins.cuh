// Bins with many sources are summed ahead, in pieces, so that no cell's thread has much to do.
//
// Such a bin holds a multiple of kLargeBin among its places in SourceBins::sources. Its first piece
// belongs to the first of these, and further pieces begin at the multiples of kPiece.
#pragma once

#include "sampling/splat/bins.cuh"
#include "sampling/splat/channels.cuh"

namespace matchops::splat {

constexpr int kPiece = 1024;  // sources
constexpr int kWarpSlots = 8;

template <class W, int kDims, int kChannels_, bool kSoftmax_>
struct ForwardJob {
  using Wide = W;
  using Sum = CellSum<W, kChannels_, kSoftmax_>;
  static constexpr bool kSoftmax = kSoftmax_;
  static constexpr int kAxes = kDims, kCorners = 1 << kDims, kChannels = kChannels_,
                       kQuads = ceil_div(kChannels, 4);

  ForwardParams p;
  SourceBins bins;
  Divisor chunks;  // of kChannels
  Sum* pieces;     // [places / kLargeBin][chunks][kCorners]

  static MATCHOPS_INLINE int64_t slots(int64_t sources) { return ceil_div(sources, kLargeBin); }

  MATCHOPS_INLINE int64_t large_bin_threads() const {
    return 32 * ceil_div(slots(bins.samples * p.cells), kWarpSlots);
  }

  __device__ __forceinline__ Sum& piece(int place, int chunk, int corner) const {
    return pieces[(int64_t{place / kLargeBin} * chunks.value + chunk) * kCorners + corner];
  }

  // Adds to `sum` what a bin gives to that corner of its sources, if it is large.
  __device__ __forceinline__ void add_large_bin(Sum& sum, int bin, int chunk, int corner) const {
    const int begin = bins.sorted.begins[bin], end = bins.sorted.begins[bin + 1];
    if (end - begin < kLargeBin) return;
    sum.merge(piece(round_up(begin, kLargeBin), chunk, corner));
#pragma unroll 2
    for (int place = round_up(round_up(begin, kLargeBin) + 1, kPiece); place < end;
         place += kPiece) {
      sum.merge(piece(place, chunk, corner));
    }
  }
};

// Each corner has some of the warp's lanes, which share out the sources [begin, end).
template <class J>
__device__ __forceinline__ void sum_piece(const J& job, int begin, int end, int place, int chunk) {
  using W = typename J::Wide;
  using Sum = typename J::Sum;
  const int lane = threadIdx.x % 32, corner = lane % J::kCorners;
  Sum sum;
  const int last = job.p.channels - 1;
#pragma unroll 1
  for (int first = begin; first < end; first += 32) {
    // A lane loads each source, and passes it on.
    int index = job.bins.sorted.points[min(first + lane, end - 1)];
    const int source = job.bins.cells.peel(index);
    const int64_t sample = job.bins.first_sample + index;
    Vector<W, 4> quads[J::kQuads];
    dispatch_narrower<W>(job.p.value.dtype, [&](auto type) {
#pragma unroll
      for (int q = 0; q < J::kQuads; ++q) {
        quads[q] = load_quad<false, decltype(type)>(job.p.value.from(sample),
                                                    4 * (chunk * J::kQuads + q), last, source);
      }
    });
    const auto mine = Shares<W, J::kAxes>::read(job.p, sample, source);
#pragma unroll 1
    for (int owner = lane / J::kCorners; owner < 32; owner += 32 / J::kCorners) {
      auto shares = mine;
      auto values = flatten(quads);
      const auto take = [&](W& number) { number = __shfl_sync(~0u, number, owner); };
      take(shares.weight);
      for (W& rest : shares.rest) take(rest);
#pragma unroll
      for (W& value : values.value) take(value);
      const W share = first + owner < end ? shares.share(corner) : 0;
      sum.add(Sum::part(share, shares.weight), shares.weight, values.value);
    }
  }
#pragma unroll 1
  for (int other = J::kCorners; other < 32; other *= 2) {
    Sum its;
    its.totals = {__shfl_xor_sync(~0u, sum.totals.weight, other),
                  __shfl_xor_sync(~0u, sum.totals.top, other)};
#pragma unroll
    for (int c = 0; c < J::kChannels; ++c) its.sums[c] = __shfl_xor_sync(~0u, sum.sums[c], other);
    sum.merge(its);
  }
  if (lane < J::kCorners) job.piece(place, chunk, corner) = sum;
}

// A warp looks at kWarpSlots multiples of kLargeBin, and sums the pieces that it finds there.
template <class J>
__global__ void large_bins_kernel(const __grid_constant__ J job) {
  const SourceBins& bins = job.bins;
  cuda::for_each_item(job.large_bin_threads(), [&](int64_t thread) {
    const int lane = threadIdx.x % 32, slot = int(thread / 32) * kWarpSlots + lane,
              place = slot * kLargeBin;
    int begin = 0, end = 0;
    const bool mine = lane < kWarpSlots && place < bins.samples * job.p.cells;
    const int bin = mine ? bins.sorted.bin_at_mark(slot) : -1;
    if (inside(bin, bins.count() - 1)) {
      const int first = bins.sorted.begins[bin], last = bins.sorted.begins[bin + 1];
      if (last - first >= kLargeBin && (place - first < kLargeBin || place % kPiece == 0)) {
        begin = place - first < kLargeBin ? first : place;
        end = min(last, round_up(place + 1, kPiece));
      }
    }
    for (unsigned left = __ballot_sync(~0u, end > begin); left; left &= left - 1) {
      const auto its = [&](int number) { return __shfl_sync(~0u, number, __ffs(left) - 1); };
      for (int chunk = 0; chunk < job.chunks.value; ++chunk) {
        sum_piece(job, its(begin), its(end), its(place), chunk);
      }
    }
  });
}

}  // namespace matchops::splat
