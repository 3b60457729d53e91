// How an operator describes its points to the sorts.
//
// It cuts the points of a layer into job.batches batches of up to kBatch, a thread's work, and
// gives a type that has, for the device:
//   batch(plane, index): those points, as something with a `count` and a landing(i);
//   expected(plane, index): a Cell near which they usually land;
//   single(plane, point): the Landing of one point.
// The sort is fastest if kThreads batches that follow each other land within some 50 x 70 cells.
#pragma once

#include "common/scatter/bins.cuh"

namespace matchops::scatter {

constexpr int kBatch = 8;
constexpr int kThreads = 256;

struct Cell {
  int y, x;
};

// One layer of a plane.
struct Plane {
  int64_t sample;
  int group, layer;
  int height, width;
};

template <class W>
struct Landing {
  Position<W> at;  // may be outside
  W weight;
  int source;

  __device__ __forceinline__ Record<W> record() const {
    return {W(((at.x.cell + 1) & (kSpan - 1)) - 1) + at.x.fraction, weight * (1 - at.y.fraction),
            weight * at.y.fraction, source};
  }
};

// The arguments of a kernel that has a thread for each batch of a slice.
template <class Points, class Layers>
struct Batches {
  Points points;
  Layers layers;
  Job job;
  Slice slice;
  PointBins bins;
  Divisor chunks;  // blocks for each layer of a plane

  cuda::Grid grid(int shared_memory = 0) const {
    return {int64_t{slice.planes()} * layers.count() * chunks.value, kThreads, shared_memory};
  }

  struct BlockWork {
    Plane plane;
    Layer layer;
    int index;  // of the plane in the slice
    int first;  // batch
  };

  // This block's work. Layers and groups vary fastest, as their points share cache lines.
  __device__ __forceinline__ BlockWork chunk() const {
    if constexpr (Layers::kInMemory) ptx::await_previous_kernel();
    int sample = blockIdx.x;
    const int layer = layers.peel(sample), group = slice.groups.peel(sample),
              chunk = chunks.peel(sample);
    return {plane(sample, group, layer), layers[layer], sample * slice.groups.value + group,
            chunk * kThreads};
  }

  __device__ __forceinline__ Plane plane(int sample, int group, int layer) const {
    return {slice.first_sample + sample, slice.first_group + group, layer, layers[layer].height,
            layers[layer].width};
  }

  // The bin, numbered through the slice, of a point that touches its image.
  template <class W>
  __device__ __forceinline__ int bin(int plane_index, const Layer& layer,
                                     const Position<W>& at) const {
    return plane_index * layers.per_plane + layer.row(at.y.cell) + Layer::column(at.x.cell);
  }
};

}  // namespace matchops::scatter
