// Points sorted by where they land, which is how scatter.cuh's two halves meet.
//
// A row of bins holds the points whose upper corners are in one row of the image, from row -1 on.
// Along it, the image is cut into spans of 8 columns. The points that straddle the left end of a
// span have one bin, and those within the span the next, so all that touch a span are in three
// bins that follow each other, and no point is stored twice.
#pragma once

#include "common/bilinear.h"
#include "common/scatter/sorting.cuh"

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

// Writes the slice's part of job.to.
void sum_bins(const Context& context, const Job& job, const Slice& slice, const Bins& bins);

}  // namespace matchops::scatter
