// The gradient of `second` on tensor cores: a tile of cells gathers from the windows that cover it.
//
// Tiling: see strip.cuh; a block has one chunk of channels. Each coarser level has four times as
// many windows over a cell, so there several warps share a tile, and its blocks start first.
// Why: with one writer for each cell there are no atomics, and every run gives the same bits.
#include "common/reduce.cuh"
#include "matching/lookup/direct.cuh"
#include "matching/lookup/strategies.h"
#include "matching/lookup/weighted_sums.cuh"

namespace matchops::lookup {
namespace {

constexpr int kMaxShift = 3, kWarps = 1 << kMaxShift;
constexpr int kWarpWindows = 384;  // a tile that expects more gets more warps

struct SecondGradientArgs {
  BackwardParams p;
  WindowBins bins;
  const float* weights;
  Divisor chunks;
  float scale;
  Strips strips[kMaxLevels];
  int first_strip[kMaxLevels];
};

// A window over a tile, whose first cell is so far down and right in it.
struct Cover {
  int window, down, right;
};

// The windows over a tile, numbered through its rows of bins. Lane r knows row r.
class Covers {
 public:
  __device__ __forceinline__ Covers(const SecondGradientArgs& args, int level, const Pixel& corner)
      : args_(args) {
    const BackwardParams& p = args.p;
    const int lane = threadIdx.x % 32, span = p.side() + kTile - 1;
    int begin = 0, length = 0;
    bin_ = args.bins.at(p, corner.sample, level, corner.y + lane, corner.x);
    if (corner.valid && lane < min(span, WindowBins::rows(p, level) - corner.y)) {
      begin = args.bins.begins[bin_];
      length = args.bins.begins[bin_ + min(span, WindowBins::columns(p, level) - corner.x)] - begin;
    }
    end_ = warp_prefix(length);
    shift_ = begin - (end_ - length);
    count = __shfl_sync(~0u, end_, 31);
  }

  int count;

  // An index past the end gives a window that misses the tile. The whole warp must call this.
  __device__ __forceinline__ Cover operator[](int index) const {
    const int wanted = min(index, count - 1), last = args_.p.across();
    int row = 0;
#pragma unroll
    for (int step = 16; step > 0; step /= 2) {
      if (__shfl_sync(~0u, end_, row + step - 1) <= wanted) row += step;
    }
    const int place = wanted + __shfl_sync(~0u, shift_, row);
    return {args_.bins.windows[place], index < count ? last - row : last + 1,
            last + 1 + __shfl_sync(~0u, bin_, row) - args_.bins.labels[place]};
  }

 private:
  const SecondGradientArgs& args_;
  int bin_, end_, shift_;
};

template <class T, int kLines>
__global__ void __launch_bounds__(32 * kWarps, 2)
    kernel(const __grid_constant__ SecondGradientArgs args) {
  using Sums = WeightedSums<T, kLines>;
  const BackwardParams& p = args.p;
  const int lane = threadIdx.x % 32, warp = ptx::warp_index(), side = p.side();
  int strip = blockIdx.x, level = 0;
  const int channel = args.chunks.peel(strip) * Sums::kChannels;
  while (strip < args.first_strip[level]) ++level;
  strip -= args.first_strip[level];
  const Strips& strips = args.strips[level];
  const int tiles = 1 << strips.shift, part = warp >> strips.shift;
  const Pixel corner = strips.pixel(strip, strips.slot(warp % tiles, 0));
  const int first_window = (corner.sample * p.levels + level) * p.pixels();
  Sums sums(p.first.at<T>(corner.sample, 0, 0, 0), int(p.first.x), channel, p.channels);
  ptx::await_previous_kernel();

  const Covers covers(args, level, corner);
  const int step = 32 * kWarps >> strips.shift;
  Cover next{};
  if (32 * part < covers.count) next = covers[32 * part + lane];
#pragma unroll 1
  for (int first = 32 * part; first < covers.count; first += step) {
    const int window = next.window, offsets = next.down * 256 + next.right + kTile;
    if (first + step < covers.count) next = covers[first + step + lane];
#pragma unroll 1
    for (int owner = lane % 4; owner - lane % 4 < min(32, covers.count - first); owner += 16) {
      int pixels[4];
      float of[2][4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int its = __shfl_sync(~0u, window, owner + 4 * i);
        const int both = __shfl_sync(~0u, offsets, owner + 4 * i);
        const int row = (both >> 8) + lane / 16, column = (both & 255) - kTile + lane / 4 % 4;
        const float* weight = stepped(args.weights, its, side * side) + (row * side + column);
        pixels[i] = its - first_window;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          of[half][i] = bit_cast<float>(ptx::load_if<float>(
              inside(row + 2 * half, side) & inside(column, side), weight + 2 * half * side));
        }
      }
      sums.add(pixels, [&](float (&weights)[2][4]) { memcpy(weights, of, sizeof(of)); });
    }
  }

  char* memory = ptx::shared_memory();
  if (tiles < kWarps) sums.merge(memory, tiles);
  if (part == 0) {
    sums.recompute_non_finite(strips, strip, [&](const Pixel& cell, int c) {
      return second_gradient_at<T>(p, args.bins, cell.sample, c, level, cell.y, cell.x);
    });
  }
  sums.write(p.level[level].in(p.grad_second), strips, strip, args.scale, p.add, memory, part == 0);
}

}  // namespace

void tiled_second_gradient(const Context& context, const BackwardParams& p, const WindowBins& bins,
                           const float* weights) {
  SecondGradientArgs args{p, bins, weights, {}, float(p.scale)};
  int strips = 0;
  for (int l = p.levels - 1; l >= 0; --l) {
    const Level& level = p.level[l];
    args.first_strip[l] = strips;
    if (!level.height) continue;
    const int span = p.side() + kTile - 1;
    const int64_t expected = int64_t{p.pixels()} * std::min(span, level.height) *
                             std::min(span, level.width) / (level.height * level.width);
    const int shift = std::max(0, kMaxShift - ceil_log2(ceil_div(expected, kWarpWindows)));
    args.strips[l] = Strips(p.batch, level.height, level.width, shift);
    strips += args.strips[l].count();
  }
  dispatch_sums(p, [&](auto type, auto lines) {
    using Sums = WeightedSums<decltype(type), lines>;
    args.chunks = Divisor(ceil_div(p.channels, Sums::kChannels));
    cuda::launch(
        context, "lookup.tiled_second", kernel<decltype(type), lines>,
        {int64_t{strips} * args.chunks.value, 32 * kWarps, kWarps * Sums::kWarpBytes, true}, args);
  });
}

}  // namespace matchops::lookup
