// Sorts the sources by counting, or by radix in deterministic mode.
#include "common/scatter/sorting.cuh"
#include "sampling/splat/bins.cuh"

namespace matchops::splat {
namespace {

constexpr int kThreads = 256, kEach = 2;

struct SourceSortArgs {
  Problem p;
  SourceBins bins;
  int count;
  // Each source's bin, and its place in that. When counting, a rank that is below
  // 2^spare_bits - 1 is kept in the label's low bits instead.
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
    label_kernel(const __grid_constant__ SourceSortArgs args) {
  ptx::await_previous_kernel();
  int bins[kEach], ranks[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    bins[i] = args.bins.of_source<W, kDims>(args.p, min(args.source(i), args.count - 1));
    if (args.source(i) >= args.count) bins[i] = -1;
  }
  if (args.p.deterministic) {
    // The radix sort wants the sources beside their bins, and those that have none last. It finds
    // where a label ends, so these are one more than the bins.
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      ranks[i] = args.source(i);
      bins[i] = bins[i] < 0 ? args.bins.count() : bins[i] + 1;
    }
  } else {
    scatter::take_places(ranks, args.bins.begins, bins);
  }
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

}  // namespace

Sorter::Sorter(const Context& context, const Problem& p, int samples, int64_t extra_bytes)
    : context_(context), p_(p), pitch_(round_up(int64_t{samples} * p.cells, 64)) {
  const int64_t arrays = (p.deterministic ? 4 : 3) * pitch_;
  const int64_t counters =
      round_up(samples * (bins_per_sample(p) + int64_t{1}) + pitch_ / kLargeBin, 64);
  arrays_ = static_cast<int*>(context.scratch((arrays + counters) * sizeof(int) + extra_bytes));
  counters_ = arrays_ + arrays;
  extra_ = counters_ + counters;
}

SourceBins Sorter::sort(int64_t first_sample, int samples) const {
  const SourceBins bins{first_sample, samples, bins_per_sample(p_), Divisor(p_.cells), counters_};
  int *taken = counters_ + bins.count(), *marks = taken + samples;
  SourceSortArgs args{
      p_, bins, samples * p_.cells, arrays_, arrays_ + pitch_, arrays_ + 2 * pitch_, marks};
  if (!p_.deterministic) {
    args.spare_bits = std::min(31 - ceil_log2(bins.count()), 8);
    cuda::zero(context_, counters_,
               (marks + ceil_div(args.count, kLargeBin) - counters_) * sizeof(int));
  }
  p_.dispatch_shape([&](auto type, auto dims) {
    cuda::launch(context_, "splat.label", label_kernel<decltype(type), dims>, args.grid(), args);
  });
  if (p_.deterministic) {
    const scatter::SortBuffers buffers{args.labels, args.sources, args.ranks, arrays_ + 3 * pitch_};
    args.bins.sources =
        scatter::sort_points(context_, buffers, args.count, counters_, bins.count());
    args.bins.marks = args.bins.sources == args.ranks ? args.labels : args.sources;
    args.bins.mark_pitch = kLargeBin;
    return args.bins;
  }
  const int per_row = p_.size[p_.dims - 1].value + 2;
  scatter::counts_to_beginnings(
      context_, {counters_, samples, bins.per_sample / per_row, per_row, taken}, p_.cells);
  cuda::launch(context_, "splat.fill", fill_kernel, args.grid(), args);
  args.bins.sources = args.sources;
  args.bins.marks = marks;
  args.bins.mark_pitch = 1;
  return args.bins;
}

}  // namespace matchops::splat
