// Deformable sampling from a window in shared memory.
//
// Tiling: see tiling.h. A thread sums the points of its pixel that are in the window, and notes the
// others. The sums then pass through shared memory to a lane for each vector, which adds those far
// points from global memory and writes the output.
// Why: a pixel reads 4 K corners, which only shared memory serves fast enough, and a thread that
// has a whole pixel computes each position once.
#include "deform2d/diagonal.cuh"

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
struct ThreadSums {
  using Me = Tile<T, kCellBytes>;
  static constexpr bool kMixesPixels = false;

  float of[Me::kVectors][Me::kSize] = {};

  __device__ __forceinline__ explicit ThreadSums(const Me&) {}

  __device__ __forceinline__ void add(const NearPoint<T, kCellBytes>& point) {
    if (!point.in_window) return;
    float shares[4];
    point.at.share(*point.weight, shares);
#pragma unroll
    for (int i = 0; i < Me::kVectors; ++i) point.read(i).add_to(of[i], shares);
  }

  __device__ __forceinline__ void hand_over(const Handover<Me>& to, int lane) const {
#pragma unroll
    for (int i = 0; i < Me::kVectors; ++i) {
#pragma unroll
      for (int c = 0; c < Me::kSize; c += 4) {
        store(to.of(lane, i, c),
              Vector<float, 4>{of[i][c], of[i][c + 1], of[i][c + 2], of[i][c + 3]});
      }
    }
  }
};

// The shares are rounded to T. For float16 a power of two first brings a pixel's weights near 1.
template <class T, int kCellBytes>
struct DiagonalSums {
  using Me = Tile<T, kCellBytes>;
  static constexpr bool kMixesPixels = true;  // a weight of zero spreads a NaN or an infinity

  Diagonal diagonal;
  int weights_from;
  uint32_t masks[4];
  float scale = 1;
  float of[Me::kVectors][2][4] = {};

  __device__ __forceinline__ explicit DiagonalSums(const Me& me)
      : diagonal(me.lane), weights_from(ptx::pinned(diagonal.owner(diagonal.block()))) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      masks[j] = ptx::pinned(j != diagonal.block() ? 0 : diagonal.second() ? 0xffff0000u : 0xffffu);
    }
    if constexpr (std::is_same_v<T, Half>) {
      float largest = 0x1p-100f;
#pragma unroll 3
      for (int k = 0; k < me.p.points; ++k)
        largest = fmaxf(largest, fabsf(me.points()[2 * me.p.points + k]));
      scale = inverse_power_of_two(fminf(largest, 0x1p100f) * 0x1p-10f);
    }
  }

  // 2^-n, for a number in [2^n, 2^(n + 1)).
  static __device__ __forceinline__ float inverse_power_of_two(float number) {
    return bit_cast<float>(0x7f000000u - (bit_cast<uint32_t>(number) & 0x7f800000u));
  }

  __device__ __forceinline__ void add(const NearPoint<T, kCellBytes>& point) {
    float shares[4];
    point.at.share(*point.weight * scale, shares);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const uint32_t mine = ptx::pack<T>(shares[2 * row], shares[2 * row + 1]);
      const uint32_t pair = __shfl_sync(~0u, point.in_window ? mine : 0, weights_from);
#pragma unroll
      for (int column = 0; column < 2; ++column) {
        const uint32_t twice = __byte_perm(pair, 0, column ? 0x3232 : 0x1010);
        const uint32_t blocks[4] = {twice & masks[0], twice & masks[1], twice & masks[2],
                                    twice & masks[3]};
const auto corner = Diagonal::load<true>(point, 2 * row + column);
#pragma unroll
        for (int i = 0; i < 2 * Me::kVectors; ++i) {
          const int n = i % 2;
          ptx::mma<T>(of[i / 2][n], {blocks[2 * n], 0, 0, blocks[2 * n + 1]},
                      corner.value[i / 2][2 * n], corner.value[i / 2][2 * n + 1]);
        }
      }
    }
  }

  __device__ __forceinline__ void hand_over(const Handover<Me>& to, int) const {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int owner = diagonal.owner(j);
      const float back =
          std::is_same_v<T, Half> ? __shfl_sync(~0u, inverse_power_of_two(scale), owner) : 1;
#pragma unroll
      for (int i = 0; i < Me::kVectors; ++i) {
        const float* pair = of[i][j / 2] + j % 2 * 2;
        store(to.of(owner, i, 2 * diagonal.quarter),
              Vector<float, 2>{pair[0] * back, pair[1] * back});
      }
    }
  }
};

template <class T, int kCellBytes, bool kDiagonal>
__global__ void __launch_bounds__(kMaxThreads, kResident)
    forward_kernel(const __grid_constant__ WindowedArgs args) {
  using Me = Tile<T, kCellBytes>;
  using Sums =
      std::conditional_t<kDiagonal, DiagonalSums<T, kCellBytes>, ThreadSums<T, kCellBytes>>;
  const Problem& p = args.problem;
  const Me me(args);
  ptx::await_previous_kernel();
  start_window(me);
  me.load_points();
  ptx::wait_copies<0>(0);
  __syncthreads();

  Sums sums(me);
  const unsigned far = for_each_near_point(me, [&](const auto& point) { sums.add(point); });
  __syncthreads();
  const Handover<Me> handover(me);
  sums.hand_over(handover, me.lane);
  __syncwarp();

  const int vector = me.lane % Me::kCellVectors;
  const Image<const T> image = p.image<T>(me.sample, me.group, vector * Me::kSize);
  T* out = ptx::pinned(p.out_at<T>(me.pixel(0, 0), me.group) + vector * Me::kSize);
#pragma unroll 1
  for (int round = 0; round < Me::kVectors; ++round) {
    auto visit = me.visit(round, far);
    if (!visit.valid || !me.has_vector(vector)) continue;
    float sum[Me::kSize], poison = 0;
#pragma unroll
    for (int c = 0; c < Me::kSize; c += 4) {
      const Vector<float, 4> four = load<4>(handover.at(32 * round + me.lane, c));
#pragma unroll
      for (int j = 0; j < 4; ++j) sum[c + j] = four.value[j], poison += 0 * four.value[j];
    }
    if (Sums::kMixesPixels && poison != 0) {
      for (float& value : sum) value = 0;
      visit.far = ~0u >> (32 - p.points);
    }
    for (unsigned left = visit.far; left; left &= left - 1) {
      const int k = __ffs(left) - 1;
      const float* points = me.points(visit.pixel);
      const Position<float> at = me.position(points, visit.y, visit.x, k);
      if (Sums::kMixesPixels && !p.touches(at)) continue;
      float shares[4];
      at.share(points[2 * p.points + k], shares);
      Corners<T, Me::kSize>::load(image, at).add_to(sum, shares);
    }
    store_global(stepped(out, visit.y * p.x.cells + visit.x, p.pitch()), narrow<T>(sum));
  }
}

}  // namespace

bool windowed_forward(const Context& context, const Problem& p) {
  return launch_windowed(context, p, "deform2d.windowed_forward", "deform2d.diagonal_forward",
                         [](auto type, auto bytes, auto diagonal) {
                           return forward_kernel<decltype(type), bytes, diagonal>;
                         });
}

}  // namespace matchops::deform2d
