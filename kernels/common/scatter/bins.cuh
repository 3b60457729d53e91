// Points sorted by where they land, which is how scatter.cuh's two halves meet.
//
// A row of bins holds the points whose upper corners are in one row of the image, from row -1 on.
// Along it, the image is cut into spans of 8 columns. The points that straddle the left end of a
// span have one bin, and those within the span the next, so all that touch a span are in three
// bins that follow each other, and no point is stored twice.
//
//   column x of the left corners   -1 | 0 ... 6 | 7 | 8 ... 14 | 15 | ...
//   bin in its row                  1 |    2    | 3 |    4     |  5 |       (bin 0 is empty)
//   span 0, cells 0 to 7, reads    [----------------]
//   span 1, cells 8 to 15, reads                [-------------------]
#pragma once

#include "common/bilinear.h"
#include "common/launch.cuh"

namespace matchops::scatter {

constexpr int kSpan = 8;

// What to compute. A plane is one group of one sample, and has one image or several: its layers.
struct Job {
  int64_t samples;
  int groups, channels;  // `channels` is per group
  int sources, cells;    // of a sample
  int points;            // of a plane, at most 2^30; each layer has room for as many
  int batches;           // of a layer
  DType dtype;
  const void* from;  // [samples, sources, groups, channels]
  void* to;          // [samples, cells, groups, channels]; all of it is written
  bool deterministic;
  int64_t scratch_bytes;  // is exceeded only if a single plane needs more
};

constexpr int kPatchBins = 1024;  // the bins that a block counts in shared memory
constexpr int kMaxBandRows = 31;
// The most points that a warp sums in one go. Tensor cores truncate as they add, a bias that float
// would see in much longer sums.
constexpr int kMaxWarpPoints = 512;
// The warps that share a dense band, which is one with more than kMaxWarpPoints points in a row.
constexpr int kDenseBandWarps = 16;

// What summing costs, in points: a row of a span takes about as long as kRowPoints of them.
constexpr int kRowPoints = 32;

inline int64_t effort(const Job& job) {
  return job.points + int64_t{job.cells} * kRowPoints / kSpan;
}

struct Layer {
  int height, width;
  int first_cell = 0, first_bin = 0, first_band = 0;  // within its plane
  // It has height + 1 rows of so many bins. The first of each is empty, and so says where the row
  // begins.
  int per_row;
  Divisor spans, span_bands;  // the spans of a row, and the bands of each span
  int band_rows = 0;
  Divisor patch_columns;
  int patch_rows;

  MATCHOPS_INLINE Layer(int height, int width, int most_patch_columns)
      : height(height),
        width(width),
        per_row(bins_across(width)),
        spans(per_row > 2 ? per_row / 2 - 1 : 1) {
    const bool whole_rows = bins() <= kPatchBins || per_row <= most_patch_columns;
    patch_columns = Divisor(whole_rows ? per_row : most_patch_columns);
    patch_rows = kPatchBins / patch_columns.value;
  }

  static MATCHOPS_INLINE int bins_across(int width) { return 2 * ceil_div(width, kSpan) + 2; }

  MATCHOPS_INLINE int bins() const { return (height + 1) * per_row; }
  MATCHOPS_INLINE int bands() const { return height && width ? spans.value * span_bands.value : 0; }

  MATCHOPS_INLINE void cut_into_bands(int rows) {
    band_rows = rows;
    span_bands = Divisor(height ? ceil_div(height, rows) : 1);
  }

  // The first bin for the points whose upper corners are in row y.
  MATCHOPS_INLINE int row(int y) const { return first_bin + (y + 1) * per_row; }

  // The bin within a row of the points whose left corners are in column x.
  static MATCHOPS_INLINE int column(int x) {
    const unsigned right = x + 1;
    return 1 + right / kSpan + ceil_div(right, kSpan);
  }
};

// A plane's layers are one of these two.
struct OneLayer {
  static constexpr bool kInMemory = false;

  Layer only;
  int per_plane;  // bins

  // A patch has an odd number of columns, which avoids bank conflicts.
  OneLayer(int height, int width) : only(height, width, 19), per_plane(only.bins()) {}

  MATCHOPS_INLINE int count() const { return 1; }
  MATCHOPS_INLINE int peel(int&) const { return 0; }
  MATCHOPS_INLINE const Layer& operator[](int) const { return only; }
};

// For sizes that the host need not know. layers.cuh makes it.
struct LayerTable {
  static constexpr bool kInMemory = true;

  const Layer* table;  // has one more entry, which says where the others end
  Divisor layers;
  int per_plane;    // at least as many bins as there are
  int band_points;  // about so many make a band, and twice as many a dense one

  MATCHOPS_INLINE int count() const { return layers.value; }
  MATCHOPS_INLINE int peel(int& index) const { return layers.peel(index); }
  MATCHOPS_INLINE Layer operator[](int layer) const { return table[layer]; }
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

struct PointBins {
  int* ends;  // [planes][per_plane], the index in `records` at which each bin ends
  void* records;
};

// These write the slice's part of job.to.
void sum_bins(const Context& context, const Job& job, const Slice& slice, const PointBins& bins,
              const OneLayer& layers);
void sum_bins(const Context& context, const Job& job, const Slice& slice, const PointBins& bins,
              const LayerTable& layers);

}  // namespace matchops::scatter
