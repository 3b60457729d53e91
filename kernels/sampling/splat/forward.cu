// Forward warping as a gather over sorted sources (bins.cuh).
//
// Tiling: a block owns 256 cells and up to 16 channels. It copies the sources of the bins around
// them into shared memory, with a thread for each source, and then each cell's thread goes through
// those of its own bins. A tile with more sources than fit takes several rounds.
// Why: bins hold anything from none to several sources. Going over them straight from global memory
// would leave most lanes waiting, and fetch each value 2^dims times.
//
//   b b b b b b      In 2D. Each c is a cell of the tile, with a thread, and also the bin of the
//   b c c c c c      sources whose corner 0 is that cell. The tile also needs the bins marked b.
//   b c B B c c      The thread of cell X gathers from its own bin and the three marked B.
//   b c B X c c
#include <cub/block/block_scan.cuh>

#include "sampling/splat/large_bins.cuh"
#include "sampling/splat/strategies.h"
#include "sampling/splat/tiling.h"

namespace matchops::splat {
namespace {

constexpr int kThreads = kTileCells;

using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

template <class J>
struct SplatForwardArgs : J {
  Tiling tiling;
};

// The shares of staged sources. get(at, corner, upper) is CellSum::add's part and weight for that
// corner, moved to the upper side of the last axis if so asked.
template <class J, int kCapacity, int kDims = J::kAxes>
struct StagedShares {
  using W = typename J::Wide;

  Shares<W, kDims> shares[kCapacity];

  __device__ __forceinline__ void put(int at, const Shares<W, kDims>& its) { shares[at] = its; }

  __device__ __forceinline__ Vector<W, 2> get(int at, int corner, bool upper) const {
    const Shares<W, kDims> its = shares[at];
    const W share = its.share(corner, kDims - 1) * its.along(kDims - 1, upper);
    return {J::Sum::part(share, its.weight), its.weight};
  }
};

// In 2D the shares are multiplied out when they are staged. In 3D that would take shared memory
// that is more use as L1 cache.
template <class J, int kCapacity>
struct StagedShares<J, kCapacity, 2> {
  using W = typename J::Wide;

  Vector<W, 2> rows[2 + J::kSoftmax][kCapacity];  // the parts of each row, and the weight

  __device__ __forceinline__ void put(int at, const Shares<W, 2>& its) {
    const auto part = [&](int corner) { return J::Sum::part(its.share(corner), its.weight); };
    rows[0][at] = {part(0), part(1)};
    rows[1][at] = {part(2), part(3)};
    if constexpr (J::kSoftmax) rows[2][at].value[0] = its.weight;
  }

  __device__ __forceinline__ Vector<W, 2> get(int at, int corner, bool upper) const {
    const auto [left, right] = load<2>(rows[corner / 2][at].value).value;
    return {upper ? right : left, rows[1 + J::kSoftmax][at].value[0]};
  }
};

template <class J>
struct Stage {
  using W = typename J::Wide;
  static constexpr int kCapacity = J::kAxes == 2 ? 480 : 640, kEach = ceil_div(kCapacity, kThreads);

  Vector<W, 4> values[J::kQuads][kCapacity + 2];  // the padding spreads one source's over the banks
  StagedShares<J, kCapacity> shares;
  int sources[kCapacity];
  int begins[kMaxBins + 1];  // of each bin among the tile's sources, which leave out large bins
  Scan::TempStorage scan;
};

template <class J>
class CellTile {
  using W = typename J::Wide;
  using Sum = typename J::Sum;
  using Staged = Stage<J>;
  static constexpr int kDims = J::kAxes, kQuads = J::kQuads;

 public:
  __device__ __forceinline__ explicit CellTile(const SplatForwardArgs<J>& args)
      : args_(args),
        p_(args.p),
        t_(args.tiling),
        stage_(*reinterpret_cast<Staged*>(ptx::shared_memory())) {
    int block = blockIdx.x, thread = threadIdx.x;
    chunk_ = args.chunks.peel(block);
#pragma unroll
    for (int axis = kDims - 1; axis >= 0; --axis) {
      origin_[axis] = t_.tiles[axis].peel(block) << t_.shift[axis];
      mine_[axis] = thread & ((1 << t_.shift[axis]) - 1);
      thread >>= t_.shift[axis];
    }
    index_ = block;
  }

  __device__ __forceinline__ void run() {
    int places[kBinsEach] = {}, counts[kBinsEach] = {}, begins[kBinsEach], total;
    bool has_large_bins = false;
    if (kBinsEach * threadIdx.x < t_.bin_count) {
      find_pair(places, counts);
#pragma unroll
      for (int& count : counts) {
        if (count >= kLargeBin) count = 0, has_large_bins = true;
      }
    }
    Scan(stage_.scan).ExclusiveSum(counts, begins, total);
#pragma unroll
    for (int i = 0; i < kBinsEach; ++i) stage_.begins[kBinsEach * threadIdx.x + i] = begins[i];
    if (threadIdx.x == 0) stage_.begins[kMaxBins] = total;

    Sum sum;
#pragma unroll 1
    for (int first = 0; first == 0 || first < total; first += Staged::kCapacity) {
#pragma unroll
      for (int i = 0; i < kBinsEach; ++i) {
        const int begin = begins[i] - first, end = min(begin + counts[i], Staged::kCapacity);
#pragma unroll 1
        for (int at = max(begin, 0); at < end; ++at) stage_.sources[at] = places[i] + at - begin;
      }
      has_large_bins = __syncthreads_or(has_large_bins);
      copy_sources(min(total - first, Staged::kCapacity));
      __syncthreads();
      add_sources(sum, first);
    }
    if (has_large_bins) add_large_bins(sum);
    write(sum);
  }

 private:
  __device__ __forceinline__ int64_t sample() const { return args_.bins.first_sample + index_; }
  __device__ __forceinline__ int channel() const { return chunk_ * 4 * kQuads; }

  __device__ __forceinline__ int last() const {
    return min(p_.channels - channel(), J::kChannels) - 1;
  }

  // Where this thread's two bins begin in SourceBins::sources, and their sizes.
  __device__ __forceinline__ void find_pair(int (&places)[2], int (&counts)[2]) const {
    constexpr int kLast = kDims - 1;
    int index = 2 * threadIdx.x, cell[kDims];
    bool valid = true;
#pragma unroll
    for (int axis = kLast; axis >= 0; --axis) {
      cell[axis] = origin_[axis] + (axis ? t_.bins[axis].peel(index) : index) - 1;
      valid &= cell[axis] < p_.size[axis].value;
    }
    if (!valid) return;
    const bool both =
        cell[kLast] + 1 < min(p_.size[kLast].value, origin_[kLast] + (1 << t_.shift[kLast]));
    const int* begins = args_.bins.sorted.begins + args_.bins.of_cell(p_, index_, cell);
    places[0] = begins[0], places[1] = begins[1];
    counts[0] = places[1] - places[0], counts[1] = begins[1 + both] - places[1];
  }

  // This thread's cell, or -1 if it is past the end.
  __device__ __forceinline__ int cell() const {
    int cell = 0;
    bool valid = true;
#pragma unroll
    for (int axis = 0; axis < kDims; ++axis) {
      cell = cell * p_.size[axis].value + origin_[axis] + mine_[axis];
      valid &= origin_[axis] + mine_[axis] < p_.size[axis].value;
    }
    return valid ? cell : -1;
  }

  // Stage::sources comes with their places in SourceBins::sources.
  __device__ __forceinline__ void copy_sources(int count) {
    int sources[Staged::kEach];
#pragma unroll
    for (int i = 0; i < Staged::kEach; ++i) {
      const int at = i * kThreads + threadIdx.x;
      if (at < count) sources[i] = args_.bins.sorted.points[stage_.sources[at]] - index_ * p_.cells;
    }
#pragma unroll
    for (int i = 0; i < Staged::kEach; ++i) {
      const int at = i * kThreads + threadIdx.x;
      if (at < count) stage_.sources[at] = sources[i];
    }
    if (p_.value.quads) __syncthreads();
    const Field values = p_.value.from(sample(), channel());
    const Field flows = p_.flow.from(sample()), weights = p_.weight.from(sample());
    const int last = this->last();
#pragma unroll 1
    for (int first = 0; first < count; first += kThreads) {
      // With vectors, neighbouring lanes take the quads of one source.
      const int mine = first + threadIdx.x;
      const auto spread = [&](int i) { return first + (i * kThreads + threadIdx.x) / kQuads; };
      if (!values.quads && mine >= count) break;
      const int source = stage_.sources[min(mine, count - 1)];
      Vector<W, 4> quads[kQuads];
      dispatch_narrower<W>(values.dtype, [&](auto type) {
        using T = decltype(type);
        if (values.quads) {
#pragma unroll
          for (int i = 0; i < kQuads; ++i) {
            const int its = stage_.sources[min(spread(i), count - 1)];
            quads[i] = load_quad<true, T>(values, threadIdx.x % kQuads * 4, last, its);
          }
        } else {
#pragma unroll
          for (int q = 0; q < kQuads; ++q)
            quads[q] = load_quad<false, T>(values, 4 * q, last, source);
        }
      });
      if (J::kChannels == 3) quads[0].value[3] = 0;  // which saves its load
      W flow[kDims], weight[1] = {1};
      flows.read(flow, source);
      if (p_.weight.data) weights.read(weight, source);
      if (mine < count) stage_.shares.put(mine, Shares<W, kDims>::of(p_, flow, weight[0]));
#pragma unroll
      for (int i = 0; i < kQuads; ++i) {
        if (!values.quads) {
          stage_.values[i][mine] = quads[i];
        } else if (spread(i) < count) {
          stage_.values[threadIdx.x % kQuads][spread(i)] = quads[i];
        }
      }
    }
  }

  // The two bins of a cell that differ in the last axis follow each other.
  __device__ __forceinline__ void add_sources(Sum& sum, int first) const {
#pragma unroll
    for (int corner = 0; corner < J::kCorners; corner += 2) {
      int bin = 0;
#pragma unroll
      for (int axis = 0; axis < kDims; ++axis) {
        bin = bin * t_.bins[axis].value + mine_[axis] + !is_upper<kDims>(corner + 1, axis);
      }
      const int middle = stage_.begins[bin + 1] - first;
      const int end = min(stage_.begins[bin + 2] - first, Staged::kCapacity);
#pragma unroll 1
      for (int at = max(stage_.begins[bin] - first, 0); at < end; ++at) {
        const auto [part, weight] = stage_.shares.get(at, corner, at < middle).value;
        Vector<W, 4> quads[kQuads];
#pragma unroll
        for (int q = 0; q < kQuads; ++q) quads[q] = stage_.values[q][at];
        sum.add(part, weight, flatten(quads).value);
      }
    }
  }

  __device__ __forceinline__ void add_large_bins(Sum& sum) const {
    if (cell() < 0) return;
#pragma unroll 1
    for (int corner = 0; corner < J::kCorners; ++corner) {
      int cell[kDims];
#pragma unroll
      for (int axis = 0; axis < kDims; ++axis) {
        cell[axis] = origin_[axis] + mine_[axis] - is_upper<kDims>(corner, axis);
      }
      args_.add_large_bin(sum, args_.bins.of_cell(p_, index_, cell), chunk_, corner);
    }
  }

  // Channels-last results pass through shared memory, so that neighbouring lanes write one cell's.
  __device__ __forceinline__ void write(Sum& sum) {
    const int mine = cell();
    if (p_.totals && chunk_ == 0 && mine >= 0) p_.totals_of<W>(sample())[mine] = sum.totals;
    sum.divide(p_, J::kSoftmax ? sum.totals.top : 0);
    const auto quad = [&](int q) {
      Vector<W, 4> four{};
#pragma unroll
      for (int i = 0; i < min(4, J::kChannels); ++i) four.value[i] = sum.sums[4 * q + i];
      return four;
    };
    if (p_.out.quads) {
      __syncthreads();
      stage_.sources[threadIdx.x] = mine;
#pragma unroll
      for (int q = 0; q < kQuads; ++q) stage_.values[q][threadIdx.x] = quad(q);
      __syncwarp();
    }
    const Field out = p_.out.from(sample(), channel());
    const int last = this->last(), lane = threadIdx.x % 32;
    dispatch_narrower<W>(out.dtype, [&](auto type) {
      using T = decltype(type);
      if (out.quads) {
#pragma unroll
        for (int i = 0; i < kQuads; ++i) {
          const int q = lane % kQuads, at = threadIdx.x - lane + (32 * i + lane) / kQuads;
          const int its = stage_.sources[at];
          if (its >= 0) store_quad<true, T>(out, 4 * q, last, its, stage_.values[q][at]);
        }
      } else if (mine >= 0) {
#pragma unroll
        for (int q = 0; q < kQuads; ++q) store_quad<false, T>(out, 4 * q, last, mine, quad(q));
      }
    });
  }

  const SplatForwardArgs<J>& args_;
  const ForwardParams& p_;
  const Tiling& t_;
  Staged& stage_;
  int index_, chunk_;  // the sample's index in SourceBins, and the chunk of channels
  int origin_[kDims], mine_[kDims];
};

// The blocks that are resident on a multiprocessor. With few channels they mostly wait for memory,
// so there are more of them.
template <class J>
constexpr int resident() {
  if (sizeof(typename J::Wide) == 8) return 1;
  if (J::kAxes == 2 && J::kQuads == 1) return cuda::kMultiprocessorThreads / kThreads;
  return std::min(J::kQuads > 2 ? 4 : 5, cuda::kMultiprocessorThreads / kThreads);
}

template <class J>
__global__ void __launch_bounds__(kThreads, resident<J>())
    gather_kernel(const __grid_constant__ SplatForwardArgs<J> args) {
  CellTile<J> tile(args);
  ptx::await_previous_kernel();
  tile.run();
}

template <class J>
void run(const Context& context, const ForwardParams& p, const char* name) {
  SplatForwardArgs<J> args{{p, {}, Divisor(ceil_div(p.channels, 4 * J::kQuads))}, choose_tiling(p)};
  int64_t blocks = args.chunks.value;  // for each sample
  for (int axis = 0; axis < p.dims; ++axis) blocks *= args.tiling.tiles[axis].value;
  // As many samples at a time as keep all counts within 32 bits.
  const int64_t most = limits().indices / std::max<int64_t>(Sorter::bins_per_sample(p), blocks);
  const int samples = int(std::clamp<int64_t>(most, 1, p.batch));
  const int64_t pieces = J::slots(samples * p.cells) * args.chunks.value * J::kCorners;
  Sorter sorter(context, p);
  Arena::allocate(context, [&](Arena& arena) {
    sorter.take(arena, samples);
    arena.take(args.pieces, pieces);
  });
  for (int64_t first = 0; first < p.batch; first += samples) {
    args.bins = sorter.run(first, int(std::min<int64_t>(samples, p.batch - first)));
    cuda::launch(context, "splat.large_bins", large_bins_kernel<J>,
                 cuda::grid_for(args.large_bin_threads(), 128), J(args));
    cuda::launch(context, name, gather_kernel<J>,
                 {args.bins.samples * blocks, kThreads, sizeof(Stage<J>)}, args);
  }
}

}  // namespace

void gather_forward(const Context& context, const ForwardParams& p, int block_channels) {
  p.dispatch_shape([&](auto type, auto dims) {
    using W = decltype(type);
    const auto with = [&](auto channels, const char* name) {
      p.softmax ? run<ForwardJob<W, dims, channels, true>>(context, p, name)
                : run<ForwardJob<W, dims, channels, false>>(context, p, name);
    };
    if constexpr (sizeof(W) == 4 && dims == 2) {
      if (block_channels == 16) return with(std::integral_constant<int, 16>{}, "splat.gather.16");
      if (block_channels == 3) return with(std::integral_constant<int, 3>{}, "splat.gather.3");
    }
    if constexpr (sizeof(W) == 4) {
      if (block_channels == 8) return with(std::integral_constant<int, 8>{}, "splat.gather.8");
    }
    with(std::integral_constant<int, 4>{}, "splat.gather.4");
  });
}

}  // namespace matchops::splat
