// Sorts the windows into the bins of bins.h, by radix.
#include "common/sort/sort_by_bin.cuh"
#include "matching/lookup/bins.h"

namespace matchops::lookup {
namespace {

template <class W>
struct BinOfWindow {
  Problem p;
  WindowBins bins;
  Divisor width, height, levels;

  __device__ __forceinline__ int operator()(int number) const {
    const int x = width.peel(number), y = height.peel(number), l = levels.peel(number);
    const int sample = number;
    const Position<W> at = p.window<W>(sample, l, y, x);
    if (!p.touches(at, l)) return -1;
    return bins.at(p, sample, l, at.y.cell + p.across(), at.x.cell + p.across());
  }
};

template <class W>
WindowBins sort_with(const Context& context, const Problem& p) {
  WindowBins bins(p);
  const int count = int(p.batch * p.levels * p.pixels()),
            bin_count = int(p.batch * bins.per_sample);
  sort::Buffers buffers;
  Arena::allocate(context, [&](Arena& arena) { buffers.take(arena, count, bin_count); });
  const BinOfWindow<W> bin_of{p, bins, Divisor(p.width), Divisor(p.height), Divisor(p.levels)};
  const sort::Sorted sorted = sort::sort_by_bin(context, buffers, count, bin_count, bin_of);
  bins.begins = sorted.begins;
  bins.windows = sorted.points;
  bins.labels = sorted.labels;
  return bins;
}

}  // namespace

WindowBins sort_windows(const Context& context, const Problem& p) {
  return p.first.dtype == DType::float64 ? sort_with<double>(context, p)
                                         : sort_with<float>(context, p);
}

}  // namespace matchops::lookup
