// Sorts the sources by counting, or by radix in deterministic mode.
#include "common/sort/counting.cuh"
#include "sampling/splat/bins.cuh"

namespace matchops::splat {
namespace {

constexpr int kThreads = 256, kEach = 2;

struct SourceSortArgs {
  Problem p;
  SourceBins bins;
  int count;
  int* counts;  // of each bin, which become SourceBins::begins
  // Each source's bin, and its rank in that. A rank below 2^spare_bits - 1 is kept in the label's
  // low bits instead.
  int *labels, *ranks;
  int *sources, *marks;
  int spare_bits;

  __device__ __forceinline__ int large_rank() const { return (1 << spare_bits) - 1; }

  cuda::Grid grid() const { return {ceil_div(count, kEach * kThreads), kThreads}; }

  __device__ __forceinline__ int source(int i) const {
    return (blockIdx.x * kEach + i) * kThreads + threadIdx.x;
  }
};

template <class W, int kDims>
__global__ void __launch_bounds__(kThreads)
    count_kernel(const __grid_constant__ SourceSortArgs args) {
  ptx::await_previous_kernel();
  int bins[kEach], ranks[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    bins[i] = args.bins.of_source<W, kDims>(args.p, min(args.source(i), args.count - 1));
    if (args.source(i) >= args.count) bins[i] = -1;
  }
  sort::take_places(ranks, args.counts, bins);
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (args.source(i) >= args.count) break;
    args.labels[args.source(i)] =
        bins[i] * (1 << args.spare_bits) + min(ranks[i], args.large_rank());
    if (ranks[i] >= args.large_rank()) args.ranks[args.source(i)] = ranks[i];
  }
}

__global__ void __launch_bounds__(kThreads)
    fill_kernel(const __grid_constant__ SourceSortArgs args) {
  ptx::await_previous_kernel();
  int bins[kEach], places[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) bins[i] = args.labels[min(args.source(i), args.count - 1)];
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    int rank = bins[i] & args.large_rank();
    if (rank == args.large_rank()) rank = args.ranks[min(args.source(i), args.count - 1)];
    bins[i] >>= args.spare_bits;
    places[i] = args.bins.begins[max(bins[i], 0)] + rank;
  }
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (bins[i] < 0 || args.source(i) >= args.count) continue;
    args.sources[places[i]] = args.source(i);
    if (unsigned(places[i]) % kLargeBin == 0)
      args.marks[unsigned(places[i]) / kLargeBin] = bins[i] + 1;
  }
}

template <class W, int kDims>
struct BinOfSource {
  Problem p;
  SourceBins bins;

  __device__ __forceinline__ int operator()(int source) const {
    return bins.of_source<W, kDims>(p, source);
  }
};

}  // namespace

void Sorter::take(Arena& arena, int samples) {
  const int64_t sources = int64_t{samples} * p_.cells,
                bins = int64_t{samples} * bins_per_sample(p_);
  if (p_.deterministic) return radix_.take(arena, sources, bins - 1);
  for (int** array : {&labels_, &ranks_, &sources_}) arena.take(*array, sources);
  arena.take(counters_, bins + samples + ceil_div(sources, kLargeBin));
}

SourceBins Sorter::run(int64_t first_sample, int samples) const {
  const SourceBins bins{first_sample, samples, bins_per_sample(p_), Divisor(p_.cells)};
  return p_.deterministic ? by_radix(bins) : by_counting(bins);
}

SourceBins Sorter::by_counting(SourceBins bins) const {
  // The counters of the bins and of the samples and the marks lie together, to be zeroed at once.
  const int count = bins.samples * p_.cells, per_row = p_.size[p_.dims - 1].value + 2;
  int *taken = counters_ + bins.count(), *marks = taken + bins.samples;
  cuda::zero(context_, counters_, (marks + ceil_div(count, kLargeBin) - counters_) * sizeof(int));
  bins.begins = counters_;
  bins.sources = sources_;
  bins.marks = marks;
  bins.mark_pitch = 1;
  const int spare_bits = std::min(31 - ceil_log2(bins.count()), 8);
  const SourceSortArgs args{p_,     bins,     count, counters_, labels_,
                            ranks_, sources_, marks, spare_bits};
  p_.dispatch_shape([&](auto type, auto dims) {
    cuda::launch(context_, "splat.count", count_kernel<decltype(type), dims>, args.grid(), args);
  });
  sort::counts_to_beginnings(
      context_, {counters_, bins.samples, bins.per_sample / per_row, per_row, taken}, p_.cells);
  cuda::launch(context_, "splat.fill", fill_kernel, args.grid(), args);
  return bins;
}

SourceBins Sorter::by_radix(SourceBins bins) const {
  sort::Sorted sorted;
  p_.dispatch_shape([&](auto type, auto dims) {
    // The last bin is empty, and only says where the one before it ends.
    sorted = sort::sort_by_bin(context_, radix_, bins.samples * p_.cells, bins.count() - 1,
                               BinOfSource<decltype(type), dims>{p_, bins});
  });
  bins.begins = sorted.begins;
  bins.sources = sorted.points;
  bins.marks = sorted.labels;
  bins.mark_pitch = kLargeBin;
  return bins;
}

}  // namespace matchops::splat
