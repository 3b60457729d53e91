// The gradients of the offsets and weights, from a window in shared memory.
//
// Tiling: see tiling.h. A thread keeps its pixel's gradient in registers, and for each point takes
// its dot products with the four corners. The point's gradients are their interpolation and its
// slopes, and replace the point in shared memory, from where the warp writes them out.
#include "sampling/deform2d/strategies.h"
#include "sampling/deform2d/window.cuh"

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
  using Me = Tile<T, kCellBytes>;

  Packed<T, Me::kSize> of[Me::kVectors] = {};

  __device__ __forceinline__ Gradient(const BackwardParams& p, const Me& me) {
    const T* from = p.grad_out_at<T>(me.pixel(me.y, me.x), me.group);
#pragma unroll
    for (int i = 0; i < Me::kVectors; ++i) {
      const int vector = Me::vector(me.lane, i);
      if (me.has_vector(vector)) of[i] = of[i].load(from + vector * Me::kSize);
    }
  }
};

// Returns a bit for each point that is left to far_points.
template <class T, int kCellBytes>
__device__ __forceinline__ unsigned near_points(const BackwardParams& p,
                                                const Tile<T, kCellBytes>& me,
                                                const Gradient<T, kCellBytes>& grad) {
  using Me = Tile<T, kCellBytes>;
  return for_each_near_point(me, [&](const NearPoint<T, kCellBytes>& point) {
    float dots[4] = {};
    if (point.in_window) {
#pragma unroll
      for (int i = 0; i < Me::kVectors; ++i) point.read(i).add_dots(dots, grad.of[i]);
    }
    Slopes<float> slopes = point.at.interpolate(dots);
    if (point.flip_y) slopes.by_y = -slopes.by_y;
    if (point.flip_x) slopes.by_x = -slopes.by_x;
    if (!point.in_window) slopes = {};
    slopes = sum_over_lanes(slopes, Me::kLanes);
    if constexpr (Me::kLanes > 1) __syncwarp();
    if (!point.far && me.lane % Me::kLanes == 0) {
      put(p, point.offset, point.weight, point.in_window, slopes);
    }
  });
}

template <class T, int kCellBytes>
__device__ __forceinline__ void far_points(const BackwardParams& p, const Tile<T, kCellBytes>& me,
                                           unsigned far) {
  using Me = Tile<T, kCellBytes>;
  const int vector = me.lane % Me::kCellVectors;
  const Image<const T> image = me.image(vector);
  const T* grads = p.grad_out_at<T>(me.pixel(0, 0), me.group) + vector * Me::kSize;
#pragma unroll 1
  for (int round = 0; round < Me::kVectors; ++round) {
    auto visit = me.visit(round, far);
    Packed<T, Me::kSize> grad{};
    if (visit.far && me.has_vector(vector))
      grad = grad.load(stepped(grads, visit.pixel, p.pitch()));
    while (__any_sync(~0u, visit.far)) {
      const int k = visit.far ? visit.take() : -1;
      Slopes<float> slopes{};
      if (k >= 0 && me.has_vector(vector)) {
        const Position<float> at = me.far_position(visit, k);
        float dots[4] = {};
        Corners<T, Me::kSize>::load(image, at).add_dots(dots, grad);
        slopes = at.interpolate(dots);
      }
      slopes = sum_over_lanes(slopes, Me::kCellVectors);
      __syncwarp();
      if (k >= 0 && vector == 0) {
        put(p, visit.points + 2 * k, visit.points + 2 * p.points + k, true, slopes);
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
                                                const Tile<T, kCellBytes>& me) {
  dispatch_same_or_wide<T>(p.in.offset_dtype, [&](auto type) {
    using P = decltype(type);
    const int numbers = 3 * p.points, padding = me.group == p.groups - 1 ? p.grad_padding : 0;
#pragma unroll 1
    for (int pass = 0; pass < numbers + padding; pass += 32) {
      const int index = pass + me.lane;
      const auto to = me.template column<P>(p.grad, index);
      const bool wanted =
          index < numbers + padding && (index < 2 * p.points ? p.grad.offset : p.grad.weight);
      const float* from = me.points(0) + min(index, numbers - 1);
      const int from_pitch = ptx::pinned(me.t.site_floats);
      me.for_each_run([&](int run, int first, int count) {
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
  using Me = Tile<T, kCellBytes>;
  const BackwardParams& p = args.p;
  Me me(p, args.tiling);
  ptx::await_previous_kernel();
  start_window(me);
  const Gradient<T, kCellBytes> grad(p, me);
  finish_loading(me);

  const unsigned far = near_points(p, me, grad);
  __syncwarp();
  if (__any_sync(~0u, far)) far_points(p, me, far);
  __syncwarp();
  if (p.softmax && p.grad.weight && me.lane % Me::kLanes == 0) {
    finish_softmax(me.points() + 2 * p.points, p.points);
  }
  __syncwarp();
  write_gradients(p, me);
}

}  // namespace

bool windowed_point_gradients(const Context& context, const BackwardParams& p) {
  return launch_windowed(context, p, "deform2d.windowed_backward", [](auto type, auto bytes) {
    return backward_kernel<decltype(type), bytes>;
  });
}

}  // namespace matchops::deform2d
