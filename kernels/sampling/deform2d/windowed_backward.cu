// The gradients of the offsets and weights, from a window in shared memory.
//
// Tiling: see tiling.h. A thread keeps its pixel's gradient in registers, and for each point takes
// its dot products with the four corners. The point's gradients are their interpolation and its
// slopes, and replace the point in shared memory, from where the warp writes them out.
#include "sampling/deform2d/launch.cuh"
#include "sampling/deform2d/strategies.h"
#include "sampling/deform2d/whole_image.cuh"

namespace matchops::deform2d {
namespace {

// Replaces a point by its gradients. Those of a softmax are finished later, and need the weight.
__device__ __forceinline__ void put(const BackwardParams& p, float* offset, float* weight,
                                    bool touches, const Slopes<float>& slopes) {
  const float factor = touches ? p.float_scale * *weight : 0;
  if (p.softmax && p.grad.weight) weight[p.points] = *weight;
  offset[0] = factor * slopes.by_x;
  offset[1] = factor * slopes.by_y;
  *weight = slopes.value;
}

// A thread's vectors of the output's gradient.
template <class T, int kCellBytes>
struct Gradient {
  using ThreadTile = Tile<T, kCellBytes>;

  Packed<T, ThreadTile::kSize> of[ThreadTile::kVectors] = {};

  __device__ __forceinline__ Gradient(const BackwardParams& p, const ThreadTile& tile) {
    const T* from = p.grad_out_at<T>(tile.pixel(tile.y, tile.x), tile.group);
#pragma unroll
    for (int i = 0; i < ThreadTile::kVectors; ++i) {
      const int vector = ThreadTile::vector(tile.lane, i);
      if (tile.has_vector(vector)) of[i] = of[i].load(from + vector * ThreadTile::kSize);
    }
  }
};

// Returns a bit for each point that is left to far_points.
template <bool kWhole, class T, int kCellBytes>
__device__ __forceinline__ unsigned near_points(const BackwardParams& p,
                                                const Tile<T, kCellBytes>& tile,
                                                const Gradient<T, kCellBytes>& grad) {
  using ThreadTile = Tile<T, kCellBytes>;
  return for_each_near_point<kWhole>(tile, [&](const NearPoint<T, kCellBytes>& point) {
    float dots[4] = {};
    if (point.in_window) {
#pragma unroll
      for (int i = 0; i < ThreadTile::kVectors; ++i) point.read(i).add_dots(dots, grad.of[i]);
    }
    Slopes<float> slopes = point.at.interpolate(dots);
    if (point.flip_y) slopes.by_y = -slopes.by_y;
    if (point.flip_x) slopes.by_x = -slopes.by_x;
    if (!point.in_window) slopes = {};
    slopes = sum_over_lanes(slopes, ThreadTile::kLanes);
    if constexpr (ThreadTile::kLanes > 1) __syncwarp();
    if (!point.far && tile.lane % ThreadTile::kLanes == 0) {
      put(p, point.offset, point.weight, point.in_window, slopes);
    }
  });
}

template <class T, int kCellBytes>
__device__ __forceinline__ void far_points(const BackwardParams& p, const Tile<T, kCellBytes>& tile,
                                           unsigned far) {
  using ThreadTile = Tile<T, kCellBytes>;
  const int vector = tile.lane % ThreadTile::kCellVectors;
  const Image<const T> image = tile.image(vector);
  const T* grads = p.grad_out_at<T>(tile.pixel(0, 0), tile.group) + vector * ThreadTile::kSize;
#pragma unroll 1
  for (int round = 0; round < ThreadTile::kVectors; ++round) {
    auto current = tile.round_pixel(round, far);
    Packed<T, ThreadTile::kSize> grad{};
    if (current.far && tile.has_vector(vector))
      grad = grad.load(stepped(grads, current.pixel, p.pitch()));
    while (__any_sync(~0u, current.far)) {
      const int k = current.far ? current.take() : -1;
      Slopes<float> slopes{};
      if (k >= 0 && tile.has_vector(vector)) {
        const Position<float> at = tile.far_position(current, k);
        float dots[4] = {};
        Corners<T, ThreadTile::kSize>::load(image, at).add_dots(dots, grad);
        slopes = at.interpolate(dots);
      }
      slopes = sum_over_lanes(slopes, ThreadTile::kCellVectors);
      __syncwarp();
      if (k >= 0 && vector == 0) {
        put(p, current.points + 2 * k, current.points + 2 * p.points + k, true, slopes);
      }
    }
  }
}

__device__ __forceinline__ void finish_softmax(float* grads, int count) {
  const float* weights = grads + count;
  float mean = 0;
  for (int k = 0; k < count; ++k) mean += weights[k] * grads[k];
  for (int k = 0; k < count; ++k) grads[k] = weights[k] * (grads[k] - mean);
}

template <class T, int kCellBytes>
__device__ __forceinline__ void write_gradients(const BackwardParams& p,
                                                const Tile<T, kCellBytes>& tile) {
  dispatch_same_or_wide<T>(p.in.offset_dtype, [&](auto type) {
    using P = decltype(type);
    const int numbers = 3 * p.points, padding = tile.group == p.groups - 1 ? p.grad_padding : 0;
#pragma unroll 1
    for (int pass = 0; pass < numbers + padding; pass += 32) {
      const int index = pass + tile.lane;
      const auto to = tile.template field<P>(p.grad, index);
      const bool wanted =
          index < numbers + padding && (index < 2 * p.points ? p.grad.offset : p.grad.weight);
      const float* from = tile.points(0) + min(index, numbers - 1);
      const int from_pitch = ptx::pinned(tile.t.pixel_floats);
      tile.for_each_run([&](int run, int first, int count) {
        P* at = stepped(to.first, first, to.pitch);
        count = wanted ? count : 0;
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
          const float number = from[(run + i) * from_pitch];
          ptx::store_if(i < count, stepped(at, i, to.pitch),
                        narrow<P>(index < numbers ? number : 0));
        }
      });
    }
  });
}

template <class T, int kCellBytes>
__global__ void __launch_bounds__(kMaxThreads, kResident)
    backward_kernel(const __grid_constant__ WindowedArgs<BackwardParams> args) {
  using ThreadTile = Tile<T, kCellBytes>;
  const BackwardParams& p = args.p;
  ThreadTile tile(p, args.tiling, blockIdx.x);
  ptx::await_previous_kernel();
  if (args.scattered && *args.scattered) return;
  start_window(tile);
  const Gradient<T, kCellBytes> grad(p, tile);
  finish_loading(tile);

  const unsigned far = near_points<false>(p, tile, grad);
  __syncwarp();
  if (__any_sync(~0u, far)) far_points(p, tile, far);
  __syncwarp();
  if (p.softmax && p.grad.weight && tile.lane % ThreadTile::kLanes == 0) {
    finish_softmax(tile.points() + 2 * p.points, p.points);
  }
  __syncwarp();
  write_gradients(p, tile);
}

template <class T, int kCellBytes>
__global__ void __launch_bounds__(kMaxWholeThreads, 1)
    whole_backward_kernel(const __grid_constant__ WindowedArgs<BackwardParams> args) {
  const BackwardParams& p = args.p;
  ptx::await_previous_kernel();
  for_each_turn_if_scattered<T, kCellBytes>(args, [&](const Tile<T, kCellBytes>& tile) {
    near_points<true>(p, tile, Gradient<T, kCellBytes>(p, tile));
    if (p.softmax && p.grad.weight) finish_softmax(tile.points() + 2 * p.points, p.points);
    __syncwarp();
    write_gradients(p, tile);
  });
}

}  // namespace

bool windowed_point_gradients(const Context& context, const BackwardParams& p) {
  return launch_windowed(
      context, p, "deform2d.windowed_backward",
      [](auto type, auto bytes) { return backward_kernel<decltype(type), bytes>; },
      "deform2d.whole_backward",
      [](auto type, auto bytes) { return whole_backward_kernel<decltype(type), bytes>; });
}

}  // namespace matchops::deform2d
