// How a block samples one chunk of one tile.
//
// First a thread for each point locates it, and leaves a record in shared memory. Then a thread for
// each 16 bytes of a slab reads its four corners through L1. The points of the next chunk are read
// while the tensor cores work on this one.
#pragma once

#include "sampling/deform_conv/products.cuh"
#include "sampling/shared/corners.cuh"

namespace matchops::deform_conv {

constexpr int kMostSlots = kChunk / 8;

struct alignas(16) Record {
  int cell;  // of the first corner, counted through the sample's parts
  float fraction_y, fraction_x;
  float mask;  // zero for a point that does not touch the image

  __device__ __forceinline__ Position<float> position() const {
    return {{0, fraction_y}, {0, fraction_x}};
  }
};

// A thread's points: one pixel of the tile, in up to kMost of the chunk's slabs.
template <class T, int kMost>
class Points {
 public:
  Pixel pixel{};

  // Whether this thread has any. That is the same for its whole warp.
  static __device__ __forceinline__ bool any(const Tiling& t) {
    return threadIdx.x < t.slots() * kTile;
  }

  // Calls body(i, slot) for each.
  template <class Body>
  static __device__ __forceinline__ void for_each(const Tiling& t, Body&& body) {
#pragma unroll
    for (int i = 0; i < kMost; ++i) {
      const int slot = (threadIdx.x + i * blockDim.x) / kTile;
      if (slot >= t.slots()) break;
      body(i, slot);
    }
  }

  // Starts the loads. `slabs` are those of the chunk.
  __device__ __forceinline__ void fetch(const Problem& p, const Tiling& t, int64_t sample, int tile,
                                        const SlabPoint* slabs) {
    if (!any(t)) return;
    pixel = t.pixel(tile, threadIdx.x % kTile);
    int numbers[kMost];
#pragma unroll
    for (int i = 0; i < kMost; ++i) {
      numbers[i] = slabs[(threadIdx.x + i * blockDim.x) / kTile & (t.slots() - 1)].number;
    }
    dispatch_same_or_wide<T>(p.offset.dtype, [&](auto type) {
      using P = decltype(type);
      const P* offsets = p.offset.at<P>(sample, 0, pixel.y, pixel.x);
      const P* masks = p.mask.at<P>(sample, 0, pixel.y, pixel.x);
      for_each(t, [&](int i, int) {
        const P* pair = stepped(offsets, 2 * numbers[i], int(p.offset.channel));
        bits_[i][0] = ptx::load_if<P>(true, pair);
        bits_[i][1] = ptx::load_if<P>(true, pair + p.offset.channel);
        bits_[i][2] = ptx::load_if<P>(p.mask.data, stepped(masks, numbers[i], int(p.mask.channel)));
      });
    });
  }

  __device__ __forceinline__ void publish(const Problem& p, const Tiling& t, const SlabPoint* slabs,
                                          Record* records) const {
    const int top = pixel.y * p.y.stride, left = pixel.x * p.x.stride;
    for_each(t, [&](int i, int slot) {
      const SlabPoint slab = slabs[slot];
      const Position<float> at{coordinate(top + slab.y, number(p, i, 0)),
                               coordinate(left + slab.x, number(p, i, 1))};
      const bool touches = pixel.valid & (slab.first_cell >= 0) & at.touches(p.y.size, p.x.size);
      const int cell = slab.first_cell + (at.y.cell + 1u) * t.pitch + at.x.cell + 1;
      const float mask = p.mask.data ? number(p, i, 2) : 1;
      records[slot * kTile + threadIdx.x % kTile] = {touches ? cell : t.empty_cell(), at.y.fraction,
                                                     at.x.fraction, touches ? mask : 0};
    });
  }

 private:
  __device__ __forceinline__ float number(const Problem& p, int i, int which) const {
    const float wide = bit_cast<float>(bits_[i][which]);
    if constexpr (sizeof(T) == 2) {
      return p.offset.dtype == DType::float32 ? wide : widen(T{uint16_t(bits_[i][which])});
    }
    return wide;
  }

  uint32_t bits_[kMost][3];  // as they were read, since widening them would wait for the loads
};

// One of the vectors of 16 bytes that make up a chunk of a tile.
template <class T>
struct Item {
  static constexpr int kSize = 16 / sizeof(T), kCount = kTile * kChunk / kSize;

  int point;    // the number of its record
  int channel;  // within the part

  __device__ __forceinline__ Item(const Tiling& t, unsigned index)
      : point(index * kSize >> t.part_shift), channel(index * kSize & (t.part_channels() - 1)) {}

  __device__ __forceinline__ int pixel() const { return unsigned(point) % kTile; }
  __device__ __forceinline__ int slot() const { return unsigned(point) / kTile; }
  __device__ __forceinline__ int place(const Tiling& t) const {
    return (slot() << t.part_shift) + channel;
  }

  // `images` are those of the sample.
  __device__ __forceinline__ Corners<T, kSize> read(const Tiling& t, const T* images,
                                                    const Record& record) const {
    Corners<T, kSize> corners;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int cell = record.cell + i / 2 * t.pitch + i % 2;
      corners.of[i] = Packed<T, kSize>::load(stepped(images + channel, cell, t.part_channels()));
    }
    return corners;
  }

  // Sets this item of the columns, which have a row for each pixel.
  __device__ __forceinline__ void blend(const Tiling& t, const Record& record,
                                        const Corners<T, kSize>& corners,
                                        Matrix<T>& columns) const {
    float sums[kSize] = {};
    corners.add_to(sums, Blend<T>(record.position(), record.mask));
    columns.set(pixel(), place(t), sums);
  }
};

template <class T>
__device__ __forceinline__ const T* images_of(const Tiling& t, const Images& all, int64_t sample) {
  return static_cast<const T*>(all.data) + (sample * t.parts * t.cells << t.part_shift);
}

// The shared memory of the kernels that need the columns themselves.
template <class T>
struct Columns {
  Matrix<T> matrix;  // a row for each pixel
  Record records[kMostSlots * kTile];

  static int bytes(const Tiling& t) { return sizeof(matrix) + t.slots() * kTile * sizeof(Record); }

  // From the records. The loads of kTogether items overlap, and a thread must have that many.
  template <int kTogether>
  __device__ __forceinline__ void sample(const Tiling& t, const T* images) {
#pragma unroll 1
    for (int first = threadIdx.x; first < Item<T>::kCount; first += kTogether * blockDim.x) {
      Record its[kTogether];
      Corners<T, Item<T>::kSize> corners[kTogether];
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        const Item<T> item(t, first + i * blockDim.x);
        its[i] = records[item.point];
        corners[i] = item.read(t, images, its[i]);
      }
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        Item<T>(t, first + i * blockDim.x).blend(t, its[i], corners[i], matrix);
      }
    }
  }
};

}  // namespace matchops::deform_conv
