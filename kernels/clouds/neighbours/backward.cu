// The gradients of the distances to the k nearest points, with a thread for each axis of a point.
// A query sums over its own slots. The pairs that name a point of y are found by sorting them.
#include "clouds/neighbours/strategies.h"
#include "clouds/shared/sum_by_bin.cuh"

namespace matchops::neighbours {
namespace {

template <class W>
struct SlopeArgs {
  BackwardParams p;
  W* lengths;  // [B, N, k], if p.needs_lengths()

  __device__ __forceinline__ W slope(int64_t sample, int query, int slot, int other,
                                     int axis) const {
    return p.slope(p.upstream<W>(sample, query, slot), p.apart<W>(sample, query, other, axis),
                   lengths ? lengths[p.place(sample, query) + slot] : W(0));
  }
};

template <class W>
__global__ void lengths_kernel(const __grid_constant__ SlopeArgs<W> args) {
  const BackwardParams& p = args.p;
  cuda::for_each_item(p.place(p.batch, 0), [&](int64_t pair) {
    int64_t sample = pair;
    const int slot = int(peel(sample, p.k)), query = int(peel(sample, p.side[0].size));
    const int other = p.partner(sample, query, slot);
    if (other >= 0) args.lengths[pair] = p.length_of<W>(sample, query, other);
  });
}

template <class W>
__global__ void queries_kernel(const __grid_constant__ SlopeArgs<W> args) {
  const BackwardParams& p = args.p;
  cuda::for_each_item(p.batch * p.side[0].size * p.dims(), [&](int64_t sample) {
    const int axis = int(peel(sample, p.dims())), query = int(peel(sample, p.side[0].size));
    W sum = 0;
#pragma unroll 4
    for (int slot = 0; slot < p.k; ++slot) {
      const int other = p.partner(sample, query, slot);
      if (other >= 0) sum += args.slope(sample, query, slot, other, axis);
      if (other == p.kSpoiled) sum = NAN;
    }
    p.write(0, sample, query, axis, sum);
  });
}

// A source is a pair, and a bin a point of y.
template <class W>
struct PartnerTerms : SlopeArgs<W> {
  using Sum = W;
  static constexpr int kWidth = 1;

  int64_t first_sample;
  Divisor slots, queries, points;

  __device__ __forceinline__ int operator()(int source) const {
    const int slot = slots.peel(source), query = queries.peel(source);
    const int other = this->p.partner(first_sample + source, query, slot);
    return other < 0 ? -1 : source * points.value + other;
  }

  __device__ __forceinline__ void add(W (&sums)[1], int source, int bin, int axis) const {
    const int slot = slots.peel(source), query = queries.peel(source), other = points.peel(bin);
    sums[0] -= this->slope(first_sample + bin, query, slot, other, axis);
  }

  __device__ __forceinline__ void write(const W (&sums)[1], int bin, int axis) const {
    const int point = points.peel(bin);
    this->p.write(1, first_sample + bin, point, axis, sums[0]);
  }
};

template <class W>
void run(const Context& context, const BackwardParams& p) {
  const int queries = p.side[0].size, points = p.side[1].size;
  const int64_t pairs = p.place(p.batch, 0);
  const SlopeArgs<W> args{p, p.needs_lengths() ? context.scratch<W>(pairs) : nullptr};
  if (p.needs_lengths()) {
    cuda::launch(context, "neighbours.lengths", lengths_kernel<W>, cuda::grid_for(pairs), args);
  }
  if (p.result[0]) {
    cuda::launch(context, "neighbours.query_slopes", queries_kernel<W>,
                 cuda::grid_for(p.batch * queries * p.dims()), args);
  }
  if (!p.result[1]) return;
  clouds::sum_by_bin(context, p.batch, queries * p.k, points, p.dims(), [&](int64_t first) {
    return PartnerTerms<W>{args, first, Divisor(p.k), Divisor(queries), Divisor(points)};
  });
}

}  // namespace

void sum_slopes(const Context& context, const BackwardParams& p) {
  p.dispatch([&](auto type) { run<decltype(type)>(context, p); });
}

}  // namespace matchops::neighbours
