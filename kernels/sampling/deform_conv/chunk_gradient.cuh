// What a block does with the gradient of one chunk of one tile.
//
//   a thread for each 16 bytes of a slab: its dot products with the four corners, and its copy for
//   the gradient of the input
//   ------- barrier -------
//   a thread for each point: writes its gradients, or adds them to those from other parts
//
// In between, the three floats of a point's record are its slopes: by y, by x and by the mask.
#pragma once

#include "sampling/deform_conv/sampler.cuh"

namespace matchops::deform_conv {

// Where a slab's results go.
struct alignas(16) SlabPlace {
  int64_t begin;  // in the columns of the slice's first sample, or -1 for a slab outside the slice
  int number;     // of its point
  bool add;       // whether to add to that point's gradients

  SlabPlace() = default;

  __device__ __forceinline__ SlabPlace(const BackwardParams& p, const Tiling& t, const Slice& slice,
                                       int chunk, int slot) {
    const Slab slab = t.slab(chunk, slot);
    const int part = slab.part - slice.first_part;
    const int64_t plane = part * slice.samples * t.taps.value + slab.tap;
    int group = slab.part;
    add = (t.offset_parts.peel(group) > 0) | t.adds_in_any_order(p);
    number = group * t.taps.value + slab.tap;
    begin = slab.valid && inside(part, slice.parts) ? plane * p.pixels() << t.part_shift : -1;
  }
};

// Where the columns of one of the slice's samples begin, if any are written.
template <class T>
__device__ __forceinline__ T* columns_of(const Problem& p, const Tiling& t, void* all, int sample) {
  const int64_t first = int64_t{sample} * t.taps.value * p.pixels() << t.part_shift;
  return all ? static_cast<T*>(all) + first : nullptr;
}

// A pixel's number within the output, or -1.
__device__ __forceinline__ int number_of(const Tiling& t, const Pixel& pixel) {
  return pixel.valid ? pixel.y * t.width + pixel.x : -1;
}

// Fills so many matrices with a tile of grad_out: a row for each output of a weight group, and
// zeros past the ends. Neighbouring threads read neighbouring elements.
template <int kWarps, class T>
__device__ __forceinline__ void load_gradient(Matrix<T>* to, const BackwardParams& p,
                                              const Tiling& t, int64_t sample, int tile, int group,
                                              int pieces) {
  constexpr int kTogether = 8;
  const bool turned = p.grad_out.channels_last();
  const int slot = 2 * (turned ? threadIdx.x / kWarps : threadIdx.x % 32);
  const int first = turned ? threadIdx.x % kWarps : threadIdx.x / 32;
  const Pixel pair[2] = {t.pixel(tile, slot), t.pixel(tile, slot + 1)};
#pragma unroll 1
  for (int done = 0; done < 64 * pieces; done += kTogether * kWarps) {
    T values[kTogether][2];
#pragma unroll
    for (int i = 0; i < 2 * kTogether; ++i) {
      const int output = min(done + first + i / 2 * kWarps, t.group_outputs - 1);
      values[i / 2][i % 2] =
          *p.grad_out.at<T>(sample, group * t.group_outputs + output, pair[i % 2].y, pair[i % 2].x);
    }
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      const bool there = done + first + kWarps * i < t.group_outputs;
      const float both[2] = {there & pair[0].valid ? widen(values[i][0]) : 0,
                             there & pair[1].valid ? widen(values[i][1]) : 0};
      to[done / 64].set(done % 64 + first + kWarps * i, slot, both);
    }
  }
}

// In shared memory.
struct ChunkGradient {
  float of[kTile][kChunk + 4];

  // From a warp's product, which has 16 of the chunk from `row` on and the pixels from `column` on.
  template <int kColumns>
  __device__ __forceinline__ void set(int row, int column, const float (&sums)[kColumns][4]) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 4 * kColumns; ++i) {
      of[column + i / 4 * 8 + lane % 4 * 2 + i % 2][row + i / 2 % 2 * 8 + lane / 4] =
          sums[i / 4][i % 4];
    }
  }
};

// One item's part of that.
template <class T>
class ItemGradient {
  static constexpr int kSize = Item<T>::kSize;

 public:
  __device__ __forceinline__ ItemGradient(const Tiling& t, const Item<T>& item,
                                          const ChunkGradient& chunk)
      : t_(t), item_(item) {
#pragma unroll
    for (int c = 0; c < kSize; c += 4) {
      const auto four = load<4>(&chunk.of[item.pixel()][item.place(t) + c]);
      memcpy(of_ + c, &four, sizeof(four));
    }
  }

  // `pixels` has the number of each of the tile's.
  __device__ __forceinline__ void write(T* columns, const SlabPlace* places,
                                        const int* pixels) const {
    const int64_t begin = places[item_.slot()].begin;
    const int pixel = pixels[item_.pixel()];
    if (!columns || (begin | pixel) < 0) return;
    store_global(stepped(columns + begin + item_.channel, pixel, t_.part_channels()),
                 narrow<T>(of_));
  }

  // Replaces the point's record, of which `record` is a copy. The whole warp must call this.
  __device__ __forceinline__ void find_slopes(Record* records, const Record& record,
                                              const Corners<T, kSize>& corners) const {
    float dots[4] = {};
    corners.add_dots(dots, of_);
    const Slopes<float> slopes =
        sum_over_lanes(record.position().interpolate(dots), t_.part_channels() / kSize);
    __syncwarp();
    if (item_.channel == 0) {
      records[item_.point] = {record.cell, record.mask * slopes.by_y, record.mask * slopes.by_x,
                              slopes.value};
    }
  }

 private:
  const Tiling& t_;
  const Item<T> item_;
  float of_[kSize];
};

// Writes the gradients of this thread's points, whose records have their slopes by now.
template <class T>
__device__ __forceinline__ void write_points(const BackwardParams& p, const Tiling& t,
                                             int64_t sample, const Pixel& pixel,
                                             const SlabPlace* places, const Record* records) {
  dispatch_same_or_wide<T>(
      (p.grad_offset.data ? p.grad_offset : p.grad_mask).dtype, [&](auto type) {
        using P = decltype(type);
        P* const offsets = p.grad_offset.at<P>(sample, 0, pixel.y, pixel.x);
        P* const masks = p.grad_mask.at<P>(sample, 0, pixel.y, pixel.x);
#pragma unroll 1
        for (int point = threadIdx.x; point < t.slots() * kTile; point += blockDim.x) {
          const SlabPlace place = places[point / kTile];
          if (place.begin < 0) continue;
          Record slopes = records[point];
          // Zeros times a gradient that is not finite must not reach a point outside the image.
          if (slopes.cell == t.empty_cell()) slopes = {};
          const auto put = [&](P* to, float value) {
            if constexpr (std::is_same_v<P, float>) {
              if (place.add) return void(atomicAdd(to, value));
            }
            *to = narrow<P>(value);
          };
          if (p.grad_offset.data) {
            P* pair = stepped(offsets, 2 * place.number, int(p.grad_offset.channel));
            put(pair, slopes.fraction_y), put(pair + p.grad_offset.channel, slopes.fraction_x);
          }
          if (p.grad_mask.data)
            put(stepped(masks, place.number, int(p.grad_mask.channel)), slopes.mask);
        }
      });
}

}  // namespace matchops::deform_conv
