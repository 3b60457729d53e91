// Deformable sampling from a window in shared memory.
//
// Tiling: see tiling.h. A thread sums the points of its pixel that are in the window, and notes the
// others. The sums then pass through shared memory to a lane for each vector, which adds those far
// points from global memory and writes the output.
// Why: a pixel reads 4 K corners, which only shared memory serves fast enough, and a thread that
// has a whole pixel computes each position once.
#include "sampling/deform2d/launch.cuh"
#include "sampling/deform2d/strategies.h"
#include "sampling/deform2d/whole_image.cuh"

namespace matchops::deform2d {
namespace {

// A thread's part of its pixel's output. The whole warp must call each member. `room` is the warp's
// own shared memory.
template <class T, int kCellBytes>
class Sums {
  using ThreadTile = Tile<T, kCellBytes>;
  static constexpr int kSize = ThreadTile::kSize, kVectors = ThreadTile::kVectors;
  static constexpr int kLanes = ThreadTile::kLanes, kCellVectors = ThreadTile::kCellVectors;

 public:
  static constexpr int kWarpFloats = 32 * kVectors * kSize;

  __device__ __forceinline__ Sums(const ForwardParams& p, const ThreadTile& tile)
      : p_(p), tile_(tile) {}

  // Returns a bit for each far point.
  template <bool kWhole>
  __device__ __forceinline__ unsigned add_near_points() {
    return for_each_near_point<kWhole>(tile_, [&](const NearPoint<T, kCellBytes>& point) {
      if (!point.in_window) return;
      const Blend<T> blend(point.at, *point.weight);
#pragma unroll
      for (int i = 0; i < kVectors; ++i) point.read(i).add_to(sums_[i], blend);
    });
  }

  // For a warp that has no far points. The sums are narrowed first, and need kCellBytes a pixel.
  __device__ __forceinline__ void write(float* room) const {
    using Words = Vector<uint32_t, 4>;
    Words* staged = reinterpret_cast<Words*>(room);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      ptx::store_shared_words(staged + place(i), bit_cast<Words>(narrow<T>(sums_[i])).value);
    }
    __syncwarp();
    const int mine = tile_.valid ? tile_.y * p_.x.cells + tile_.x : -1;
    T* out = output();
#pragma unroll
    for (int round = 0; round < kVectors; ++round) {
      const int index = 32 * round + tile_.lane;
      const int pixel = __shfl_sync(~0u, mine, index / kCellVectors * kLanes);
      const Words words = staged[index];
      if (pixel < 0 || !tile_.has_vector(output_vector())) continue;
      ptx::store_words(stepped(out, pixel, p_.pitch()), words.value);
    }
  }

  // Needs kWarpFloats.
  __device__ __forceinline__ void add_far_points_and_write(float* room, unsigned far) const {
    // The floats are staged in fours. The XOR swizzle avoids bank conflicts.
    const auto staged = [&](int place, int channel) {
      const int four = channel / 4;
      return room + 4 * (four * 32 * kVectors + (place ^ four * kVectors / 2));
    };
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
#pragma unroll
      for (int c = 0; c < kSize; c += 4) {
        const float* four = sums_[i] + c;
        store(staged(place(i), c), Vector<float, 4>{four[0], four[1], four[2], four[3]});
      }
    }
    __syncwarp();
    const Image<const T> image = tile_.image(output_vector());
    T* out = ptx::pinned(output());
#pragma unroll 1
    for (int round = 0; round < kVectors; ++round) {
      auto current = tile_.round_pixel(round, far);
      if (!current.valid || !tile_.has_vector(output_vector())) continue;
      float sum[kSize];
#pragma unroll
      for (int c = 0; c < kSize; c += 4) {
        const Vector<float, 4> four = load<4>(staged(32 * round + tile_.lane, c));
#pragma unroll
        for (int j = 0; j < 4; ++j) sum[c + j] = four.value[j];
      }
      while (current.far) add_two_far_points(sum, current, image);
      store_global(stepped(out, current.pixel, p_.pitch()), narrow<T>(sum));
    }
  }

 private:
  // Of this thread's i-th vector, among those of all the warp's pixels.
  __device__ __forceinline__ int place(int i) const {
    return tile_.lane / kLanes * kCellVectors + ThreadTile::vector(tile_.lane, i);
  }

  // The vector of each pixel that this lane writes, and where that is for the sample's first pixel.
  __device__ __forceinline__ int output_vector() const { return tile_.lane % kCellVectors; }
  __device__ __forceinline__ T* output() const {
    return p_.out_at<T>(tile_.pixel(0, 0), tile_.group) + tile_.channel + output_vector() * kSize;
  }

  // Their loads overlap; three are slower. A branch would cost that overlap, so a missing second
  // point is a copy of the first that lies outside the image.
  __device__ __forceinline__ void add_two_far_points(float (&sum)[kSize],
                                                     typename ThreadTile::RoundPixel& current,
                                                     const Image<const T>& image) const {
    const int k = current.take();
    const bool has_second = current.far;
    const int second_k = has_second ? current.take() : k;
    const Position<float> first = tile_.far_position(current, k);
    Position<float> second = tile_.far_position(current, second_k);
    if (!has_second) second.y.cell = -2;
    const auto of_first = Corners<T, kSize>::load(image, first);
    const auto of_second = Corners<T, kSize>::load(image, second);
    const float* weights = current.points + 2 * p_.points;
    of_first.add_to(sum, Blend<T>(first, weights[k]));
    of_second.add_to(sum, Blend<T>(second, has_second ? weights[second_k] : 0));
  }

  const ForwardParams& p_;
  const ThreadTile& tile_;
  float sums_[kVectors][kSize] = {};
};

template <class T, int kCellBytes>
__global__ void __launch_bounds__(kMaxThreads, kResident)
    forward_kernel(const __grid_constant__ WindowedArgs<ForwardParams> args) {
  Tile<T, kCellBytes> tile(args.p, args.tiling, blockIdx.x);
  ptx::await_previous_kernel();
  if (args.scattered && *args.scattered) return;
  start_window(tile);
  finish_loading(tile);

  Sums<T, kCellBytes> sums(args.p, tile);
  const unsigned far = sums.template add_near_points<false>();
  __syncthreads();
  float* room = reinterpret_cast<float*>(tile.memory) + threadIdx.x / 32 * sums.kWarpFloats;
  if (__any_sync(~0u, far)) {
    sums.add_far_points_and_write(room, far);
  } else {
    sums.write(room);
  }
}

template <class T, int kCellBytes>
__global__ void __launch_bounds__(kMaxWholeThreads, 1)
    whole_forward_kernel(const __grid_constant__ WindowedArgs<ForwardParams> args) {
  ptx::await_previous_kernel();
  for_each_turn_if_scattered<T, kCellBytes>(args, [&](const Tile<T, kCellBytes>& tile) {
    Sums<T, kCellBytes> sums(args.p, tile);
    sums.template add_near_points<true>();
    __syncwarp();
    sums.write(tile.warp_points);
  });
}

}  // namespace

bool windowed_forward(const Context& context, const ForwardParams& p) {
  return launch_windowed(
      context, p, "deform2d.windowed_forward",
      [](auto type, auto bytes) { return forward_kernel<decltype(type), bytes>; },
      "deform2d.whole_forward",
      [](auto type, auto bytes) { return whole_forward_kernel<decltype(type), bytes>; });
}

}  // namespace matchops::deform2d
