// Correlation on tensor cores: volume[d, p] = scale * sum_c first[c, p] * second[c, p + d].
//
// Tiling: see tiling.h. A warp multiplies its quad of `first` by its strips of `second` and keeps
// all those sums in registers while the channels stream by. It then puts the band into shared
// memory in the volume's own layout, from where the block writes whole rows.
// Why: every input is read once a block, however large the patch, and each output has one writer.
#include "common/mma.cuh"
#include "matching/correlation/direct.cuh"
#include "matching/correlation/stage.cuh"
#include "matching/correlation/strategies.h"
#include "matching/correlation/volume_tile.cuh"

namespace matchops::correlation {
namespace {

struct BandedForwardArgs {
  Plan plan;
  ForwardParams p;
};

using StripSums = float[kStrip][2][4];  // [quad][octet][the tensor cores' four sums]

template <class F>
__device__ __forceinline__ void multiply(StripSums& sums, const mma::Left<typename F::T> (&a)[2],
                                         const char* strip) {
  constexpr bool kFloat = std::is_same_v<typename F::T, float>;
#pragma unroll
  for (int quad = 0; quad < kStrip; ++quad) {
    uint32_t b[2][4];
    Stage<F>::right(b[0], strip + quad * F::kQuadBytes);
    Stage<F>::right(b[1], strip + quad * F::kQuadBytes + F::kOctetBytes);
    // Tensor cores truncate as they add, a bias that would grow with the channels until float
    // could see it. So a float chunk starts from zero and is added outside them.
    float chunk[2][4] = {};
    auto& sum = kFloat ? chunk : sums[quad];
#pragma unroll
    for (int step = 0; step < 2; ++step) {
#pragma unroll
      for (int n = 0; n < 2; ++n) a[step].multiply(sum[n], b[n][2 * step], b[n][2 * step + 1]);
#pragma unroll
      for (int n = 0; n < 2; ++n) a[step].correct(sum[n], b[n][2 * step], b[n][2 * step + 1]);
    }
    if constexpr (kFloat) {
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[quad][i / 4][i % 4] += chunk[i / 4][i % 4];
    }
  }
}

template <class F, class Out>
__device__ __forceinline__ void put_band(char* staged, bool channels_last, const Plan& plan,
                                         const Warp<F>& warp,
                                         const StripSums (&sums)[kWarpStrips]) {
  const TileStrides<Out> strides(warp.t, channels_last, warp.t.tile.width);
  const Band<F> band(warp, F::origin(plan.source[0].origin).slack, strides.by_pixel,
                     strides.by_displacement);
#pragma unroll
  for (int n = 0; n < kWarpStrips; ++n) {
    if (!warp.has_strip(n)) break;
    band.for_each(n, [&](int quad, int half, int k, int offset, YX, bool in_patch) {
      const float value = sums[n][quad][half][k] * plan.scale;
      uint32_t bits = bit_cast<uint32_t>(value);
      if constexpr (sizeof(Out) == 2) bits = ptx::pack<Out>(value, 0);
      ptx::store_shared_if<Out>(in_patch, staged + offset, bits);
    });
  }
}

// Returns whether all that this thread wrote is finite, for float features only.
template <class F, class Out, int kWidth>
__device__ __forceinline__ bool write_rows(const char* staged, const Operand& volume,
                                           const Block& block) {
  using Word = std::conditional_t<sizeof(Out) * kWidth == 2, uint16_t, float>;
  using Run = Vector<Word, sizeof(Out) * kWidth / sizeof(Word)>;
  float finite_check = 0;  // sums 0 * x, which is NaN if any x is not finite
  for_each_copy_part<F, Out, kWidth>(block, volume, [&](const CopyPart& part) {
    if (part.cell < 0) return;
    char* to = volume.at(block.sample) + part.cell + int64_t{part.first} * part.pitch;
    const int64_t step = int64_t{part.step} * part.pitch;
    for_each_turn<F::kPatch ? 14 : 4>(part.first, part.step, block.t.planes, [&](int n) {
      const Run run = *reinterpret_cast<const Run*>(staged + part.staged + n * part.staged_pitch);
      *reinterpret_cast<Run*>(to) = run;
      to += step;
      if constexpr (std::is_same_v<typename F::T, float>) {
#pragma unroll
        for (const float value : run.value) finite_check += 0 * value;
      }
    });
  });
  return finite_check == 0;
}

// Splitting a float for the tensor cores turns infinity into NaN: computes the tile again without.
template <class F>
__device__ __forceinline__ void recompute_tile(const BandedForwardArgs& args, const Block& block) {
  const Tiling& t = block.t;
#pragma unroll 1
  for (int item = threadIdx.x; item < t.tile.quads * kQuad * t.planes; item += t.threads()) {
    int plane = item / kQuad;
    const YX steps = F::corner(t.tile, t.tile_quads.peel(plane)) + F::pixel(item % kQuad);
    const int cell = block.cell_offset(steps, args.plan.volume);
    if (cell < 0) continue;
    const YX at = block.pixel(steps);
    int i = plane;
    const int j = t.patch_x.peel(i);
    float sum[1] = {};
    add_products<float>(sum, args.p, block.sample, at.y, at.x, i, j);
    *reinterpret_cast<float*>(args.plan.volume.at(block.sample, plane) + cell) =
        sum[0] * args.plan.scale;
  }
}

template <class F>
__global__ void __launch_bounds__(kMaxWarps * 32)
    banded_forward_kernel(const __grid_constant__ BandedForwardArgs args) {
  using T = typename F::T;
  using S = Stage<F>;
  const Plan& plan = args.plan;
  const Tiling t = F::template tiling<true>(plan.tiling);
  const Operand &second = plan.source[0].map, &first = plan.source[1].map;
  const Origin origin = F::origin(plan.source[0].origin);
  const Block block(t, blockIdx.x);
  Warp<F> warp(t);

  char* memory = ptx::shared_memory();
  auto* halo_table = reinterpret_cast<typename S::PixelSource*>(memory);
  auto* tile_table = halo_table + t.halo.quads * kQuad;
  char* stages = memory + t.table_bytes;
  const int tile_start = t.halo.quads * F::kQuadBytes;  // in a stage
  S::fill_table(halo_table, block, t.halo, second, origin);
  S::fill_table(tile_table, block, t.tile, first, {});

  const int own = ptx::pinned(warp.quad * F::kQuadBytes + S::left_lane());
  warp.find_strips(block, origin, S::right_lane());
  const char *next_second = second.at(block.sample), *next_first = first.at(block.sample);
  StripSums sums[kWarpStrips] = {};
  ptx::await_previous_kernel();
  __syncthreads();

  // Each turn fetches one chunk and multiplies the one that was fetched `ahead` turns before.
#pragma unroll 1
  for (int turn = 0, writing = 0, reading = 0; turn < t.chunks + t.ahead; ++turn) {
    if (turn >= t.ahead) {
      ptx::wait_copies(t.ahead - 1);
      __syncthreads();
    }
    const auto fetch = [&] {
      if (turn < t.chunks) {
        const int channels = t.channels - turn * F::kChunk;
        char* stage = stages + writing * t.stage_bytes;
        if (++writing == t.stages) writing = 0;
        S::copy(stage, halo_table, t.halo, second, next_second, channels, warp.index, t.warps);
        S::copy(stage + tile_start, tile_table, t.tile, first, next_first, channels,
                t.warps - 1 - warp.index, t.warps);
        next_second += F::chunk_stride(second);
        next_first += F::chunk_stride(first);
      }
      ptx::commit_copies();
    };
    // Where the pipeline is deep enough, half of the warps fetch after they multiply, so that the
    // copies of some overlap the products of others.
    const bool late = t.staggered && t.ahead > 1 && turn >= t.ahead && warp.index & 4;
    if (!late) fetch();
    if (turn < t.ahead) continue;

    const char* stage = stages + reading * t.stage_bytes;
    if (++reading == t.stages) reading = 0;
    uint32_t words[2][4];
    S::left(words[0], stage + tile_start, own, 0);
    S::left(words[1], stage + tile_start, own, 1);
    const mma::Left<T> a[2] = {mma::Left<T>(words[0]), mma::Left<T>(words[1])};
    warp.for_each_strip([&](int n, int offset) { multiply<F>(sums[n], a, stage + offset); });
    if (late) fetch();
  }
  __syncthreads();

  bool finite;
  F::with_volume_type(args.p.out.dtype, [&](auto type) {
    using Out = decltype(type);
    F::specialise(plan.volume.channels_last, [&](auto channels_last) {
      put_band<F, Out>(stages, channels_last, plan, warp, sums);
    });
    __syncthreads();
    dispatch_width<kRun>(plan.volume.runs, [&](auto width) {
      finite = write_rows<F, Out, width>(stages, plan.volume, block);
    });
  });
  if constexpr (std::is_same_v<T, float>) {
    if (__syncthreads_or(!finite)) recompute_tile<F>(args, block);
  }
}

}  // namespace

bool banded_forward(const Context& context, const ForwardParams& p) {
  const std::optional<Plan> plan = plan_forward(context, p);
  if (!plan) return false;
  const Tiling& t = plan->tiling;
  const char* name = plan->layout == Layout::planar ? "correlation.banded_forward.planar"
                                                    : "correlation.banded_forward.channels_last";
  dispatch_up_to_float32(p.second.dtype, [&](auto type) {
    dispatch_form<decltype(type)>(*plan, [&](auto form) {
      cuda::launch(context, name, banded_forward_kernel<decltype(form)>,
                   {t.blocks, t.threads(), t.shared_memory}, BandedForwardArgs{*plan, p});
    });
  });
  return true;
}

}  // namespace matchops::correlation
