// The gathers of params.h on tensor cores, both in one launch:
// out[c, p] = scale * sum_d weight[d, p] * source[c, p + d].
//
// Tiling: see tiling.h. A warp keeps the banded weight matrices of its strips in registers while
// the channels of `source` stream by, and the block writes each chunk as it is finished.
// Why: the weights are rearranged once for all channels, and each output has one writer.
#include "common/mma.cuh"
#include "matching/correlation/collector.cuh"
#include "matching/correlation/direct.cuh"
#include "matching/correlation/stage.cuh"
#include "matching/correlation/strategies.h"
#include "matching/correlation/weights.cuh"

namespace matchops::correlation {
namespace {

struct BandedBackwardArgs {
  Plan plan;
  BackwardParams p;
  Gathers gathers;
};

// `corrections` are those of mma::Left, summed apart so that the tensor cores keep their bits.
template <class F>
__device__ __forceinline__ void multiply(ChunkSums<F>& sums, ChunkSums<F>& corrections,
                                         StripWeights<typename F::T>& weights, const char* base,
                                         int offset) {
  using T = typename F::T;
#pragma unroll
  for (int quad = 0; quad < kStrip; ++quad) {
#pragma unroll
    for (int pair = 0; pair < F::kChunk / 16; ++pair) {
      Quartet<T> b[2];
      Stage<F>::across(b, base + quad * F::kQuadBytes, offset, pair);
#pragma unroll
      for (int step = 0; step < sizeof(T) / 2; ++step) {
        if constexpr (std::is_same_v<T, float>) {
#pragma unroll
          for (uint32_t& word : weights[quad][step]) word = ptx::opaque(word);
        }
        const mma::Left<T> a(weights[quad][step]);
#pragma unroll
        for (int n = 0; n < 2; ++n) {
          a.multiply(sums[2 * pair + n], b[n][2 * step], b[n][2 * step + 1]);
          a.correct(corrections[2 * pair + n], b[n][2 * step], b[n][2 * step + 1]);
        }
      }
    }
  }
}

// The zeros off the band carry a value that is not finite to pixels whose patch does not hold it,
// and a Wide weight may overflow a half: computes the block's outputs again by the definition.
template <class F>
__device__ __forceinline__ void recompute_tile(const BackwardParams& p, const Gather& gather,
                                               const Block& block, int begin, int end) {
  using T = typename F::T;
  const Tiling& t = block.t;
  int c = threadIdx.x / kQuad;
  const YX at =
      block.pixel(F::corner(t.tile, t.tile_quads.peel(c)) + F::pixel(threadIdx.x % kQuad));
  if (at.y >= t.y.size || at.x >= t.x.size) return;
#pragma unroll 1
  for (c += begin; c < end; c += 2 * t.parts) {
    F::with_volume_type(p.grad_out.dtype, [&](auto type) {
      gather_pixel<T, decltype(type), 1>(p, gather, block.sample, at.y, at.x, c);
    });
  }
}

template <class F>
__global__ void __launch_bounds__(kMaxWarps * 32)
    banded_backward_kernel(const __grid_constant__ BandedBackwardArgs args) {
  using T = typename F::T;
  using S = Stage<F>;
  const Plan& plan = args.plan;
  const Tiling t = F::template tiling<false>(plan.tiling);
  const int job = blockIdx.x & (args.gathers.count - 1);
  int index = blockIdx.x >> (args.gathers.count - 1);
  const int begin = t.splits.peel(index) * t.chunks * F::kChunk;  // the block's channels
  const int end = min(begin + t.chunks * F::kChunk, t.channels);
  const Block block(t, index);
  Warp<F> warp(t);
  const Gather& gather = args.gathers.job[job];
  const Operand& source = plan.source[job].map;
  const Origin origin = F::origin(plan.source[job].origin);

  // The weights pass through the memory of the later stages and the collector.
  char* memory = ptx::shared_memory();
  auto* table = reinterpret_cast<typename S::PixelSource*>(memory);
  char* stages = memory + t.table_bytes;
  const auto with_weight_reader = [&](auto&& body) {
    F::with_volume_type(args.p.grad_out.dtype, [&](auto type) {
      body(WeightReader<F, decltype(type)>{block, plan.volume, origin, gather.mirrored,
                                           stages + t.early * t.stage_bytes});
    });
  };
  const char* next = source.at(block.sample, begin);
  const auto fetch = [&](int stage, int c) {
    if (c < end) {
      S::copy(stages + stage * t.stage_bytes, table, t.halo, source, next, end - c, warp.index,
              t.warps);
      next += F::chunk_stride(source);
    }
    ptx::commit_copies();
  };

  S::fill_table(table, block, t.halo, source, origin);
  ptx::await_previous_kernel();
  __syncthreads();
#pragma unroll 1
  for (int stage = 0; stage < t.early; ++stage) fetch(stage, begin + stage * F::kChunk);
  with_weight_reader([](const auto& reader) { reader.prefetch(); });
  ptx::commit_copies();

  warp.find_strips(block, origin, S::across_lane());
  Collector<F> collector(stages + t.stages * t.stage_bytes, block, warp, plan.out[job], begin);
  StripWeights<T> weights[kWarpStrips];
  with_weight_reader([&](const auto& reader) { reader.read(weights, warp); });
  // The weights' group of copies came after the early ones, and would upset the count of groups.
  ptx::wait_copies(0);

  // Each turn finishes the chunk in a stage and fetches another into it. The first ones only fetch.
#pragma unroll 1
  for (int c = begin + (t.early - t.stages) * F::kChunk, stage = t.early; c < end;
       c += F::kChunk, ++stage) {
    if (stage == t.stages) stage = 0;
    if (c >= begin) {
      ptx::wait_copies(t.stages - 1);
      __syncthreads();
      ChunkSums<F> sums = {}, corrections = {};
      warp.for_each_strip([&](int n, int offset) {
        multiply<F>(sums, corrections, weights[n], stages + stage * t.stage_bytes, offset);
      });
      if constexpr (std::is_same_v<T, float>) {
#pragma unroll
        for (int i = 0; i < F::kChunk / 2; ++i) sums[i / 4][i % 4] += corrections[i / 4][i % 4];
      }
      collector.put(sums);
      __syncthreads();
    }
    fetch(stage, c + t.stages * F::kChunk);
    if (c >= begin) collector.write(end - c, plan.scale);
  }
  if (__syncthreads_or(!collector.finite())) {
    recompute_tile<F>(args.p, gather, block, begin, end);
  }
}

}  // namespace

bool banded_backward(const Context& context, const BackwardParams& p) {
  const std::optional<Plan> plan = plan_backward(context, p);
  if (!plan) return false;
  const Tiling& t = plan->tiling;
  const char* name = plan->layout == Layout::planar ? "correlation.banded_backward.planar"
                                                    : "correlation.banded_backward.channels_last";
  dispatch_up_to_float32(p.second.dtype, [&](auto type) {
    dispatch_form<decltype(type)>(*plan, [&](auto form) {
      cuda::launch(context, name, banded_backward_kernel<decltype(form)>,
                   {t.blocks, t.threads(), t.shared_memory},
                   BandedBackwardArgs{*plan, p, Gathers(p)});
    });
  });
  return true;
}

}  // namespace matchops::correlation
