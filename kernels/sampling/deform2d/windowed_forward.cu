// Deformable sampling from a window in shared memory.
//
// Tiling: see tiling.h. A thread sums the points of its pixel that are in the window, and notes the
// others. The sums then pass through shared memory to a lane for each vector, which adds those far
// points from global memory and writes the output.
// Why: a pixel reads 4 K corners, which only shared memory serves fast enough, and a thread that
// has a whole pixel computes each position once.
#include "sampling/deform2d/strategies.h"
#include "sampling/deform2d/window.cuh"

namespace matchops::deform2d {
namespace {

// A warp's sums in shared memory, in fours.
template <class Me>
struct Handover {
  float* memory;

  __device__ __forceinline__ explicit Handover(const Me& me)
      : memory(reinterpret_cast<float*>(me.memory) +
               threadIdx.x / 32 * (32 * Me::kVectors * Me::kSize)) {}

  // `vector` counts through all the warp's pixels. The twist spreads its fours over the banks.
  __device__ __forceinline__ float* at(int vector, int channel) const {
    const int four = channel / 4;
    return memory + 4 * (four * 32 * Me::kVectors + (vector ^ four * Me::kVectors / 2)) +
           channel % 4;
  }

  // The i-th vector of a lane.
  __device__ __forceinline__ float* of(int lane, int i, int channel) const {
    return at(lane / Me::kLanes * Me::kCellVectors + Me::vector(lane, i), channel);
  }
};

template <class T, int kCellBytes>
__global__ void __launch_bounds__(kMaxThreads, kResident)
    forward_kernel(const __grid_constant__ WindowedArgs<ForwardParams> args) {
  using Me = Tile<T, kCellBytes>;
  const ForwardParams& p = args.p;
  Me me(p, args.tiling);
  ptx::await_previous_kernel();
  start_window(me);
  finish_loading(me);

  float sums[Me::kVectors][Me::kSize] = {};
  const unsigned far = for_each_near_point(me, [&](const NearPoint<T, kCellBytes>& point) {
    if (!point.in_window) return;
    float shares[4];
    point.at.share(*point.weight, shares);
#pragma unroll
    for (int i = 0; i < Me::kVectors; ++i) point.read(i).add_to(sums[i], shares);
  });
  __syncthreads();
  const Handover<Me> handover(me);
#pragma unroll
  for (int i = 0; i < Me::kVectors; ++i) {
#pragma unroll
    for (int c = 0; c < Me::kSize; c += 4) {
      const float* four = sums[i] + c;
      store(handover.of(me.lane, i, c), Vector<float, 4>{four[0], four[1], four[2], four[3]});
    }
  }
  __syncwarp();

  const int vector = me.lane % Me::kCellVectors;
  const Image<const T> image = me.image(vector);
  T* out = ptx::pinned(p.out_at<T>(me.pixel(0, 0), me.group) + me.channel + vector * Me::kSize);
#pragma unroll 1
  for (int round = 0; round < Me::kVectors; ++round) {
    auto visit = me.visit(round, far);
    if (!visit.valid || !me.has_vector(vector)) continue;
    float sum[Me::kSize];
#pragma unroll
    for (int c = 0; c < Me::kSize; c += 4) {
      const Vector<float, 4> four = load<4>(handover.at(32 * round + me.lane, c));
#pragma unroll
      for (int j = 0; j < 4; ++j) sum[c + j] = four.value[j];
    }
    while (visit.far) {
      const int k = visit.take();
      const Position<float> at = me.far_position(visit, k);
      float shares[4];
      at.share(visit.points[2 * p.points + k], shares);
      Corners<T, Me::kSize>::load(image, at).add_to(sum, shares);
    }
    store_global(stepped(out, visit.pixel, p.pitch()), narrow<T>(sum));
  }
}

}  // namespace

bool windowed_forward(const Context& context, const ForwardParams& p) {
  return launch_windowed(context, p, "deform2d.windowed_forward", [](auto type, auto bytes) {
    return forward_kernel<decltype(type), bytes>;
  });
}

}  // namespace matchops::deform2d
