// The gathers of params.h on tensor cores, both in one launch:
// out[c, p] = scale * sum_(i, j) weight[(i, j), p] * source[c, p + (i, j)].
//
// Tiling: see tiling.h. A warp keeps the banded weight matrices of its quad in registers while the
// channels of `source` stream by. The sums of each chunk meet in shared memory, where the parts
// are added in a fixed order and the block writes whole rows.
// Why: the weights are rearranged once for all channels, and each output has one writer.
#include "common/launch.cuh"
#include "common/mma.cuh"
#include "correlation/direct.cuh"
#include "correlation/strategies.h"
#include "correlation/weights.cuh"

namespace matchops::correlation {
namespace {

struct Args {
  Plan plan;
  Problem problem;
  Gathers gathers;
  Divisor jobs;
  float scale;
  bool volume_runs;
  bool out_runs[2];
};

// One chunk of the output: [8 channels][the tensor cores' four sums].
template <class T>
using Sums = float[kChunk<T> / 8][4];

template <class T, Layout kLayout>
__device__ __forceinline__ void multiply(Sums<T>& sums, const Weights<T>& weights, const Warp& warp,
                                         const char* stage) {
  using S = Stage<T, kLayout>;
  const int gap = octet_gap(warp.t, warp.t.halo);
  warp.for_each_live([&](int n) {
    const char* octet = stage + warp.octet[n] * S::kOctetBytes;
    const auto& w = weights[n];
    QuadWords<T> b[2];
    if constexpr (sizeof(T) == 2) {
      const mma::Left<T> a(w[0][0][0], w[0][1][0], w[1][0][0], w[1][1][0]);
#pragma unroll
      for (int pair = 0; pair < 2; ++pair) {
        S::by_channel(b, octet, gap, pair);
        a.multiply_into(sums[2 * pair], b[0][0], b[0][1]);
        a.multiply_into(sums[2 * pair + 1], b[1][0], b[1][1]);
      }
    } else {
      const auto left = [&](int half) {
        return mma::Left<T>(ptx::opaque(w[half][0][0]), ptx::opaque(w[half][1][0]),
                            ptx::opaque(w[half][0][1]), ptx::opaque(w[half][1][1]));
      };
      const mma::Left<T> a0 = left(0), a1 = left(1);
      S::by_channel(b, octet, gap, 0);
      mma::multiply(sums[0], a0, a1, b[0]);
      mma::multiply(sums[1], a0, a1, b[1]);
    }
  });
}

// The parts' sums for one chunk in shared memory, in the output's layout.
template <class T>
struct Collector {
  const Tiling& t;
  float* memory;
  bool planar;

  __device__ int pitch() const {
    return sums_pitch(planar ? Layout::planar : Layout::channels_last, t.tile.pixels(), kChunk<T>);
  }
  __device__ int part_pitch() const { return pitch() * (planar ? kChunk<T> : t.tile.pixels()); }

  __device__ __forceinline__ void put(const Sums<T>& sums, const Warp& warp) const {
    const int lane = threadIdx.x % 32;
    float* part = memory + warp.part * part_pitch();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int slot =
          (octet_of(t, t.tile, warp.quad) + half * octet_gap(t, t.tile)) * kOctet + lane / 4;
#pragma unroll
      for (int n = 0; n < kChunk<T> / 8; ++n) {
        const int c = 8 * n + lane % 4 * 2;
        const Vector<float, 2> pair{sums[n][2 * half], sums[n][2 * half + 1]};
        if (planar) {
          part[c * pitch() + slot] = pair.value[0];
          part[(c + 1) * pitch() + slot] = pair.value[1];
        } else {
          store(part + slot * pitch() + c, pair);
        }
      }
    }
  }

  // Adds the parts and writes the chunk at `out`. Returns whether all that it wrote is finite.
  template <int kWidth>
  __device__ __forceinline__ bool write(T* out, int64_t channel_stride, int channels,
                                        const int* table, float scale) const {
    float poison = 0;
    const auto move = [&](T* to, const float* from) {
      auto sum = load<kWidth>(from);
#pragma unroll 1
      for (int part = 1; part < t.parts; ++part) {
        const auto more = load<kWidth>(from + part * part_pitch());
#pragma unroll
        for (int i = 0; i < kWidth; ++i) sum.value[i] += more.value[i];
      }
      Vector<T, kWidth> run;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        poison += 0 * sum.value[i];
        run.value[i] = narrow<T>(sum.value[i] * scale);
      }
      store(to, run);
    };
    if (planar) {
      constexpr int kRuns = kQuad / kWidth;
      int c = threadIdx.x / kRuns;
      const int slot = t.tile_quads.peel(c) * kQuad + threadIdx.x % kRuns * kWidth;
      const int offset = table[slot];
      for (; offset >= 0 && c < min(channels, kChunk<T>); c += 32 / kRuns * t.parts) {
        move(out + offset + c * channel_stride, memory + c * pitch() + slot);
      }
    } else {
      constexpr int kRuns = kChunk<T> / kWidth;
      const int c = threadIdx.x % kRuns * kWidth;
      for (int slot = threadIdx.x / kRuns; c < channels && slot < t.tile.pixels();
           slot += blockDim.x / kRuns) {
        if (table[slot] >= 0) move(out + table[slot] + c, memory + slot * pitch() + c);
      }
    }
    return poison == 0;
  }
};

// The zeros off the band carry a value that is not finite to pixels whose patch does not hold it,
// and a Wide weight may overflow a half: computes the block's outputs again by the definition.
template <class T>
__device__ __forceinline__ void recompute_tile(const Problem& p, const Gather& gather,
                                               const Block& block, int first_channel) {
  const Tiling& t = block.t;
  const int channels = min(t.chunks * kChunk<T>, t.channels - first_channel);
  for (int64_t item = threadIdx.x; item < int64_t{channels} * t.tile.pixels(); item += blockDim.x) {
    int64_t c = item;
    const Point at = block.pixel(position_of(t, t.tile, int(peel(c, t.tile.pixels()))));
    if (at.y >= t.y.size || at.x >= t.x.size) continue;
    dispatch_same_or_wide<T>(p.volume.dtype, [&](auto type) {
      gather_pixel<T, decltype(type), 1>(p, gather, block.sample, at.y, at.x, first_channel + c);
    });
  }
}

template <class T, Layout kLayout>
__global__ void __launch_bounds__(kMaxWarps * 32)
    banded_backward_kernel(const __grid_constant__ Args args) {
  const Tiling& t = args.plan.tiling;
  int index = blockIdx.x;
  const int job = args.jobs.peel(index);
  const int first_channel = t.splits.peel(index) * t.chunks * kChunk<T>;
  const int chunks = min(t.chunks, ceil_div(t.channels - first_channel, kChunk<T>));
  const Block block(t, index);
  const Gather& gather = args.gathers.job[job];
  const Operand& source = args.plan.input[job];
  const Origin origin = args.plan.origin[job];

  // The weights pass through the memory of the later stages and the collector.
  int* halo_table = reinterpret_cast<int*>(ptx::shared_memory());
  int* tile_table = halo_table + t.halo.pixels();
  char* stages = ptx::shared_memory() + t.table_bytes;
  const auto with_weight_reader = [&](auto&& body) {
    dispatch_same_or_wide<T>(args.problem.volume.dtype, [&](auto type) {
      using W = decltype(type);
      body(WeightReader<T, W>{block, args.problem.volume, origin, gather.mirrored, args.volume_runs,
                              reinterpret_cast<W*>(stages + t.early * t.stage_bytes)});
    });
  };

  int fetched = 0;
  const auto fetch = [&](int stage) {
    if (fetched < chunks) {
      const int c = first_channel + fetched * kChunk<T>;
      Stage<T, kLayout>::copy(stages + stage * t.stage_bytes, halo_table, t.halo.pixels(), source,
                              source.map.at<T>(block.sample, c, 0, 0), t.channels - c,
                              fetched < t.stages);
    }
    ptx::commit_copies();
    ++fetched;
  };

  block.fill_table(halo_table, t.halo, origin, source.map);
  block.fill_table(tile_table, t.tile, {}, gather.out);
  with_weight_reader([](const auto& reader) { reader.prefetch(); });
  ptx::commit_copies();
  __syncthreads();
#pragma unroll 1
  while (fetched < t.early) fetch(fetched);

  const Warp warp(block, origin);
  Weights<T> weights;
  ptx::wait_copies(t.early);
  __syncthreads();
  with_weight_reader([&](const auto& reader) { reader.read(weights, warp); });
  if (t.early < t.stages) __syncthreads();
#pragma unroll 1
  while (fetched < t.stages) fetch(fetched);

  const Collector<T> collector{t, reinterpret_cast<float*>(stages + t.stages * t.stage_bytes),
                               !gather.out.channels_last()};
  bool finite = true;
#pragma unroll 1
  for (int chunk = 0, stage = 0; chunk < chunks; ++chunk) {
    ptx::wait_copies(t.stages - 1);
    __syncthreads();
    Sums<T> sums = {};
    multiply<T, kLayout>(sums, weights, warp, stages + stage * t.stage_bytes);
    collector.put(sums, warp);
    __syncthreads();
    fetch(stage);
    if (++stage == t.stages) stage = 0;

    const int c = first_channel + chunk * kChunk<T>;
    dispatch_width<kRun>(args.out_runs[job], [&](auto width) {
      finite &= collector.template write<width>(gather.out.at<T>(block.sample, c, 0, 0),
                                                gather.out.channel, t.channels - c, tile_table,
                                                args.scale);
    });
  }
  if (__syncthreads_or(!finite)) recompute_tile<T>(args.problem, gather, block, first_channel);
}

bool output_has_runs(const Map& out, const Problem& p) {
  if (out.channels_last()) return p.channels % kRun == 0 && out.channel_vectors(kRun);
  return has_pixel_runs(out, p.x, 0);
}

}  // namespace

bool banded_backward(const Context& context, const Problem& problem) {
  const std::optional<Plan> plan = plan_backward(context, problem);
  if (!plan) return false;
  const Tiling& t = plan->tiling;
  const Gathers gathers(problem);
  const Args args{
      *plan,
      problem,
      gathers,
      Divisor(gathers.count),
      float(problem.scale),
      !problem.volume.channels_last() && volume_has_runs(problem, t.x),
      {output_has_runs(gathers.job[0].out, problem), output_has_runs(gathers.job[1].out, problem)}};
  const cuda::Grid grid{t.blocks, t.threads(), t.shared_memory};
  dispatch_up_to_float32(problem.second.dtype, [&](auto type) {
    using T = decltype(type);
    if (plan->layout == Layout::planar) {
      cuda::launch(context, "correlation.banded_backward.planar",
                   banded_backward_kernel<T, Layout::planar>, grid, args);
    } else {
      cuda::launch(context, "correlation.banded_backward.channels_last",
                   banded_backward_kernel<T, Layout::channels_last>, grid, args);
    }
  });
  return true;
}

}  // namespace matchops::correlation
