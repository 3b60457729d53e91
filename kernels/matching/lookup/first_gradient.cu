// The gradient of `first` on tensor cores: a tile's weights times the cells of its clusters' boxes.
//
// Tiling: see strip.cuh. A block has a warp for each tile and chunk of channels. Level by level, it
// spreads the volume's gradient over the windows in shared memory, which all chunks then read.
#include "matching/lookup/direct.cuh"
#include "matching/lookup/strategies.h"
#include "matching/lookup/weighted_sums.cuh"
#include "matching/lookup/windows.cuh"

namespace matchops::lookup {
namespace {

constexpr int kWarps = 8;

struct FirstGradientArgs : WindowLayout {
  BackwardParams p;
  Divisor blocks;  // of a strip
  int chunks;      // of a block
  float* weights;
};

// Puts each tap's gradient on the first of its four cells.
template <class T>
__device__ __forceinline__ void load_gradients(const FirstGradientArgs& args,
                                               const Windows& windows) {
  constexpr int kTogether = 8;
  const int count = args.strips.slots() * args.taps.value;
#pragma unroll 1
  for (int first = threadIdx.x; first < count; first += kTogether * blockDim.x) {
    uint32_t bits[kTogether];
    int places[kTogether];
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      int slot, tap;
      windows.split(min(first + i * blockDim.x, count - 1), slot, tap);
      const T* taps = reinterpret_cast<const T*>(windows.slots[slot].taps);
      bits[i] = ptx::load_if<T>(taps, taps + tap * args.p.grad_out.channel);
      places[i] = slot * args.pitch + args.first_cell(tap);
    }
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      const float grad =
          Packed<T, 4 / sizeof(T)>{bit_cast<typename Packed<T, 4 / sizeof(T)>::Words>(bits[i])}[0];
      if (first + i * blockDim.x < count) windows.floats[places[i]] = grad;
    }
  }
}

// Gives each cell of the first `lines` lines its share of the one before it.
__device__ __forceinline__ void spread(const FirstGradientArgs& args, const Windows& windows,
                                       bool downwards) {
  const int side = args.p.side(), lines = downwards ? side : side - 1;
  const int along = downwards ? side : 1, between = downwards ? 1 : side;
  const int slot = threadIdx.x & (args.strips.slots() - 1);
  const float fraction =
      downwards ? windows.slots[slot].fraction_y : windows.slots[slot].fraction_x;
#pragma unroll 1
  for (int line = threadIdx.x / kTilePixels >> args.strips.shift; line < lines;
       line += 2 * args.chunks) {
    float* cell = windows.floats + slot * args.pitch + line * between;
    float before = 0, value = *cell;
#pragma unroll 2
    for (int i = 2; i < side; i += 2, cell += 2 * along) {
      const float next = cell[along], after = cell[2 * along];
      cell[0] = value + fraction * (before - value);
      cell[along] = next + fraction * (value - next);
      before = next, value = after;
    }
    cell[0] = value + fraction * (before - value);
    cell[along] = fraction * value;
  }
}

// Saves the windows' weights for the gradient of `second`. The warps of a tile take turns with its
// pixels.
__device__ __forceinline__ void save_weights(const FirstGradientArgs& args, const Windows& windows,
                                             int level, int chunk) {
  const BackwardParams& p = args.p;
  const Pixel& mine = windows.pixel;
  const int number = (mine.sample * p.levels + level) * p.pixels() + mine.y * p.width + mine.x;
#pragma unroll 1
  for (int pixel = chunk; pixel < kTilePixels; pixel += args.chunks) {
    const int window = __shfl_sync(~0u, windows.touches ? number : -1, pixel);
    const float* from = windows.floats + __shfl_sync(~0u, windows.slot, pixel) * args.pitch;
    if (window < 0) continue;
    float* to = stepped(args.weights, window, args.pitch - 1);
    for (int i = threadIdx.x % 32; i < args.pitch - 1; i += 32) to[i] = from[i];
  }
}

template <class T, int kLines>
__global__ void __launch_bounds__(32 * kWarps, 2)
    kernel(const __grid_constant__ FirstGradientArgs args) {
  using Sums = WeightedSums<T, kLines>;
  const BackwardParams& p = args.p;
  const int lane = threadIdx.x % 32, warp = ptx::warp_index(), chunk = warp >> args.strips.shift;
  int strip = blockIdx.x;
  const int block = args.blocks.peel(strip);
  const int channel = (block * args.chunks + chunk) * Sums::kChannels;
  Windows windows(args, strip, warp - (chunk << args.strips.shift));
  Sums sums(p.second.at<T>(windows.pixel.sample, 0, 0, 0), int(p.second.x), channel, p.channels);
  ptx::await_previous_kernel();
#pragma unroll 1
  for (int level = 0; level < p.levels; ++level) {
    windows.move_to(level);
    if (chunk == 0) windows.publish<T>();
    __syncthreads();
    load_gradients<T>(args, windows);
    __syncthreads();
    spread(args, windows, false);
    __syncthreads();
    spread(args, windows, true);
    __syncthreads();
    if (args.weights && block == 0) save_weights(args, windows, level, chunk);
    if (!p.grad_first.data || channel >= p.channels) continue;
    windows.for_each_cluster([&](const Cluster& cluster) {
#pragma unroll 1
      for (int first = lane % 4; first - lane % 4 < cluster.count; first += 16) {
        const int cells[4] = {cluster.cell(first), cluster.cell(first + 4), cluster.cell(first + 8),
                              cluster.cell(first + 12)};
        sums.add(cells, [&](float (&weights)[2][4]) {
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            cluster.find(first + 4 * i, [&](int half, bool covered, int place) {
              weights[half][i] =
                  bit_cast<float>(ptx::load_shared_if<float>(covered, windows.floats + place));
            });
          }
        });
      }
    });
  }
  if (p.grad_first.data) {
    sums.recompute_non_finite(args.strips, strip, [&](const Pixel& pixel, int c) {
      return first_gradient_at<T>(p, pixel.sample, c, pixel.y, pixel.x);
    });
    sums.write(p.grad_first, args.strips, strip, args.scale, p.add,
               reinterpret_cast<char*>(windows.slots), true);
  }
}

}  // namespace

void tiled_first_gradient(const Context& context, const BackwardParams& p, float* weights) {
  dispatch_sums(p, [&](auto type, auto lines) {
    using Sums = WeightedSums<decltype(type), lines>;
    const int chunks = p.grad_first.data ? ceil_div(p.channels, Sums::kChannels) : 1;
    const int blocks = ceil_div(chunks, kWarps / 2), each = ceil_div(chunks, blocks);
    const int shift = WindowLayout::shift_that_fits(context, p, each > 2 ? 1 : 2, 2);
    const FirstGradientArgs args{WindowLayout(p, shift), p, Divisor(blocks), each, weights};
    const int bytes = std::max(WindowLayout::tile_bytes(p), each * Sums::kWarpBytes) << shift;
    cuda::launch(context, "lookup.tiled_first", kernel<decltype(type), lines>,
                 {int64_t{args.strips.count()} * blocks, 32 * each << shift, bytes, true}, args);
  });
}

}  // namespace matchops::lookup
