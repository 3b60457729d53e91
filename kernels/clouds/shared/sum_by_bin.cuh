// Sums terms by the point that they name, without atomics and so with the same bits on every run.
//
// The sources of the terms are sorted by their point, their bin. A thread then takes a few channels
// of one bin. So that a point that everything names does not hold up one thread, every aligned
// piece of kPiece places that lies within one bin is summed ahead, by a thread of its own.
//
//   places   | bin 0 | 1 |          bin 2          | 3 |
//   pieces   |       |       | ahead | ahead |       |
#pragma once

#include "common/sort/sort_by_bin.cuh"

namespace matchops::clouds {

// `Terms` has these members, of which the functions run on the device:
//   Sum, kWidth                      the type of a sum, and how many channels a thread takes
//   int operator()(source)           its bin, or -1
//   add(sums, source, bin, column)   adds the source's term for the channels of that column
//   write(sums, bin, column)
namespace detail {

constexpr int kPiece = 128;

template <class Terms>
struct BinSumArgs {
  using Sums = typename Terms::Sum[Terms::kWidth];

  Terms terms;
  int sources, bins, columns;
  sort::Sorted sorted;
  Sums* pieces;  // [sources / kPiece, columns]

  __device__ __forceinline__ void add(Sums& sums, int begin, int end, int bin, int column) const {
#pragma unroll 4
    for (int place = begin; place < end; ++place) {
      terms.add(sums, sorted.points[place], bin, column);
    }
  }
};

template <class Terms>
__global__ void piece_sums_kernel(const __grid_constant__ BinSumArgs<Terms> args) {
  cuda::for_each_item(int64_t{args.sources / kPiece} * args.columns, [&](int64_t item) {
    int64_t piece = item;
    const int column = int(peel(piece, args.columns)), begin = int(piece) * kPiece;
    const int bin = args.sorted.bin_at(begin);
    if (bin == args.bins || bin != args.sorted.bin_at(begin + kPiece - 1)) return;
    typename BinSumArgs<Terms>::Sums sums = {};
    args.add(sums, begin, begin + kPiece, bin, column);
#pragma unroll
    for (int i = 0; i < Terms::kWidth; ++i) args.pieces[item][i] = sums[i];
  });
}

template <class Terms>
__global__ void bin_sums_kernel(const __grid_constant__ BinSumArgs<Terms> args) {
  cuda::for_each_item(int64_t{args.bins} * args.columns, [&](int64_t bin) {
    const int column = int(peel(bin, args.columns));
    const int begin = args.sorted.begins[bin], end = args.sorted.begins[bin + 1];
    const int first = ceil_div(begin, kPiece), last = end / kPiece;
    typename BinSumArgs<Terms>::Sums sums = {};
    args.add(sums, begin, first < last ? first * kPiece : end, int(bin), column);
    if (first < last) {
      args.add(sums, last * kPiece, end, int(bin), column);
      double totals[Terms::kWidth] = {};
#pragma unroll 4
      for (int64_t piece = first; piece < last; ++piece) {
#pragma unroll
        for (int i = 0; i < Terms::kWidth; ++i) {
          totals[i] += args.pieces[piece * args.columns + column][i];
        }
      }
#pragma unroll
      for (int i = 0; i < Terms::kWidth; ++i) sums[i] += totals[i];
    }
    args.terms.write(sums, int(bin), column);
  });
}

}  // namespace detail

// Each sample has so many sources and bins, and terms_from(first) gives the terms of the samples
// from `first` on, whose sources and bins are numbered through.
template <class TermsFrom>
void sum_by_bin(const Context& context, int64_t batch, int sources, int bins, int columns,
                TermsFrom&& terms_from) {
  using Terms = decltype(terms_from(0));
  const int64_t step = std::clamp<int64_t>(limits().indices / std::max(sources, bins), 1, batch);
  sort::Buffers buffers;
  typename detail::BinSumArgs<Terms>::Sums* pieces;
  Arena::allocate(context, [&](Arena& arena) {
    buffers.take(arena, step * sources, step * bins);
    arena.take(pieces, step * sources / detail::kPiece * columns);
  });
  for (int64_t first = 0; first < batch; first += step) {
    const int samples = int(std::min(step, batch - first));
    detail::BinSumArgs<Terms> args{terms_from(first), samples * sources, samples * bins, columns};
    args.sorted = sort::sort_by_bin(context, buffers, args.sources, args.bins, args.terms);
    args.pieces = pieces;
    if (sources >= detail::kPiece) {
      cuda::launch(context, "bin_sums.pieces", detail::piece_sums_kernel<Terms>,
                   cuda::grid_for(int64_t{args.sources / detail::kPiece} * columns), args);
    }
    cuda::launch(context, "bin_sums.bins", detail::bin_sums_kernel<Terms>,
                 cuda::grid_for(int64_t{args.bins} * columns), args);
  }
}

}  // namespace matchops::clouds
