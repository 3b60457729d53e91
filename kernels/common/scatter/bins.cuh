// Points sorted by where they land, which is how scatter.cuh's two halves meet.
//
// A row of bins holds the points whose upper corners are in one row of the image, from row -1 on.
// Along it, the image is cut into spans of 8 columns. The points that straddle the left end of a
// span have one bin, and those within the span the next, so all that touch a span are in three
// bins that follow each other, and no point is stored twice.
#pragma once

#include "common/bilinear.h"
#include "common/launch.cuh"

namespace matchops::scatter {

constexpr int kSpan = 8;

// What to compute. A plane is one group of one sample.
struct Job {
  int64_t samples;
  int groups, channels;  // the latter of one group
  int sources;           // of a sample
  int points;            // of a plane, at most 2^30
  int batches;           // of a plane
  int height, width;
  DType dtype;
  const void* from;  // [samples, sources, groups, channels]
  void* to;          // [samples, height, width, groups, channels]; all of it is written
  bool deterministic;
  int64_t scratch_bytes;  // is exceeded only if a single plane needs more
};

template <class W>
struct alignas(16) Record {
  W x;            // from the start of its span, in [-1, 7]
  W top, bottom;  // the weight, divided between the two rows
  int source;
};

// The planes that are sorted together: some whole samples, or some groups of one.
struct Slice {
  int64_t first_sample;
  int first_group;
  int samples;
  Divisor groups;

  MATCHOPS_INLINE int planes() const { return samples * groups.value; }
};

struct Bins {
  // [planes][height + 1][per_row], the index in `records` at which each bin ends. The first bin of
  // each row is empty, and so says where the row begins.
  int* ends;
  void* records;
  int height, per_row;

  Bins(int height, int width) : height(height), per_row(2 * ceil_div(width, kSpan) + 2) {}

  MATCHOPS_INLINE int per_plane() const { return (height + 1) * per_row; }

  // For the points whose upper corners are in row y.
  MATCHOPS_INLINE int row(int plane, int y) const {
    return (plane * (height + 1) + y + 1) * per_row;
  }

  // Within a row, for the points whose left corners are in column x.
  static MATCHOPS_INLINE int column(int x) {
    const unsigned right = x + 1;
    return 1 + right / kSpan + ceil_div(right, kSpan);
  }
};

// Turns the count of each bin into its beginning. Plane p gets the records from p * points on, and
// needs a zero in taken[p].
void counts_to_beginnings(const Context& context, const Bins& bins, int planes, int points,
                          int* taken);

// places[i] = counts[bins[i]]++, where that is not -1. The lanes that agree with the first share
// one atomic, which is all that points that collide need. The whole warp must call this.
template <int kCount>
__device__ __forceinline__ void take_places(int (&places)[kCount], int* counts,
                                            const int (&bins)[kCount]) {
  const unsigned before = (1u << threadIdx.x % 32) - 1;
  unsigned followers[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int leader = __ffs(__ballot_sync(~0u, bins[i] >= 0)) - 1;
    const bool follows = bins[i] == __shfl_sync(~0u, bins[i], leader & 31);
    const unsigned all = __ballot_sync(~0u, follows);
    followers[i] = follows ? all : before + 1;
    places[i] = 0;
    if (bins[i] >= 0 && !(followers[i] & before))
      places[i] = atomicAdd(counts + bins[i], __popc(followers[i]));
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    places[i] =
        __shfl_sync(~0u, places[i], __ffs(followers[i]) - 1) + __popc(followers[i] & before);
  }
}

// Four arrays with an entry for each point.
struct SortBuffers {
  int *bins, *spare_bins, *points, *spare_points;
};

// Sorts `points` by `bins`, keeping the order within a bin, and fills in `ends`. Entries of
// bin_count go last and belong to no bin. Returns whichever of the arrays holds the sorted points.
const int* sort_points(const Context& context, const SortBuffers& buffers, int count, int* ends,
                       int bin_count);

// Writes the slice's part of job.to.
void sum_bins(const Context& context, const Job& job, const Slice& slice, const Bins& bins);

}  // namespace matchops::scatter
