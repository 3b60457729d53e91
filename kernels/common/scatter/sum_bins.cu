// The second half of a scatter: every cell sums the points of its bins.
//
// Tiling: a warp owns a band of up to 31 rows of one span, and up to 128 bytes of channels. It
// walks down the rows of bins, each of which finishes one row of cells and starts the next. A band
// with a dense row is left to a second kernel, in which a whole block shares each of its rows.
//
//              span 0    span 1
//            +---------+---------+
//   band 0   | warp  | | warp  | |      Row y of the bins adds to rows y and y + 1 of the cells,
//            |       v |       v |      so a warp starts with the row of bins above its band.
//            +---------+---------+
//   band 1   | warp  | | warp  | |
//            |       v |       v |
//            +---------+---------+
#include "common/reduce.cuh"
#include "common/scatter/row_sums.cuh"
#include "common/tensor.h"

namespace matchops::scatter {
namespace {

constexpr int kWarps = 4;

// The blocks that are resident on a multiprocessor.
template <class T, int kRun>
constexpr int kResident = kRun > 4               ? 4
                          : sizeof(T) * kRun > 8 ? 6
                                                 : 8;

template <class Layers>
struct BandSumArgs {
  static constexpr bool kBackwards =
      Layers::kInMemory;  // as the last layers are usually the densest

  Job job;
  Slice slice;
  PointBins bins;
  Layers layers;
  Divisor chunks, samples;
  int across;  // planes * chunks

  __device__ __forceinline__ int bands() const {
    if constexpr (Layers::kInMemory) {
      return across * layers.table[layers.count()].first_band;
    } else {
      return across * layers.only.bands();
    }
  }

  // Takes a band's sample off its index, and leaves its number in the layer that is returned.
  __device__ __forceinline__ decltype(auto) find(int& index, int& sample) const {
    if constexpr (Layers::kInMemory) {
      sample = samples.peel(index);
      int layer = 0;
      for (int first = 1; first < layers.count(); first += 32) {
        const int other = min(first + int(threadIdx.x % 32), layers.count());
        layer += __popc(__ballot_sync(~0u, layers.table[other].first_band <= index));
      }
      index -= layers.table[layer].first_band;
      return layers[layer];
    } else {
      sample = layers.only.span_bands.divide(layers.only.spans.divide(index));
      return layers[0];
    }
  }
};

// One warp's work. The whole warp must call each of these.
template <class T, int kRun>
struct WarpBand {
  Sources<T, kRun> sources;
  T* to;  // this lane's channels in the first row
  int64_t row_pitch;
  int channels;  // that exist from there on
  int rows;
  Range lane_range;  // lane r has that of row r of the bins

  template <class BandSumArgs>
  __device__ __forceinline__ WarpBand(const BandSumArgs& args, int index) {
    const Job& job = args.job;
    const int lane = threadIdx.x % 32, pitch = job.groups * job.channels;
    if constexpr (BandSumArgs::kBackwards) index = args.bands() - 1 - index;
    const int chunk = args.chunks.peel(index) * 8 * kRun, group = args.slice.groups.peel(index);
    int in_slice;
    const Layer& layer = args.find(index, in_slice);
    const int span = layer.spans.peel(index), top = layer.span_bands.peel(index) * layer.band_rows;
    const int64_t sample = args.slice.first_sample + in_slice;
    const int channel = (args.slice.first_group + group) * job.channels + chunk;
    const int x = span * kSpan + lane / 4, mine = sources.channel(lane % 4 * 2);
    sources = {static_cast<const Record<Wide<T>>*>(args.bins.records),
               static_cast<const T*>(job.from) + sample * job.sources * pitch + channel, pitch,
               job.channels - chunk};
    to = ptx::pinned(static_cast<T*>(job.to) +
                     (sample * job.cells + layer.first_cell + top * layer.width + x) * pitch +
                     channel + mine);
    row_pitch = int64_t{layer.width} * pitch;
    channels = ptx::pinned(x < layer.width ? sources.channels - mine : 0);
    rows = min(layer.band_rows, layer.height - top);
    const int plane = in_slice * args.slice.groups.value + group;
    const int* ends = args.bins.ends + (plane * args.layers.per_plane +
                                        layer.row(top - 1 + min(lane, rows)) + 2 * span);
    lane_range = {ends[0], ends[2], ends[3]};
  }

  __device__ __forceinline__ Range range(int row) const {
    return {__shfl_sync(~0u, lane_range.begin, row), __shfl_sync(~0u, lane_range.next_span, row),
            __shfl_sync(~0u, lane_range.end, row)};
  }

  template <class Layers>
  __device__ __forceinline__ bool dense(const Layers& layers) const {
    const int points = lane_range.end - lane_range.begin;
    if constexpr (Layers::kInMemory) {
      const int all = warp_sum(threadIdx.x % 32 <= rows ? points : 0);
      if (all > 2 * layers.band_points) return true;
    }
    return __any_sync(~0u, points > kMaxWarpPoints);
  }

  __device__ __forceinline__ void write(int row, const Wide<T> (&sums)[2 * kRun]) const {
    T* cell = to + row * row_pitch;
    if constexpr (kRun * sizeof(T) == 16) {
      const auto runs = bit_cast<Vector<Vector<T, kRun>, 2>>(narrow<T>(sums));
      if (channels > 0) store_global(cell, runs.value[0]);
      if (channels > 4 * kRun) store_global(cell + 4 * kRun, runs.value[1]);
    } else if constexpr (kRun > 1) {
      if (channels > 0) store_global(cell, narrow<T>(sums));
    } else {
      if (channels > 0) cell[0] = narrow<T>(sums[0]);
      if (channels > 1) cell[1] = narrow<T>(sums[1]);
    }
  }
};

template <bool kTensorCores, class T, int kRun, class BandSumArgs>
__device__ __forceinline__ void walk(const BandSumArgs& args, int index) {
  const WarpBand<T, kRun> band(args, index);
  if (band.dense(args.layers)) return;
  Wide<T> from_above[2 * kRun] = {};
  Range range = band.range(0);
  auto ahead = band.sources.fetch(range);
#pragma unroll 1
  for (int row = 0; row <= band.rows; ++row) {
    const Range next = band.range(min(row + 1, band.rows));
    const auto sums =
        RowSums<T, kRun>::template over<kTensorCores>(band.sources, range, next, ahead);
    range = next;
    Wide<T> finished[2 * kRun];
#pragma unroll
    for (int c = 0; c < 2 * kRun; ++c) {
      finished[c] = from_above[c] + sums.top(c);
      from_above[c] = sums.bottom(c);
    }
    if (row > 0) band.write(row - 1, finished);
  }
}

template <class T, int kRun, bool kTensorCores, class Layers>
__global__ void __launch_bounds__(kWarps * 32, kResident<T, kRun>)
    sum_kernel(const __grid_constant__ BandSumArgs<Layers> args) {
  int index = blockIdx.x * kWarps + ptx::warp_index();
  ptx::await_previous_kernel();
  // The host can only guess how many bands a table has.
#pragma unroll 1
  for (; index < args.bands(); index += gridDim.x * kWarps) {
    walk<kTensorCores, T, kRun>(args, index);
    if constexpr (!Layers::kInMemory) break;
  }
}

template <bool kTensorCores, class T, int kRun, class BandSumArgs>
__device__ __forceinline__ void walk_together(const BandSumArgs& args, int index) {
  using W = Wide<T>;
  __shared__ W parts[kDenseBandWarps][2 * kRun][32];
  const WarpBand<T, kRun> band(args, index);
  const int lane = threadIdx.x % 32, warp = ptx::warp_index();
  W from_above[2 * kRun] = {};
#pragma unroll 1
  for (int row = 0; row <= band.rows; ++row) {
    const Range range = band.range(row);
    const int each =
        min(kMaxWarpPoints, round_up(ceil_div(range.end - range.begin, kDenseBandWarps), 8));
#pragma unroll
    for (int c = 0; c < 2 * kRun; ++c) parts[warp][c][lane] = from_above[c], from_above[c] = 0;
#pragma unroll 1
    for (int begin = range.begin + warp * each; begin < range.end;
         begin += kDenseBandWarps * each) {
      const Range part{begin, range.next_span, min(begin + each, range.end)};
      auto ahead = band.sources.fetch(part);
      const auto sums =
          RowSums<T, kRun>::template over<kTensorCores>(band.sources, part, {}, ahead);
#pragma unroll
      for (int c = 0; c < 2 * kRun; ++c)
        parts[warp][c][lane] += sums.top(c), from_above[c] += sums.bottom(c);
    }
    __syncthreads();
    if (warp == 0 && row > 0) {
      W finished[2 * kRun] = {};
#pragma unroll
      for (int i = 0; i < 2 * kRun * kDenseBandWarps; ++i)
        finished[i / kDenseBandWarps] += parts[i % kDenseBandWarps][i / kDenseBandWarps][lane];
      band.write(row - 1, finished);
    }
    __syncthreads();
  }
}

// Neighbouring bands go to different blocks, as they are likely to be dense together.
template <class T, int kRun, bool kTensorCores, class Layers>
__global__ void __launch_bounds__(kDenseBandWarps * 32, kRun > 4 ? 1 : 2)
    dense_bands_kernel(const __grid_constant__ BandSumArgs<Layers> args) {
  __shared__ bool dense[kDenseBandWarps];
  ptx::await_previous_kernel();
  const int warp = ptx::warp_index(), bands = args.bands();
#pragma unroll 1
  for (int first = blockIdx.x; first < bands; first += kDenseBandWarps * gridDim.x) {
    const int index = first + warp * gridDim.x;
    const bool mine = index < bands && WarpBand<T, kRun>(args, index).dense(args.layers);
    if (threadIdx.x % 32 == 0) dense[warp] = mine;
    if (!__syncthreads_or(mine)) continue;
#pragma unroll 1
    for (int other = 0; other < kDenseBandWarps; ++other) {
      if (dense[other]) walk_together<kTensorCores, T, kRun>(args, first + other * gridDim.x);
    }
    __syncthreads();
  }
}

// The rows of a band. Each band also reads the row of bins above it, and a last wave of warps takes
// as long as a full one.
int band_height(int height, int64_t bands_across, int resident_warps) {
  const auto cost = [&](int rows) {
    return ceil_div(bands_across * ceil_div(height, rows), resident_warps) * (rows + 2);
  };
  int best = 1;
  for (int rows = 2; rows <= std::min(height, kMaxBandRows); ++rows) {
    if (cost(rows) < cost(best)) best = rows;
  }
  return best;
}

template <class T, int kRun, bool kTensorCores, class Layers>
void launch(const Context& context, const char* name, BandSumArgs<Layers> args) {
  const Job& job = args.job;
  args.chunks = Divisor(ceil_div(job.channels, 8 * kRun));
  args.across = args.slice.planes() * args.chunks.value;
  const int multiprocessors = cuda::device_info(context.device).multiprocessors;
  int64_t bands = args.across;
  if constexpr (Layers::kInMemory) {
    bands *= 2 * ceil_div(effort(job), args.layers.band_points) + args.layers.count();
  } else {
    Layer& layer = args.layers.only;
    layer.cut_into_bands(band_height(layer.height, bands * layer.spans.value,
                                     multiprocessors * kResident<T, kRun> * kWarps));
    bands *= layer.bands();
  }
  cuda::launch(context, name, sum_kernel<T, kRun, kTensorCores, Layers>,
               {std::min<int64_t>(ceil_div(bands, kWarps), 1 << 26), kWarps * 32}, args);
  cuda::launch(context, "scatter.dense_bands", dense_bands_kernel<T, kRun, kTensorCores, Layers>,
               {std::min<int64_t>(bands, 2 * multiprocessors), kDenseBandWarps * 32}, args);
}

template <class Layers>
void run(const Context& context, const Job& job, const Slice& slice, const PointBins& bins,
         const Layers& layers) {
  const BandSumArgs<Layers> args{job, slice, bins, layers, {}, Divisor(slice.samples)};
  dispatch(job.dtype, [&](auto type) {
    using T = decltype(type);
    if constexpr (sizeof(T) <= 4) {
      const auto suits = [&](int run) {
        return job.channels > 4 * run && job.channels % (2 * run) == 0 &&
               aligned(job.from, run * sizeof(T)) && aligned(job.to, 2 * run * sizeof(T));
      };
      if (cuda::device_info(context.device).arch >= 80) {
        if constexpr (sizeof(T) == 2 && !Layers::kInMemory) {
          if (job.channels % 64 == 0 && aligned(job.from, 16) && aligned(job.to, 16))
            return launch<T, 8, true>(context, "scatter.sum.64", args);
        }
        if (suits(4)) return launch<T, 4, true>(context, "scatter.sum.32", args);
        if (suits(2)) return launch<T, 2, true>(context, "scatter.sum.16", args);
        return launch<T, 1, true>(context, "scatter.sum.8", args);
      }
    }
    launch<T, 1, false>(context, "scatter.sum.general", args);
  });
}

}  // namespace

void sum_bins(const Context& context, const Job& job, const Slice& slice, const PointBins& bins,
              const OneLayer& layers) {
  run(context, job, slice, bins, layers);
}

void sum_bins(const Context& context, const Job& job, const Slice& slice, const PointBins& bins,
              const LayerTable& layers) {
  run(context, job, slice, bins, layers);
}

}  // namespace matchops::scatter
