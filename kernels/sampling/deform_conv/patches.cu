// The scatter of the columns' gradient on chip, for parts of up to 32 bytes.
//
// A block has one part of a tile of pixels, and copies the gradients of all their taps to shared
// memory. There it sorts the points by where they land, and adds them up on the tensor cores
// (common/scatter/patch_products.cuh). The sums go to global memory with sm_90's vector atomics.
//
// For such narrow parts the sort of input_gradient.cu moves as many bytes as it sums, and its sum
// reads them from all over. Wider parts would leave room for too few pixels here.
#include "common/scatter/patch_products.cuh"
#include "sampling/deform_conv/strategies.h"

namespace matchops::deform_conv {
namespace {

constexpr int kThreads = 384, kEach = 5, kPoints = kThreads * kEach;

struct PatchArgs {
  Problem p;
  Tiling t;
  Slice slice;
  const void* columns;
  float* sums;
  Divisor samples, tiles_x, tiles_y;
  Divisor tile_rows, tile_columns;
};

template <class T, int kChannels>
struct Shared {
  scatter::StagedSources<T, 1 + kPoints, kChannels> sources;  // the first is zeros, for idle lanes
  scatter::SortedPoints<kThreads, kEach> sorted;
};

template <class T, int kChannels>
__device__ __forceinline__ void scatter_tile(const PatchArgs& args) {
  constexpr int kSize = 16 / sizeof(T), kVectors = kChannels / kSize;
  const Problem& p = args.p;
  const Tiling& t = args.t;
  auto& shared = *reinterpret_cast<Shared<T, kChannels>*>(ptx::shared_memory());
  using Sorted = decltype(shared.sorted);
  using Staged = decltype(shared.sources);
  int image = blockIdx.x;
  const int left = args.tiles_x.peel(image) * args.tile_columns.value;
  const int top = args.tiles_y.peel(image) * args.tile_rows.value;
  int part = image;
  const int64_t sample = args.slice.first_sample + args.samples.peel(part);
  const int first_point = t.offset_parts.divide(args.slice.first_part + part) * p.taps();
  const T* columns =
      static_cast<const T*>(args.columns) + int64_t{image} * p.taps() * p.pixels() * kChannels;
  shared.sorted.prepare();
  if (threadIdx.x < kVectors) shared.sources.template at<kSize>(0, 16 * threadIdx.x) = {};
  ptx::await_previous_kernel();

  // The points are numbered through the tile's columns, its rows and the taps.
  struct Place {
    int tap, y, x;
    bool valid;
  };
  const auto place = [&](int i) {
    int tap = threadIdx.x + i * kThreads;
    const int x = left + args.tile_columns.peel(tap), y = top + args.tile_rows.peel(tap);
    const bool valid = (tap < p.taps()) & (y < p.y.cells) & (x < p.x.cells);
    return valid ? Place{tap, y, x, true} : Place{};
  };
  Packed<T, kSize> sources[kEach][kVectors];
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const Place its = place(i);
    const T* from = stepped(columns, its.tap * p.pixels() + its.y * p.x.cells + its.x, kChannels);
#pragma unroll
    for (int v = 0; v < kVectors; ++v) sources[i][v] = sources[i][v].load(from + v * kSize);
  }
  float by_y[kEach], by_x[kEach], middle[2];
  typename Sorted::Unsorted points[kEach];
  const int middle_y = min(top + args.tile_rows.value / 2, p.y.cells - 1),
            middle_x = min(left + args.tile_columns.value / 2, p.x.cells - 1);
  dispatch_same_or_wide<T>(p.offset.dtype, [&](auto type) {
    using P = decltype(type);
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const auto [tap, y, x, valid] = place(i);
      const P* pair = p.offset.at<P>(sample, 2 * (first_point + tap), y, x);
      by_y[i] = widen(pair[0]), by_x[i] = widen(pair[p.offset.channel]);
      points[i].weight = p.mask.data ? widen(*p.mask.at<P>(sample, first_point + tap, y, x)) : 1;
    }
    const P* pair = p.offset.at<P>(sample, 2 * (first_point + p.taps() / 2), middle_y, middle_x);
    middle[0] = widen(pair[0]), middle[1] = widen(pair[p.offset.channel]);
  });
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    auto [row, y, x, valid] = place(i);
    const int column = t.kernel_width.peel(row);
    points[i].at = {coordinate(p.y.anchor(y, row), by_y[i]),
                    coordinate(p.x.anchor(x, column), by_x[i])};
    if (!valid) points[i].at.y.cell = -2;
    points[i].source = Staged::source(1 + threadIdx.x + i * kThreads);
    float size = fabsf(points[i].weight);
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      shared.sources.template at<kSize>(points[i].source, 16 * v) = sources[i][v];
#pragma unroll
      for (int c = 0; c < kSize; ++c) size += fabsf(sources[i][v][c]);
    }
    points[i].single = scatter::is_non_finite(size);
  }
  const auto patch = scatter::Patch::around(
      p.y.anchor(middle_y, p.y.kernel / 2) + scatter::Patch::shift_for(middle[0]),
      p.x.anchor(middle_x, p.x.kernel / 2) + scatter::Patch::shift_for(middle[1]), p.y.size,
      p.x.size);
  __syncthreads();
  int places[kEach];
  const auto share = shared.sorted.sort(patch, points, scatter::kRounding<T>, places);
  scatter::PatchProducts<T, Sorted, Staged>::run(
      shared.sorted, shared.sources, patch, share,
      args.sums + int64_t{image} * p.y.size * p.x.size * kChannels, nullptr, kChannels, kChannels);
}

template <class T, int kChannels>
__global__ void __launch_bounds__(kThreads, sizeof(T) * kChannels > 16 ? 2 : 3)
    patch_kernel(const __grid_constant__ PatchArgs args) {
#if __CUDA_ARCH__ >= 900
  scatter_tile<T, kChannels>(args);
#else
  __trap();
#endif
}

template <class T, int kChannels>
void launch(const Context& context, const PatchArgs& args, int64_t blocks) {
  cuda::launch(context, "deform_conv.patches", patch_kernel<T, kChannels>,
               {blocks, kThreads, sizeof(Shared<T, kChannels>)}, args);
}

}  // namespace

const float* scatter_in_patches(const Context& context, const BackwardParams& p, const Tiling& t,
                                const Slice& slice, const void* columns) {
  const cuda::DeviceInfo device = cuda::device_info(context.device);
  if (p.deterministic || t.part_channels() * size_of(p.input.dtype) > 32 || p.taps() > 32 ||
      device.arch < 90 || device.shared_memory < int{sizeof(Shared<float, 8>)}) {
    return nullptr;
  }
  const auto reach = [](const Axis& axis) {
    return scatter::PatchAxis{axis.cells, axis.stride, 1.0 * (axis.kernel - 1) * axis.dilation};
  };
  // Rows of a multiple of 8 pixels read whole sectors of the offsets.
  const auto tiles = scatter::choose_tiles(reach(p.y), reach(p.x), kPoints / p.taps(), 8);
  const int64_t images = slice.parts * slice.samples, blocks = images * tiles.down * tiles.across;
  if (!blocks || blocks >> 31) return nullptr;

  const int64_t numbers = images * p.y.size * p.x.size * t.part_channels();
  const PatchArgs args{p,
                       t,
                       slice,
                       columns,
                       context.scratch<float>(numbers),
                       Divisor(slice.samples),
                       Divisor(tiles.across),
                       Divisor(tiles.down),
                       Divisor(tiles.rows),
                       Divisor(tiles.columns)};
  cuda::zero(context, args.sums, numbers * sizeof(float));
  dispatch_up_to_float32(p.input.dtype, [&](auto type) {
    using T = decltype(type);
    t.part_channels() > 8 ? launch<T, 32 / sizeof(T)>(context, args, blocks)
                          : launch<T, 8>(context, args, blocks);
  });
  return args.sums;
}

}  // namespace matchops::deform_conv
