// Sorts the sources by counting, or by radix in deterministic mode.
#include "sampling/splat/bins.cuh"

namespace matchops::splat {
namespace {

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
  counting_.take(arena, sources, bins, samples);
}

SourceBins Sorter::run(int64_t first_sample, int samples) const {
  SourceBins bins{first_sample, samples, bins_per_sample(p_), Divisor(p_.cells)};
  const int sources = samples * p_.cells, per_row = p_.size[p_.dims - 1].value + 2;
  p_.dispatch_shape([&](auto type, auto dims) {
    const BinOfSource<decltype(type), dims> bin_of{p_, bins};
    // The last bin is empty, and only says where the one before it ends.
    bins.sorted = p_.deterministic
                      ? sort::sort_by_bin(context_, radix_, sources, bins.count() - 1, bin_of)
                      : sort::sort_by_bin(context_, counting_, sources,
                                          {samples, bins.per_sample / per_row, per_row}, bin_of);
  });
  return bins;
}

}  // namespace matchops::splat
