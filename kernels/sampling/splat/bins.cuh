// The sources of some samples, sorted by the cell of their corner 0.
//
// So a cell's sources are in the 2^dims bins around it, and it can gather them: every cell has one
// writer, and knows its largest weight. Along each axis there is a bin for cell -1 too, and
// each row ends with an empty one, which says where the one before it ends.
#pragma once

#include "common/sort/sort_by_bin.cuh"
#include "sampling/splat/landing.h"

namespace matchops::splat {

constexpr int kLargeBin = sort::kMarkSpacing;  // sources in a bin

struct SourceBins {
  int64_t first_sample;
  int samples;
  int per_sample;
  Divisor cells;        // of a sample
  sort::Sorted sorted;  // the sources, numbered through the samples

  MATCHOPS_INLINE int count() const { return samples * per_sample; }

  template <int kDims>
  __device__ __forceinline__ int of_cell(const Problem& p, int sample,
                                         const int (&cell)[kDims]) const {
    int bin = 0;
    for (int axis = 0; axis < kDims; ++axis) {
      bin = bin * (p.size[axis].value + 1 + (axis == kDims - 1)) + cell[axis] + 1;
    }
    return sample * per_sample + bin;
  }

  // The bin of a source, or -1 if it touches no cell.
  template <class W, int kDims>
  __device__ __forceinline__ int of_source(const Problem& p, int index) const {
    const int source = cells.peel(index);
    W flow[kDims];
    p.flow.from(first_sample + index).read(flow, source);
    const TargetCell<kDims> landing(p, source, flow);
    return landing.touches ? of_cell(p, index, landing.cell) : -1;
  }
};

// Sorts the sources of some samples at a time.
class Sorter {
 public:
  Sorter(const Context& context, const Problem& problem) : context_(context), p_(problem) {}

  // Takes the scratch memory for up to so many samples.
  void take(Arena& arena, int samples);

  // Within a bin, the order is that of the sources in deterministic mode and otherwise arbitrary.
  SourceBins run(int64_t first_sample, int samples) const;

  static int bins_per_sample(const Problem& p) {
    int bins = 1;
    for (int axis = 0; axis < p.dims; ++axis) bins *= p.size[axis].value + 1 + (axis == p.dims - 1);
    return bins;
  }

 private:
  const Context& context_;
  const Problem& p_;
  sort::Buffers radix_;
  sort::CountingBuffers counting_;
};

}  // namespace matchops::splat
