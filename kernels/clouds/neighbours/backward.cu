// The gradients of the distances to the k nearest points, with a thread for each axis of a point.
// A query sums over its own slots. The pairs that name a point of y are found by sorting them.
#include "clouds/neighbours/strategies.h"
#include "clouds/shared/sum_by_bin.cuh"
#include "common/reduce.cuh"

namespace matchops::neighbours {
namespace {

template <class W>
struct SlopeArgs {
  BackwardParams p;
  W* lengths;  // [B, N, k], if p.needs_lengths()

  __device__ __forceinline__ W slope(int64_t sample, int query, int slot, W apart) const {
    return p.slope(p.upstream<W>(sample, query, slot), apart,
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

// kLanes threads share the slots. Their loop has no branch, so that its loads overlap.
template <class W, int kLanes>
__global__ void queries_kernel(const __grid_constant__ SlopeArgs<W> args) {
  const BackwardParams& p = args.p;
  const int64_t sums = p.batch * p.side[0].size * p.dims();
  cuda::for_each_item(round_up(sums * kLanes, 32), [&](int64_t item) {
    int64_t sample = min(item / kLanes, sums - 1);
    const int axis = int(peel(sample, p.dims())), query = int(peel(sample, p.side[0].size));
    const int length = p.side[1].length(sample), slots = min(p.k, length);
    const int64_t* index = p.index + p.place(sample, query);
    W sum = 0;
    dispatch_narrower<W>(p.side[1].dtype, [&](auto type) {
      const Cloud& y = p.side[1];
      const auto* along =
          static_cast<const decltype(type)*>(y.data) + sample * y.stride[0] + axis * y.stride[2];
      const W own = p.side[0].coordinate<W>(sample, query, axis);
#pragma unroll 4
      for (int slot = item % kLanes; slot < slots; slot += kLanes) {
        const bool named = inside<int64_t>(index[slot], length);
        const W apart = own - widen(along[(named ? index[slot] : 0) * y.stride[1]]);
        const W slope = args.slope(sample, query, slot, apart);
        sum += named ? slope : W(NAN);
      }
    });
    sum = lanes_sum<kLanes>(sum);
    if (item % kLanes == 0 && item / kLanes < sums) p.write(0, sample, query, axis, sum);
  });
}

// A source is a pair, and a bin a point of y. kWide says that both clouds hold W, which takes the
// test of their dtypes out of the loop over a bin.
template <class W, bool kWide>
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
    const int64_t sample = first_sample + bin;
    const auto coordinate = [&](const Cloud& cloud, int point) {
      const int64_t offset =
          sample * cloud.stride[0] + point * cloud.stride[1] + axis * cloud.stride[2];
      return kWide ? static_cast<const W*>(cloud.data)[offset]
                   : load_as<W>(cloud.data, cloud.dtype, offset);
    };
    const W apart = coordinate(this->p.side[0], query) - coordinate(this->p.side[1], other);
    sums[0] -= this->slope(sample, query, slot, apart);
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
    const int lanes = p.k > 64 ? 32 : 1;
    cuda::launch(context, "neighbours.query_slopes",
                 lanes > 1 ? queries_kernel<W, 32> : queries_kernel<W, 1>,
                 cuda::grid_for(p.batch * queries * p.dims() * lanes), args);
  }
  if (!p.result[1]) return;
  const auto sum = [&](auto wide) {
    clouds::sum_by_bin(context, p.batch, queries * p.k, points, p.dims(), [&](int64_t first) {
      return PartnerTerms<W, wide>{args, first, Divisor(p.k), Divisor(queries), Divisor(points)};
    });
  };
  const bool narrow = size_of(p.side[0].dtype) == 2 || size_of(p.side[1].dtype) == 2;
  narrow ? sum(std::false_type{}) : sum(std::true_type{});
}

}  // namespace

void sum_slopes(const Context& context, const BackwardParams& p) {
  p.dispatch([&](auto type) { run<decltype(type)>(context, p); });
}

}  // namespace matchops::neighbours
