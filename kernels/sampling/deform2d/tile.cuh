// What a thread of the windowed kernels knows of its block's tile (see tiling.h).
#pragma once

#include "sampling/deform2d/tiling.h"
#include "sampling/shared/corners.cuh"

namespace matchops::deform2d {

template <class Params>
struct WindowedArgs {
  Params p;
  Tiling tiling;
  bool* scattered;  // whether the kernel for whole images has done the work; null if there is none
};

// A coordinate of under 2^22. Adding 1.5 * 2^23 leaves a float's integer part in its low bits,
// which takes the place of a floor, a conversion and a test for NaN.
struct FloatAnchor {
  static constexpr int kMagicBits = 0x4b400000;

  float magic;

  static __device__ __forceinline__ FloatAnchor at(int cell) {
    return {bit_cast<float>(kMagicBits + cell)};
  }

  __device__ __forceinline__ Coordinate<float> locate(float tap, float displacement) const {
    const float base = magic + tap, sum = __fadd_rd(displacement, base);
    return {int(bit_cast<uint32_t>(sum) - kMagicBits), displacement - (sum - base)};
  }
};

template <class T, int kCellBytes>
struct Tile {
  static constexpr int kSize = 16 / sizeof(T);  // channels in a vector
  static constexpr int kCellVectors = kCellBytes / 16;
  static constexpr int kLanes = ceil_div(kCellBytes, kThreadBytes);  // for each pixel
  static constexpr int kVectors = kCellVectors / kLanes;             // for each thread
  static constexpr int kPixels = 32 / kLanes;                        // for each warp

  const Problem& p;
  const Tiling& t;
  char* memory;
  int lane, group;
  int channel;  // the block's first, in the group
  int64_t sample;
  int first_y, first_x;
  int top, left;  // of the window
  int y, x;       // this thread's pixel, or the nearest if that is past the end
  bool valid;     // whether the pixel exists
  float* warp_points;

  __device__ __forceinline__ Tile(const Problem& p, const Tiling& t, int number)
      : p(p), t(t), memory(ptx::shared_memory()), lane(threadIdx.x % 32) {
    channel = t.parts.peel(number) * (kCellBytes / sizeof(T));
    group = t.bunch.peel(number);
    first_x = t.tiles_x.peel(number) * t.runs.value * kRun;
    first_y = t.tiles_y.peel(number) * t.rows;
    group += t.bunches.peel(number) * t.bunch.value;
    sample = number;
    place_window(0, 0);
    take_pixel(threadIdx.x);
    warp_points =
        reinterpret_cast<float*>(memory + t.points) + threadIdx.x / 32 * kPixels * t.pixel_floats;
  }

  // `thread` counts as if the block had threads for all of the tile.
  __device__ __forceinline__ void take_pixel(int thread) {
    int row = thread / (kLanes * kRun);
    x = first_x + t.runs.peel(row) * kRun + lane / kLanes % kRun;
    y = first_y + row;
    valid = row < t.rows && y < p.y.cells && x < p.x.cells;
    y = min(y, p.y.cells - 1);
    x = min(x, p.x.cells - 1);
  }

  // A window that would reach beyond the image's border of zeros is moved inwards.
  __device__ __forceinline__ void place_window(int shift_y, int shift_x) {
    const auto start = [](const Axis& axis, const Window& window, int pixel) {
      return max(-1, min(pixel - window.before, axis.size + 1 - window.cells));
    };
    top = start(p.y, t.y, p.y.anchor(first_y) + shift_y);
    left = start(p.x, t.x, p.x.anchor(first_x) + shift_x);
  }

  // One vector of the group's channels. The whole warp must call this.
  __device__ __forceinline__ Image<const T> image(int vector) const {
    Image<const T> image = p.image<T>(p.level(), sample, group, channel + vector * kSize);
    image.data = ptx::pinned(image.data);
    return image;
  }

  __device__ __forceinline__ int64_t pixel(int y, int x) const {
    return sample * p.queries + (y * p.x.cells + x);
  }

  // The K offsets (x, y) and then the K weights of one of the warp's pixels.
  __device__ __forceinline__ float* points(int pixel) const {
    return warp_points + pixel * t.pixel_floats;
  }
  __device__ __forceinline__ float* points() const { return points(lane / kLanes); }

  // Which vector of a cell a lane takes i-th. The order is for window.cuh's banks.
  static __device__ __forceinline__ int vector(int lane, int i) {
    return lane % kLanes * kVectors + (i ^ (lane / (8 / kVectors) % kVectors));
  }

  __device__ __forceinline__ bool has_vector(int index) const {
    return channel + index * kSize < p.channels;
  }

  // The points pass between global and shared memory with a lane for each of a pixel's numbers.
  // This is one number of every pixel of the sample.
  template <class P>
  struct PointField {
    P* first;
    int pitch;
  };

  template <class P>
  __device__ __forceinline__ PointField<P> field(const Points& all, int index) const {
    P* offsets = all.offsets<P>(pixel(0, 0), group);
    P* weights = all.weights<P>(pixel(0, 0), group) - 2 * p.points;
    const bool is_offset = index < 2 * p.points;
    P* first = (is_offset ? offsets : weights) + index;
    return {ptx::pinned(first), ptx::pinned(is_offset ? all.offset_query : all.weight_query)};
  }

  // For each run of the warp's pixels, calls body(its first pixel in the warp, the same in the
  // sample, how many of its pixels exist).
  template <class Body>
  __device__ __forceinline__ void for_each_run(Body&& body) const {
    const int mine = y * p.x.cells + x, left = valid ? p.x.cells - x : 0;
#pragma unroll
    for (int run = 0; run < kPixels; run += kRun) {
      body(run, __shfl_sync(~0u, mine, run * kLanes), __shfl_sync(~0u, left, run * kLanes));
    }
  }

  // Copies the warp's points as floats, and turns offsets into displacements and logits into
  // weights. A pixel that is past the end gets the points of another.
  __device__ __forceinline__ void load_points() const {
    dispatch_same_or_wide<T>(p.in.offset_dtype, [&](auto type) {
      using P = decltype(type);
#pragma unroll 1
      for (int pass = 0; pass < 3 * p.points; pass += 32) {
        const int index = pass + lane;
        const PointField<P> from = field<P>(p.in, min(index, 3 * p.points - 1));
        P held[kPixels];
        for_each_run([&](int run, int first, int count) {
          const int last = first + max(count, 1) - 1;
#pragma unroll
          for (int i = 0; i < kRun; ++i)
            held[run + i] = *stepped(from.first, min(first + i, last), from.pitch);
        });
        if (index >= 3 * p.points) continue;
#pragma unroll
        for (int pixel = 0; pixel < kPixels; ++pixel) points(pixel)[index] = widen(held[pixel]);
      }
    });
    __syncwarp();
    if (lane % kLanes) return;
    float* mine = points();
    if (p.exact_scale != 1) {
#pragma unroll 1
      for (int k = 0; k < p.points; ++k) {
        mine[2 * k] = p.displacement(p.tap(k).x, mine[2 * k]);
        mine[2 * k + 1] = p.displacement(p.tap(k).y, mine[2 * k + 1]);
      }
    }
    if (p.softmax) {
      float* weights = mine + 2 * p.points;
      const auto softmax = Softmax<float>::of([&](int k) { return weights[k]; }, p.points);
#pragma unroll 1
      for (int k = 0; k < p.points; ++k) weights[k] = softmax(weights[k]);
    }
  }

  // Global memory wants a lane for each vector of a cell. So for far points and for the output the
  // warp goes over its pixels again, in kVectors rounds. This is a lane's pixel in one of them.
  struct RoundPixel {
    float* points;
    int pixel;  // in the sample
    FloatAnchor y, x;
    bool valid;
    unsigned far;  // a bit for each point that is left

    __device__ __forceinline__ int take() {
      const int k = 31 - __clz(far);
      far ^= 1u << k;
      return k;
    }
  };

  __device__ __forceinline__ RoundPixel round_pixel(int round, unsigned far) const {
    const int index = (round * 32 + lane) / kCellVectors, owner = index * kLanes;
    const int its_y = __shfl_sync(~0u, valid ? y : -1, owner), its_x = __shfl_sync(~0u, x, owner);
    return {points(index),
            its_y * p.x.cells + its_x,
            FloatAnchor::at(p.y.anchor(max(its_y, 0))),
            FloatAnchor::at(p.x.anchor(its_x)),
            its_y >= 0,
            __shfl_sync(~0u, valid ? far : 0, owner)};
  }

  __device__ __forceinline__ Position<float> far_position(const RoundPixel& current, int k) const {
    return {current.y.locate(t.taps[k].y, current.points[2 * k + 1]),
            current.x.locate(t.taps[k].x, current.points[2 * k])};
  }
};

}  // namespace matchops::deform2d
