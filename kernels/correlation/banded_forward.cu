// Correlation on tensor cores: volume[(i, j), p] = scale * sum_c first[c, p] * second[c, p + (i,
// j)].
//
// Tiling: see tiling.h. A warp multiplies its quad of `first` by its share of the window of
// `second` and keeps all those sums in registers while the channels stream by. It then puts the
// band into shared memory in the volume's own layout, from where the block writes whole rows.
// Why: every input is read once a block, however large the patch, and each output has one writer.
#include "common/launch.cuh"
#include "common/mma.cuh"
#include "correlation/direct.cuh"
#include "correlation/stage.cuh"
#include "correlation/strategies.h"
#include "correlation/tile.cuh"

namespace matchops::correlation {
namespace {

struct Args {
  Plan plan;
  Problem problem;
  float scale;
  bool volume_runs;
};

using Sums = float[kWarpQuads][2][4];

// Writes the staged volume tile. `cells` has the offset of each of its pixels in row-major order.
// Returns whether all that this thread wrote is finite, for float features only.
template <class T, class Out, int kWidth>
__device__ __forceinline__ bool write_rows(const Args& args, const Block& block, const int* cells,
                                           const Out* staged) {
  const Tiling& t = block.t;
  const Map& volume = args.problem.volume;
  Out* sample = volume.at<Out>(block.sample, 0, 0, 0);
  float poison = 0;
  const auto move = [&](Out* to, const Out* from) {
    const auto run = load<kWidth>(from);
    store(to, run);
    if constexpr (std::is_same_v<T, float>) {
#pragma unroll
      for (const float value : run.value) poison += 0 * value;
    }
  };
  if (volume.channels_last()) {
    // A warp takes a run of pixels, whose planes are all adjacent.
    for (int pixel = threadIdx.x / 32 * kWidth; pixel < t.tile.pixels();
         pixel += blockDim.x / 32 * kWidth) {
      const int cell = cells[pixel];
      if (cell < 0) continue;
#pragma unroll 3
      for (int i = threadIdx.x % 32 * kWidth; i < t.planes * kWidth; i += 32 * kWidth) {
        move(sample + cell + i, staged + pixel * t.planes + i);
      }
    }
  } else {
    // A thread takes a run of pixels in every so many planes.
    constexpr int kRuns = kQuad / kWidth;
    int plane = threadIdx.x / kRuns;
    const int pixel = t.tile_quads.peel(plane) * kQuad + threadIdx.x % kRuns * kWidth;
    const int cell = cells[pixel], step = 32 / kRuns * t.parts;
    Out* to = sample + cell + plane * volume.channel;
#pragma unroll 4
    for (; cell >= 0 && plane < t.planes; plane += step, to += step * volume.channel) {
      move(to, staged + plane * t.volume_pitch + pixel);
    }
  }
  return poison == 0;
}

template <class T, class Out>
__device__ __forceinline__ bool write_volume(const Args& args, const Block& block, const Warp& warp,
                                             const Sums& sums, const int* cells, Out* staged) {
  const Tiling& t = block.t;
  const bool channels_last = args.problem.volume.channels_last();
  const int pixel_pitch = channels_last ? t.planes : 1;
  const int plane_pitch = channels_last ? 1 : t.volume_pitch;
  const Band band(warp, args.plan.origin[0]);
#pragma unroll
  for (int n = 0; n < kWarpQuads; ++n) {
    if (n >= warp.count) break;
    band.for_each(n, [&](int half, int k, Point pixel, Point d, bool in_patch) {
      const int index = (pixel.y * t.x.tile + pixel.x) * pixel_pitch +
                        (d.y * t.x.patch.value + d.x) * plane_pitch;
      if (in_patch) staged[index] = narrow<Out>(sums[n][half][k] * args.scale);
    });
  }
  __syncthreads();
  if (args.volume_runs) return write_rows<T, Out, kRun>(args, block, cells, staged);
  return write_rows<T, Out, 1>(args, block, cells, staged);
}

// Splitting a float for the tensor cores turns infinity into NaN: computes the tile again without.
__device__ __forceinline__ void recompute_tile(const Problem& p, const Block& block,
                                               const int* cells) {
  const Tiling& t = block.t;
  for (int item = threadIdx.x; item < t.tile.pixels() * t.planes; item += blockDim.x) {
    const int pixel = item % t.tile.pixels(), plane = item / t.tile.pixels();
    if (cells[pixel] < 0) continue;
    const Point at = block.pixel({pixel / t.x.tile, pixel % t.x.tile});
    int i = plane;
    const int j = t.x.patch.peel(i);
    float sum[1] = {};
    add_products<float>(sum, p, block.sample, at.y, at.x, i, j);
    p.volume.at<float>(block.sample, plane, 0, 0)[cells[pixel]] = sum[0] * float(p.scale);
  }
}

template <class T, Layout kLayout>
__global__ void __launch_bounds__(kMaxWarps * 32)
    banded_forward_kernel(const __grid_constant__ Args args) {
  using S = Stage<T, kLayout>;
  const Tiling& t = args.plan.tiling;
  const Operand &second = args.plan.input[0], &first = args.plan.input[1];
  const Block block(t, blockIdx.x);

  int* halo_table = reinterpret_cast<int*>(ptx::shared_memory());
  int* tile_table = halo_table + t.halo.pixels();
  int* cells = tile_table + t.tile.pixels();
  char* stages = ptx::shared_memory() + t.table_bytes;
  const int tile_start = t.halo.pixels() / kOctet * S::kOctetBytes;  // in a stage

  block.fill_table(halo_table, t.halo, args.plan.origin[0], second.map);
  block.fill_table(tile_table, t.tile, {}, first.map);
  __syncthreads();

  int fetched = 0, fetch_stage = 0;
  const auto fetch = [&] {
    if (fetched < t.chunks) {
      const int c = fetched * kChunk<T>;
      char* stage = stages + fetch_stage * t.stage_bytes;
      S::copy(stage, halo_table, t.halo.pixels(), second, second.map.at<T>(block.sample, c, 0, 0),
              t.channels - c, fetched < t.stages);
      S::copy(stage + tile_start, tile_table, t.tile.pixels(), first,
              first.map.at<T>(block.sample, c, 0, 0), t.channels - c, fetched < t.stages);
    }
    ptx::commit_copies();
    ++fetched;
    if (++fetch_stage == t.stages) fetch_stage = 0;
  };
#pragma unroll 1
  while (fetched < t.ahead) fetch();

  for (int pixel = threadIdx.x; pixel < t.tile.pixels(); pixel += blockDim.x) {
    int row = pixel >> t.quad_shift;
    const int column = t.tile.columns.peel(row) * t.x.quad + (pixel & (t.x.quad - 1));
    cells[pixel] = block.cell_offset(block.pixel({row, column}), args.problem.volume);
  }
  const Warp warp(block, args.plan.origin[0]);
  const int own = tile_start + octet_of(t, t.tile, warp.quad) * S::kOctetBytes;

  Sums sums = {};
#pragma unroll 1
  for (int chunk = 0, read_stage = 0; chunk < t.chunks; ++chunk) {
    ptx::wait_copies(t.ahead - 1);
    __syncthreads();
    fetch();
    const char* stage = stages + read_stage * t.stage_bytes;
    if (++read_stage == t.stages) read_stage = 0;

    uint32_t upper[4], lower[4];
    S::by_pixel(upper, stage + own);
    S::by_pixel(lower, stage + own + octet_gap(t, t.tile) * S::kOctetBytes);
    const mma::Left<T> a0(upper[0], lower[0], upper[1], lower[1]);
    const mma::Left<T> a1(upper[2], lower[2], upper[3], lower[3]);
    warp.for_each_live([&](int n) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint32_t b[4];
        S::by_pixel(b, stage + (warp.octet[n] + half * octet_gap(t, t.halo)) * S::kOctetBytes);
        mma::multiply(sums[n][half], a0, a1, b);
      }
    });
  }
  __syncthreads();

  bool finite;
  dispatch_same_or_wide<T>(args.problem.volume.dtype, [&](auto type) {
    finite =
        write_volume<T>(args, block, warp, sums, cells, reinterpret_cast<decltype(type)*>(stages));
  });
  if constexpr (std::is_same_v<T, float>) {
    if (__syncthreads_or(!finite)) recompute_tile(args.problem, block, cells);
  }
}

}  // namespace

bool banded_forward(const Context& context, const Problem& problem) {
  const std::optional<Plan> plan = plan_forward(context, problem);
  if (!plan) return false;
  const Tiling& t = plan->tiling;
  const Args args{*plan, problem, float(problem.scale), volume_has_runs(problem, t.x)};
  const cuda::Grid grid{t.blocks, t.threads(), t.shared_memory};
  dispatch_up_to_float32(problem.second.dtype, [&](auto type) {
    using T = decltype(type);
    if (plan->layout == Layout::planar) {
      cuda::launch(context, "correlation.banded_forward.planar",
                   banded_forward_kernel<T, Layout::planar>, grid, args);
    } else {
      cuda::launch(context, "correlation.banded_forward.channels_last",
                   banded_forward_kernel<T, Layout::channels_last>, grid, args);
    }
  });
  return true;
}

}  // namespace matchops::correlation
