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

// A warp's sums in shared memory, in groups of four floats.
template <class ThreadTile>
struct StagedSums {
  float* memory;

  __device__ __forceinline__ explicit StagedSums(const ThreadTile& tile)
      : memory(reinterpret_cast<float*>(tile.memory) +
               threadIdx.x / 32 * (32 * ThreadTile::kVectors * ThreadTile::kSize)) {}

  // `vector` counts through all the warp's pixels. The XOR swizzle avoids bank conflicts.
  __device__ __forceinline__ float* at(int vector, int channel) const {
    const int four = channel / 4;
    return memory +
           4 * (four * 32 * ThreadTile::kVectors + (vector ^ four * ThreadTile::kVectors / 2)) +
           channel % 4;
  }

  // The i-th vector of a lane.
  __device__ __forceinline__ float* of(int lane, int i, int channel) const {
    return at(lane / ThreadTile::kLanes * ThreadTile::kCellVectors + ThreadTile::vector(lane, i),
              channel);
  }
};

template <class T, int kCellBytes>
__global__ void __launch_bounds__(kMaxThreads, kResident)
    forward_kernel(const __grid_constant__ WindowedArgs<ForwardParams> args) {
  using ThreadTile = Tile<T, kCellBytes>;
  const ForwardParams& p = args.p;
  ThreadTile tile(p, args.tiling);
  ptx::await_previous_kernel();
  start_window(tile);
  finish_loading(tile);

  float sums[ThreadTile::kVectors][ThreadTile::kSize] = {};
  const unsigned far = for_each_near_point(tile, [&](const NearPoint<T, kCellBytes>& point) {
    if (!point.in_window) return;
    const Blend<T> blend(point.at, *point.weight);
#pragma unroll
    for (int i = 0; i < ThreadTile::kVectors; ++i) point.read(i).add_to(sums[i], blend);
  });
  __syncthreads();
  const StagedSums<ThreadTile> staged(tile);
#pragma unroll
  for (int i = 0; i < ThreadTile::kVectors; ++i) {
#pragma unroll
    for (int c = 0; c < ThreadTile::kSize; c += 4) {
      const float* four = sums[i] + c;
      store(staged.of(tile.lane, i, c), Vector<float, 4>{four[0], four[1], four[2], four[3]});
    }
  }
  __syncwarp();

  const int vector = tile.lane % ThreadTile::kCellVectors;
  const Image<const T> image = tile.image(vector);
  T* out = ptx::pinned(p.out_at<T>(tile.pixel(0, 0), tile.group) + tile.channel +
                       vector * ThreadTile::kSize);
#pragma unroll 1
  for (int round = 0; round < ThreadTile::kVectors; ++round) {
    auto current = tile.round_pixel(round, far);
    if (!current.valid || !tile.has_vector(vector)) continue;
    float sum[ThreadTile::kSize];
#pragma unroll
    for (int c = 0; c < ThreadTile::kSize; c += 4) {
      const Vector<float, 4> four = load<4>(staged.at(32 * round + tile.lane, c));
#pragma unroll
      for (int j = 0; j < 4; ++j) sum[c + j] = four.value[j];
    }
    constexpr int kFarTogether = 2;  // points whose loads overlap; three are slower
    while (current.far) {
      Corners<T, ThreadTile::kSize> corners[kFarTogether] = {};
      Blend<T> blends[kFarTogether] = {};
#pragma unroll
      for (int i = 0; i < kFarTogether; ++i) {
        if (!current.far) break;
        const int k = current.take();
        const Position<float> at = tile.far_position(current, k);
        corners[i] = corners[i].load(image, at);
        blends[i] = Blend<T>(at, current.points[2 * p.points + k]);
      }
#pragma unroll
      for (int i = 0; i < kFarTogether; ++i) corners[i].add_to(sum, blends[i]);
    }
    store_global(stepped(out, current.pixel, p.pitch()), narrow<T>(sum));
  }
}

}  // namespace

bool windowed_forward(const Context& context, const ForwardParams& p) {
  return launch_windowed(context, p, "deform2d.windowed_forward", [](auto type, auto bytes) {
    return forward_kernel<decltype(type), bytes>;
  });
}

}  // namespace matchops::deform2d
