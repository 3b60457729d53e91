// The gradients of planar maps:
//   grad_left[x] = sum_d grad[d, x] * right[x - d]
//   grad_right[x] = sum_d grad[d, x + d] * left[x + d]
//
// Tiling: see planes.cuh. A warp works alone on one tile of up to 12 channels of one gradient, with
// its sums in registers. Neighbouring warps take the two gradients, so that the volume comes from
// DRAM once. The other map passes through shared memory, 128 disparities at a time.
//
// float32 is bound by reading the volume, and the half types by reading shared memory.
#include "common/reduce.cuh"
#include "matching/disparity/planes.cuh"

namespace matchops::disparity {
namespace {

constexpr int kWarps = 4, kChannels = 12, kTiles = 2;

struct BackwardArgs : BackwardParams {
  Divisor by_width, by_sides, by_parts, by_tiles, by_groups;
  int part_channels, tasks;
};

// A lane's share of one gradient.
template <class T, bool kVectors>
struct Task : Gradient<T, kVectors> {
  int pixel, channels;
  Reach reach;
};

template <bool kLeft, class T, bool kVectors>
__device__ __forceinline__ void add_up(float (&sums)[kChannels][kRun],
                                       const Task<T, kVectors>& task, Run* staged) {
  const int lane = threadIdx.x % 32, end = warp_max(task.reach.most());
  Planes<T, kVectors> grad = task.grad;
#pragma unroll 1
  for (int first = 0; first < end; first += kDisparities) {
    if (first % kTile == 0) {
      // A lane whose run in the further tile no disparity reaches reads the nearer one again.
      const int near = kLeft ? task.pixel - first : task.pixel + first;
      const bool reached = (kLeft ? kTile - kRun - lane * kRun : lane * kRun) < end - first;
      const int far = near + (!reached ? 0 : kLeft ? -kTile : kTile);
      __syncwarp();
      stage<kTiles, kChannels / 2>(staged, 0, 1, task.channels, [&](int c, int tile) {
        return task.other.from(c).read(tile == kLeft ? near : far);
      });
      __syncwarp();
    }
    float weights[kDisparities][kRun];
#pragma unroll
    for (int d = 0; d < kDisparities; ++d) {
      const Run run =
          kLeft ? grad.read(task.pixel) : grad.read(task.pixel + first + d / kRun * kRun, d % kRun);
      if (d + 1 < end - first) grad = grad.from(1);
      memcpy(weights[d], &run, sizeof(run));
    }
    task.reach.mask(weights, first);
    const int shift = first % kTile / kRun;
    const Run* runs = staged + lane + (kLeft ? 32 - kDisparities / kRun - shift : shift);
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      if (c % 2 == 0 && c >= task.channels) break;
      float other[kWindow];
      read_window(other, runs + c * kTiles * 32);
#pragma unroll
      for (int n = 0; n < kDisparities * kRun; ++n) {
        const int d = n / kRun, i = n % kRun;
        sums[c][i] += weights[d][i] * other[kLeft ? kDisparities + i - d : i + d];
      }
    }
  }
}

template <class T, bool kVectors>
__global__ void __launch_bounds__(32 * kWarps, 3)
    backward_kernel(const __grid_constant__ BackwardArgs p) {
  const int warp = ptx::warp_index();
  int sample = blockIdx.x * kWarps + warp;
  ptx::await_previous_kernel();
  if (sample >= p.tasks) return;
  const bool left = p.by_sides.peel(sample) == 0 && p.grad_left.data;
  const int done = p.by_parts.peel(sample) * p.part_channels;
  const int pixel = p.by_tiles.peel(sample) * kTile + threadIdx.x % 32 * kRun;
  const int group = p.by_groups.peel(sample), channel = group * p.group_channels + done;
  const Task<T, kVectors> task{{p, left, sample, group, channel},
                               pixel,
                               min(p.part_channels, p.group_channels - done),
                               Reach(p, p.by_width, pixel, left)};
  Run* staged = reinterpret_cast<Run*>(ptx::shared_memory()) + warp * p.part_channels * kTiles * 32;

  float sums[kChannels][kRun] = {};
  left ? add_up<true>(sums, task, staged) : add_up<false>(sums, task, staged);

  if (pixel >= task.result.pixels) return;
  unsigned not_finite = 0;
#pragma unroll
  for (int c = 0; c < kChannels; ++c) {
    if (c >= task.channels) break;
    not_finite |= !task.write(p, c, pixel, sums[c]) << c;
  }
#pragma unroll 1
  for (; not_finite; not_finite &= not_finite - 1) {
    task.write_directly(p, p.by_width, __ffs(not_finite) - 1, pixel);
  }
}

}  // namespace

void planar(const Context& context, const BackwardParams& p, bool vectors) {
  const int sides = (p.grad_left.data != nullptr) + (p.grad_right.data != nullptr);
  const int parts = ceil_div(p.group_channels, kChannels);
  const int tiles = ceil_div(p.height * p.width, kTile);
  // The kernel takes channels in pairs.
  const int part_channels = round_up(ceil_div(p.group_channels, parts), 2);
  const BackwardArgs args{p,
                          Divisor(p.width),
                          Divisor(sides),
                          Divisor(parts),
                          Divisor(tiles),
                          Divisor(p.groups),
                          part_channels,
                          int(p.batch * p.groups * tiles * parts * sides)};
  const cuda::Grid grid{ceil_div(args.tasks, kWarps), 32 * kWarps,
                        kWarps * part_channels * kTiles * 32 * int{sizeof(Run)}, true};
  dispatch_planar(p, vectors, [&](auto type, auto aligned, const char* name) {
    cuda::launch(context, name, backward_kernel<decltype(type), aligned>, grid, args);
  });
}

}  // namespace matchops::disparity
