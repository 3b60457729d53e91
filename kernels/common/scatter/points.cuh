// How an operator describes its points to the sorts.
//
// It cuts the points of a plane into job.batches batches of up to kBatch, a thread's work, and
// gives a type that has, for the device:
//   batch(sample, group, index): those points, as something with a `count` and a landing(i);
//   expected(index): a Cell near which they usually land;
//   single(sample, group, point): the Landing of one point.
// The sort is fastest if kThreads batches that follow each other land within some 50 x 70 cells.
#pragma once

#include "common/scatter/bins.cuh"

namespace matchops::scatter {

constexpr int kBatch = 8;
constexpr int kThreads = 256;

struct Cell {
  int y, x;
};

template <class W>
struct Landing {
  Position<W> at;  // may be outside
  W weight;
  int source;
  int point;  // its number in the plane, below job.points

  __device__ __forceinline__ Record<W> record() const {
    return {W(((at.x.cell + 1) & (kSpan - 1)) - 1) + at.x.fraction, weight * (1 - at.y.fraction),
            weight * at.y.fraction, source};
  }
};

// The arguments of a kernel that has a thread for each batch of a slice.
template <class Points>
struct Batches {
  Points points;
  Job job;
  Slice slice;
  Bins bins;
  Divisor chunks;  // blocks for each plane

  cuda::Grid grid(int shared_memory = 0) const {
    return {int64_t{slice.planes()} * chunks.value, kThreads, shared_memory};
  }

  struct Chunk {
    int64_t sample;
    int group, plane;
    int first;  // batch
  };

  // This block's. The groups of a sample come fastest, as their points share cache lines.
  __device__ __forceinline__ Chunk chunk() const {
    int sample = blockIdx.x;
    const int group = slice.groups.peel(sample), chunk = chunks.peel(sample);
    return {slice.first_sample + sample, slice.first_group + group,
            sample * slice.groups.value + group, chunk * kThreads};
  }
};

}  // namespace matchops::scatter
