// Bins with many sources are summed ahead, in pieces, so that no cell's thread has much to do.
//
// Such a bin holds a multiple of kCrowd among its places in Bins::sources. Its first piece belongs to
// the first of these, and further pieces begin at the multiples of kPiece.
#pragma once

#include "splat/bins.cuh"
#include "splat/channels.cuh"

namespace matchops::splat {

constexpr int kCrowd = 32, kPiece = 1024;  // sources

template <class W, int kDims, int kChannels, bool kSoftmax>
struct Job {
  using Wide = W;
  using Sum = CellSum<W, kChannels, kSoftmax>;
  static constexpr int kAxes = kDims, kCorners = 1 << kDims, kQuads = kChannels / 4;

  Problem p;
  Bins bins;
  Divisor chunks;  // of kChannels
  Sum* pieces;     // [places / kCrowd][chunks][kCorners]

  static MATCHOPS_INLINE int64_t slots(int64_t sources) { return ceil_div(sources, kCrowd); }

  __device__ __forceinline__ Sum& piece(int place, int chunk, int corner) const {
    return pieces[(int64_t{place / kCrowd} * chunks.value + chunk) * kCorners + corner];
  }

  // Adds to `sum` what a bin gives to that corner of its sources, if it is crowded.
  __device__ __forceinline__ void add_crowd(Sum& sum, int bin, int chunk, int corner) const {
    const int begin = bins.ends[bin - 1], end = bins.ends[bin];
    if (end - begin < kCrowd) return;
#pragma unroll 1
    for (int place = round_up(begin, kCrowd); place < end; place = round_up(place + 1, kPiece)) {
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
#pragma unroll 2
  for (int at = begin + lane / J::kCorners; at < end; at += 32 / J::kCorners) {
    int index = job.bins.sources[at];
    const int source = job.bins.cells.peel(index);
    const int64_t sample = job.bins.first_sample + index;
    const auto shares = Shares<W, J::kAxes>::read(job.p, sample, source);
    Vector<W, 4> quads[J::kQuads];
    load_quads(quads, job.p, sample, chunk * 4 * J::kQuads, source);
    const W share = shares.share(corner);
    if (Sum::counts(share, shares.weight)) sum.add(share, shares.weight, flatten(quads).value);
  }
#pragma unroll 1
  for (int other = J::kCorners; other < 32; other *= 2) {
    Sum its;
    its.totals = {__shfl_xor_sync(~0u, sum.totals.weight, other), __shfl_xor_sync(~0u, sum.totals.top, other)};
#pragma unroll
    for (int c = 0; c < 4 * J::kQuads; ++c) its.sums[c] = __shfl_xor_sync(~0u, sum.sums[c], other);
    sum.merge(its);
  }
  if (lane < J::kCorners) job.piece(place, chunk, corner) = sum;
}

// A thread looks at one multiple of kCrowd, and its warp sums the pieces that its threads find.
template <class J>
__global__ void crowd_kernel(const __grid_constant__ J job) {
  const Bins& bins = job.bins;
  const int64_t slots = round_up(J::slots(bins.samples * job.p.cells), 32);
  cuda::for_each_item(slots, [&](int64_t slot) {
    const int place = int(slot) * kCrowd;
    int begin = 0, end = 0;
    if (place < bins.ends[bins.count() - 1]) {
      const int bin = bins.of_source<typename J::Wide, J::kAxes>(job.p, bins.sources[place]);
      const int first = bins.ends[bin - 1], last = bins.ends[bin];
      if (last - first >= kCrowd && (place - first < kCrowd || place % kPiece == 0)) {
        begin = place - first < kCrowd ? first : place;
        end = min(last, round_up(place + 1, kPiece));
      }
    }
    for (unsigned left = __ballot_sync(~0u, end > begin); left; left &= left - 1) {
      const auto its = [&](int mine) { return __shfl_sync(~0u, mine, __ffs(left) - 1); };
      for (int chunk = 0; chunk < job.chunks.value; ++chunk) {
        sum_piece(job, its(begin), its(end), its(place), chunk);
      }
    }
  });
}

}  // namespace matchops::splat
